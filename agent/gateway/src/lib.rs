//! The guests' way to the API server.
//!
//! A guest speaks plain HTTP/1.1 to its [`Gateway`], which repeats each request over the shared [`Upstream`] as the
//! operator's ServiceAccount. Two invariants hold throughout:
//!
//! - A request carries that ServiceAccount's token and no other credential, or it is not sent.
//! - An idle connection or watch owns no buffer, and writes nothing to a sleeping guest until it has to.

mod buffers;
mod election;
mod endpoint;
mod error;
mod fence;
mod gateway;
mod guest;
mod intake;
mod pool;
mod refusals;
mod reply;
mod request;
mod review;
mod right;
mod serve;
mod session;
mod status;
mod token;
mod turns;
mod upload;
mod upstream;
mod watch;

use std::fmt;

pub use endpoint::Timing;
pub use error::Error;
pub use fence::Fence;
pub use gateway::Gateway;
pub use guest::MAX_HEAD_BYTES;
pub use refusals::Verdict;
pub use upload::MAX_BODY_BYTES;
pub use upstream::Upstream;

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
