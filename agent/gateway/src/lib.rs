//! The guests' way to the API server.
//!
//! A guest speaks plain HTTP/1.1 to its [`Gateway`], which repeats each request over the shared [`Upstream`] as the
//! operator's ServiceAccount. Two invariants hold throughout:
//!
//! - A request carries that ServiceAccount's token and no other credential, or it is not sent.
//! - An idle connection or watch owns no buffer, and writes nothing to a sleeping guest until it has to.

mod election;
mod error;
mod fence;
mod guest;
mod intake;
mod pool;
mod request;
mod serve;
mod session;
mod status;
mod token;
mod turns;
mod upload;
mod upstream;
mod watch;

use std::{fmt, sync::Arc};

use tokio::io::{AsyncRead, AsyncWrite};

pub use error::Error;
pub use fence::Fence;
pub use intake::MAX_HEAD_BYTES;
pub use upload::MAX_BODY_BYTES;
pub use upstream::{Timing, Upstream};

use crate::{guest::Guest, session::Session};

/// The ServiceAccount that a guest acts as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The operator's namespace.
    pub namespace: String,
    /// The name of a ServiceAccount in that namespace.
    pub service_account: String,
}

impl Identity {
    /// What RBAC calls it.
    pub fn user_name(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.service_account)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace.escape_debug(), self.service_account.escape_debug())
    }
}

/// What a guest's traffic means for its idle time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A request, its answer or a watch event: idle time starts again.
    Work,
    /// A request for a Lease or a review: idle time runs on, but the timer behind it must stay exact.
    Poll,
    /// A bookmark, the end or renewal of a watch, or a leader's renewal: idle time runs on.
    Upkeep,
}

/// One operator's door to the API server. Clones share their state.
#[derive(Clone)]
pub struct Gateway {
    session: Arc<Session>,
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
        Ok(Self { session: Arc::new(session) })
    }

    /// Serves one HTTP/1.1 connection until the guest closes it. Dropping the future cancels its request.
    pub fn serve<Io>(&self, io: Io) -> impl Future<Output = ()> + Send + 'static + use<Io>
    where
        Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        serve::connection(self.session.clone(), Guest::new(io))
    }

    /// Holds bookmarks back while `asleep`, and hands over each watch's newest once it is not.
    pub fn set_asleep(&self, asleep: bool) {
        self.session.set_asleep(asleep);
    }

    /// While `hold`, a sleeping guest's watch outlasts its timeout until the guest wakes for something else.
    pub fn hold_timeouts(&self, hold: bool) {
        self.session.hold_timeouts(hold);
    }

    /// Renews the Leases by which the guest leads whenever it does not, until one is lost. Cancel-safe.
    pub async fn keep_leases(&self) -> Error {
        self.session.elections.keep(&self.session).await
    }

    /// Whether another candidate may have taken such a Lease. The guest must not run until [`Self::lease_confirmed`].
    pub fn lease_has_lapsed(&self) -> bool {
        self.session.elections.has_lapsed()
    }

    /// Waits until no Lease has lapsed.
    pub async fn lease_confirmed(&self) {
        self.session.elections.confirmed().await;
    }

    /// The latest request or event that was not upkeep, in words.
    pub fn last_traffic(&self) -> String {
        self.session.noted()
    }

    /// When the guest's first request was ready to be sent.
    pub fn first_request(&self) -> Option<std::time::Instant> {
        self.session.first_request()
    }

    /// Whether the [`Fence`] has closed on this gateway, which is for good.
    pub fn is_fenced(&self) -> bool {
        self.session.is_fenced()
    }

    /// Holds [`Error::MissingServiceAccount`] from when a token renewal finds it gone until one succeeds.
    pub fn fault(&self) -> tokio::sync::watch::Receiver<Option<Error>> {
        self.session.fault()
    }
}
