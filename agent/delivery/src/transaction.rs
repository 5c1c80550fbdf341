//! A change from the moment that it is journalled until it holds or is undone.
//!
//! ```text
//! Apply ── operators stay Ready ──> Prune ──> done
//!   └───── anything else ─────────> Undo ───> done
//! ```
//!
//! The record is saved at each arrow, and the next start resumes at the saved step.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hibernal_bundle::Manifest;
use hibernal_cluster::Tenure;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::cluster::{APPLY_LIMIT, Cluster, Snapshot};
use crate::identity::may_pass;
use crate::ledger::{Failure, Pending, Record, Release, Route, Step};
use crate::{Caller, Delivery, Error, Outcome, backoff, wait_ready};

/// How long a push's caller has to apply its objects.
pub const PUSH_LEASE: Duration = APPLY_LIMIT.saturating_add(Duration::from_secs(60));
/// An install that the daemon died in this often may be the cause, and is undone.
const INTERRUPTIONS: u32 = 5;
const APPLY_ATTEMPTS: u32 = 4;
/// Undoing has no step to fall back on, so it tries for some minutes.
const CLEANUP_ATTEMPTS: u32 = 12;

/// Which bundles this node is changing. Each name has one change at a time.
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
    async fn await_push(&self, name: &str) {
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

    fn set_push(&self, name: &str, push: Option<AwaitedPush>) {
        self.0.names.lock().insert(name.to_owned(), push);
    }
}

impl Delivery {
    /// Tells the device that `caller` has applied all that they could of their push. [`Self::bundle`] tells how it
    /// ends. A push that has ended already is left alone.
    pub fn finish_push(&self, name: &str, caller: &Caller) -> Result<(), Error> {
        if let Some(Some(push)) = self.claims.0.names.lock().get(name) {
            if push.user != caller.user {
                return Err(Error::Busy(name.to_owned()));
            }
            push.deadline.send_replace(Instant::now());
        }
        Ok(())
    }

