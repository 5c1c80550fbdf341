//! What the rest of the daemon sees of one operator's traffic.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Activity, Error, Identity, Upstream, Verdict, election::Elections, guest::Guest, review, serve, session::Session,
};

/// One operator's way to the API server. Clones share their state.
#[derive(Clone)]
pub struct Gateway {
    session: Arc<Session>,
    elections: Arc<Elections>,
}

impl Gateway {
    /// Obtains the first token for `identity`.
    ///
    /// `on_activity` is called when a request arrives and before every write to the guest. It must not block.
    pub async fn open(
        upstream: Upstream,
        identity: Identity,
        on_activity: impl Fn(Activity) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let session = Session::open(upstream, identity, Box::new(on_activity)).await?;
        Ok(Self { session: Arc::new(session), elections: Arc::default() })
    }

    /// Serves one HTTP/1.1 connection until the guest closes it. Dropping the future cancels its request.
    pub fn serve<Io>(&self, io: Io) -> impl Future<Output = ()> + Send + 'static + use<Io>
    where
        Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        serve::connection(self.session.clone(), self.elections.clone(), Guest::new(io))
    }

    /// Holds bookmarks back while `asleep`, and hands over each watch's newest once it is not.
    pub fn set_asleep(&self, asleep: bool) {
        self.session.set_asleep(asleep);
        if asleep {
            self.elections.forget_abandoned();
        }
    }

    /// While `hold`, a sleeping guest's watch outlasts its timeout until the guest wakes for something else.
    pub fn hold_timeouts(&self, hold: bool) {
        self.session.hold_timeouts(hold);
    }

    /// Renews the Leases by which the guest leads whenever it does not, until one is lost. Cancel-safe.
    pub async fn keep_leases(&self) -> Error {
        self.elections.keep(&self.session).await
    }

    /// Whether another candidate may have taken such a Lease. The guest must not run until [`Self::lease_confirmed`].
    pub fn lease_has_lapsed(&self) -> bool {
        self.elections.has_lapsed()
    }

    /// Waits until no Lease has lapsed.
    pub async fn lease_confirmed(&self) {
        self.elections.confirmed().await;
    }

    /// The watch events that are held for the guest, in bytes.
    pub fn buffered_bytes(&self) -> u64 {
        self.session.buffers.held_bytes() as u64
    }

    /// About how many bytes of watch events are on their way to it.
    pub fn incoming_bytes(&self) -> u64 {
        self.session.buffers.incoming_bytes() as u64
    }

    /// The latest request or event that was not upkeep, in words.
    pub fn last_traffic(&self) -> String {
        self.session.noted()
    }

    /// When the guest's first request was ready to be sent.
    pub fn first_request(&self) -> Option<std::time::Instant> {
        self.session.first_request()
    }

    /// Whether the [`Fence`](crate::Fence) has closed on this gateway, which is for good.
    pub fn is_fenced(&self) -> bool {
        self.session.is_fenced()
    }

    /// What the rights that the guest has been refused mean for it.
    pub fn verdict(&self) -> Verdict {
        self.session.verdict()
    }

    /// Keeps that verdict up to date, until it is another than `known`. Cancel-safe.
    pub async fn verdict_changed(&self, known: &Verdict) {
        review::until_not(&self.session, known).await;
    }

    /// The right that the guest was refused last, in words, unless it has it by now.
    pub fn latest_refusal(&self) -> Option<String> {
        self.session.refusals.lock().latest(self.session.identity())
    }

    /// Holds [`Error::MissingServiceAccount`] from when a token renewal finds it gone until one succeeds.
    pub fn fault(&self) -> tokio::sync::watch::Receiver<Option<Error>> {
        self.session.fault()
    }
}
