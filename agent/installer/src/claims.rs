//! Which bundles this node is changing, and whose pushes it is waiting for.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hibernal_apply::APPLY_LIMIT;
use hibernal_cluster::Tenure;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::record::Release;
use crate::{Caller, Error};

/// How long a push's caller has to apply its objects.
pub const PUSH_LEASE: Duration = APPLY_LIMIT.saturating_add(Duration::from_secs(60));

/// Each name has one change at a time.
#[derive(Clone, Default)]
pub(crate) struct Claims(Arc<Shared>);

#[derive(Default)]
struct Shared {
    names: Mutex<HashMap<String, Option<AwaitedPush>>>,
    released: Notify,
    /// Has a receiver for each resumed change whose objects may still be a mix of two versions.
    mixed: watch::Sender<()>,
}

/// A push whose caller is applying its objects.
struct AwaitedPush {
    user: String,
    release: Release,
    deadline: watch::Sender<Instant>,
}

/// The right to change one bundle.
pub(crate) struct Claim {
    claims: Claims,
    name: String,
    mixed: Mutex<Option<watch::Receiver<()>>>,
    /// The tenure in which the other nodes agreed to it.
    pub(crate) tenure: Option<Tenure>,
}

impl Claim {
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Notes that the bundle's objects may be a mix of two versions, until [`Self::unmix`].
    pub(crate) fn mix(&self) {
        *self.mixed.lock() = Some(self.claims.0.mixed.subscribe());
    }

    pub(crate) fn unmix(&self) {
        self.mixed.lock().take();
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.0.names.lock().remove(&self.name);
        self.claims.0.released.notify_waiters();
    }
}

impl Claims {
    pub(crate) fn is_claimed(&self, name: &str) -> bool {
        self.0.names.lock().contains_key(name)
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.0.names.lock().keys().cloned().collect()
    }

    pub(crate) fn take(&self, name: &str) -> Result<Claim, Error> {
        let mut names = self.0.names.lock();
        if names.contains_key(name) {
            return Err(Error::Busy(name.to_owned()));
        }
        names.insert(name.to_owned(), None);
        Ok(Claim { claims: self.clone(), name: name.to_owned(), mixed: Mutex::default(), tenure: None })
    }

    pub(crate) async fn wait_for(&self, name: &str) -> Claim {
        loop {
            let released = self.0.released.notified();
            match self.take(name) {
                Ok(claim) => return claim,
                Err(_) => released.await,
            }
        }
    }

    /// If this user's push of this release is still awaited, gives them the whole time again.
    pub(crate) fn renew_push(&self, name: &str, caller: &Caller, release: &Release) -> bool {
        let names = self.0.names.lock();
        let push = names.get(name).and_then(Option::as_ref);
        let push = push.filter(|push| push.user == caller.user && push.release == *release);
        push.map(|push| push.deadline.send_replace(Instant::now() + PUSH_LEASE)).is_some()
    }

    /// Waits until the push is finished or its time is up.
    pub(crate) async fn await_push(&self, name: &str) {
        let deadline = self.0.names.lock().get(name).and_then(|push| Some(push.as_ref()?.deadline.subscribe()));
        let Some(mut deadline) = deadline else { return };
        loop {
            let at = *deadline.borrow_and_update();
            tokio::select! {
                () = sleep_until(at) => break,
                Ok(()) = deadline.changed() => {}
            }
        }
    }

    /// Starts or ends the time in which a caller applies their push of a release.
    pub(crate) fn set_push(&self, name: &str, push: Option<(&Caller, &Release)>) {
        let deadline = watch::Sender::new(Instant::now() + PUSH_LEASE);
        let push =
            push.map(|(caller, release)| AwaitedPush { user: caller.user.clone(), release: release.clone(), deadline });
        self.0.names.lock().insert(name.to_owned(), push);
    }

    pub(crate) fn finish_push(&self, name: &str, caller: &Caller) -> Result<(), Error> {
        if let Some(Some(push)) = self.0.names.lock().get(name) {
            if push.user != caller.user {
                return Err(Error::Busy(name.to_owned()));
            }
            push.deadline.send_replace(Instant::now());
        }
        Ok(())
    }

    pub(crate) async fn unmixed(&self) {
        if !self.0.mixed.is_closed() && timeout(Duration::from_secs(60), self.0.mixed.closed()).await.is_ok() {
            // Time for the daemon's watch to bring the objects that were just written.
            sleep(Duration::from_secs(1)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::release;

    #[tokio::test(start_paused = true)]
    async fn a_push_is_awaited_until_its_own_caller_finishes_it_or_its_time_is_up() {
        let (claims, [ada, eve]) =
            (Claims::default(), ["ada", "eve"].map(|user| Caller { user: user.into(), ..Caller::default() }));
        let _claim = claims.take("demo").unwrap();
        assert!(matches!(claims.take("demo"), Err(Error::Busy(_))));
        for (finisher, waited) in [(&eve, PUSH_LEASE), (&ada, Duration::ZERO)] {
            let began = Instant::now();
            claims.set_push("demo", Some((&ada, &release(1))));
            assert_eq!(claims.finish_push("demo", finisher).is_ok(), *finisher == ada);
            claims.await_push("demo").await;
            assert_eq!(began.elapsed(), waited);
        }
    }
}