    /// Waits until no install that the last run left half applied is still a mix of two versions. Operators that
    /// start after this start as one version. It returns after a minute in any case.
    pub async fn unmixed(&self) {
        let mixed = &self.claims.0.mixed;
        if !mixed.is_closed() && timeout(Duration::from_secs(60), mixed.closed()).await.is_ok() {
            // Time for the daemon's watch to bring the objects that were just written.
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) fn resume_all(self: &Arc<Self>) {
        for name in self.ledger.names() {
            match (self.ledger.read(&name), self.claims.take(&name)) {
                (Ok(Record { pending: None, .. }), Ok(_)) => {}
                (Ok(_), Ok(claim)) => {
                    *claim.mixed.lock() = Some(self.claims.0.mixed.subscribe());
                    tokio::spawn(self.clone().resume(claim));
                }
                (Err(error), _) | (_, Err(error)) => tracing::error!("{error}"),
            }
        }
    }

    /// Runs a journalled change in the background. A push can be finished as soon as this returns.
    pub(crate) fn spawn(self: &Arc<Self>, claim: Claim, record: Record) {
        if let Some(Pending { route: Route::Push(caller), release, step: Step::Apply { .. }, .. }) = &record.pending {
            let deadline = watch::Sender::new(Instant::now() + PUSH_LEASE);
            let push = AwaitedPush { user: caller.user.clone(), release: release.clone(), deadline };
            self.claims.set_push(&claim.name, Some(push));
        }
        let this = self.clone();
        tokio::spawn(async move { this.run(claim, record).await });
    }

    /// Takes the record's pending change to its end, and reports how it went. If this node loses its Lease, the change
    /// stays pending for whichever node gets to it.
    pub(crate) async fn run(self: &Arc<Self>, claim: Claim, record: Record) -> Outcome {
        let version = record.pending.as_ref().map(|pending| pending.release.version);
        let steps = Box::pin(self.take_steps(&claim, record));
        let Some((nodes, tenure)) = self.nodes.as_ref().zip(claim.tenure) else { return steps.await };
        nodes.during(tenure, steps).await.unwrap_or_else(|| {
            let reason = "this node lost its Lease, and the change goes on without it; see `hibernal ls bundles`";
            Outcome::new(false, reason, version.map(|version| (claim.name(), version)))
        })
    }

    async fn take_steps(self: &Arc<Self>, claim: &Claim, mut record: Record) -> Outcome {
        let name = claim.name();
        let mut pending = record.pending.clone().expect("a change is journalled before it runs");
        let version = pending.release.version;
        if pending.interruptions > 0 {
            // If the disk is full, the count is lost and the change still goes on.
            self.ledger.save(name, &record).await.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        let (event, ok, reason) = loop {
            self.share().await;
            pending.step = match pending.step.clone() {
                Step::Apply { before, dropped } => match self.bring_up(claim, &pending, &before, &dropped).await {
                    Ok(()) => {
                        record.commit(pending.release.clone());
                        Step::Prune { dropped }
                    }
                    Err(error) => Step::Undo { before, cause: error.to_string() },
                },
                Step::Undo { before, cause } => {
                    let stays =
                        record.current.as_ref().map(|current| format!(", and version {} stays", current.version));
                    let left = self.clean_up(name, &pending.route, &before, &[]).await.err();
                    let left = left.map(|error| format!(" in part ({error})")).unwrap_or_default();
                    let reason =
                        format!("version {version} of {name} was undone{left}{}: {cause}", stays.unwrap_or_default());
                    // A caller's failure, which a lost link is enough for, must not stop a stick or a channel.
                    if pending.route.caller().is_none() {
                        record.failed = Some(Failure { release: pending.release, reason: reason.clone() });
                    }
                    break ("BundleUndone", false, reason);
                }
                Step::Prune { dropped } => {
                    claim.mixed.lock().take();
                    let left = self.clean_up(name, &pending.route, &[], &dropped).await.err();
                    self.write_receipt(name, &mut record, pending.interruptions > 0).await;
                    let (event, done) = match pending.route {
                        Route::Rollback(_) => ("BundleRolledBack", "rolled back to"),
                        Route::Removal(_) => ("BundleRemoved", "removed"),
                        _ => ("BundleInstalled", "installed"),
                    };
                    let ok = left.is_none() || record.current.is_some();
                    let left = left.map(|error| format!(", but old objects remain: {error}")).unwrap_or_default();
                    break (event, ok, format!("{done} version {version} of {name}{left}"));
                }
            };
            record.pending = Some(pending.clone());
            self.save_surely(name, &record).await;
        };
        claim.mixed.lock().take();
        let outcome = Outcome::new(ok, reason, Some((name, version)));
        (record.pending, record.last) = (None, Some(outcome.clone()));
        self.save_surely(name, &record).await;
        self.share().await;
        self.report(event, &outcome);
        outcome
    }

    /// A step that is not on the disk cannot be acted on, so this waits out a full disk.
    async fn save_surely(&self, name: &str, record: &Record) {
        let mut failures = 0;
        while let Err(error) = self.ledger.save(name, record).await {
            failures += 1;
            tracing::warn!("{error}; trying again");
            sleep(backoff(failures, Duration::from_secs(300))).await;
        }
    }

    /// The `Apply` step.
    async fn bring_up(
        &self,
        claim: &Claim,
        pending: &Pending,
        before: &[Snapshot],
        dropped: &[Manifest],
    ) -> Result<(), Error> {
        let (name, version) = (claim.name(), pending.release.version);
        if pending.interruptions >= INTERRUPTIONS {
            return Err(Error::Invalid(format!("hibernald stopped {INTERRUPTIONS} times during the install")));
        }
        let manifests = self.ledger.manifests(name, &pending.release).await?;
        let cluster =
            || async { Ok::<_, Error>(Cluster::new(self.identities.acting_for(pending.route.caller()).await?, name)) };

        let pushed = matches!(pending.route, Route::Push(_));
        if pushed {
            let gap =
                || async { Ok(cluster().await?.first_unapplied(&manifests, version).await?.map(Manifest::to_string)) };
            if pending.interruptions == 0 || self.identities.persevere(APPLY_ATTEMPTS, gap).await?.is_some() {
                self.claims.await_push(name).await;
            }
            self.claims.set_push(name, None);
            if let Some(object) = self.identities.persevere(APPLY_ATTEMPTS, gap).await? {
                return Err(Error::Invalid(format!("the push ended before {object} was applied")));
            }
        }

        let operators: Vec<_> = manifests
            .iter()
            .filter(|manifest| manifest.is_operator() && !before.iter().any(|old| was_failing_as_is(old, manifest)))
            .map(|operator| (operator.namespace().to_owned(), operator.name().to_owned()))
            .collect();
        let switch = || async {
            let mut cluster = cluster().await?;
            // First, so that an operator that was renamed never runs beside its successor.
            for operator in dropped.iter().filter(|manifest| manifest.is_operator()) {
                cluster.delete(operator, false).await?;
            }
            if !pushed {
                cluster.apply_all(&manifests, version).await?;
            }
            claim.mixed.lock().take();
            wait_ready(&self.identities.daemon()?, &operators, self.settings.install_timeout).await
        };
        self.identities.persevere(APPLY_ATTEMPTS, switch).await
    }

    /// Restores and deletes all that it can. One object that it may not touch does not keep it from the others.
    async fn clean_up(
        &self,
        name: &str,
        route: &Route,
        restore: &[Snapshot],
        delete: &[Manifest],
    ) -> Result<(), Error> {
        if restore.is_empty() && delete.is_empty() {
            return Ok(());
        }
        let pass = || async {
            let mut cluster = Cluster::new(self.identities.acting_for(route.caller()).await?, name);
            let mut errors = Vec::new();
            for snapshot in restore {
                errors.extend(cluster.restore(snapshot).await.err());
            }
            for manifest in delete {
                errors.extend(cluster.delete(manifest, false).await.err());
            }
            errors.into_iter().max_by_key(may_pass).map_or(Ok(()), Err)
        };
        self.identities.persevere(CLEANUP_ATTEMPTS, pass).await
    }
}

/// Whether this operator was failing before the install, which leaves its spec alone. That is not the new
/// version's fault, and must not keep the bundle from ever being updated.
fn was_failing_as_is(old: &Snapshot, new: &Manifest) -> bool {
    let parse = |value: &serde_json::Value| serde_json::from_value::<hibernal_api::WasmOperator>(value.clone()).ok();
    let live = old.live.as_ref().filter(|_| old.object.key() == new.key()).and_then(parse);
    live.zip(parse(new.value())).is_some_and(|(live, new)| {
        let ready = live.status.as_ref().and_then(|status| status.ready());
        live.spec == new.spec && ready.is_some_and(|ready| ready.status == "False")
    })
}
