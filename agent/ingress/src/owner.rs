//! What ports need of the operator that they lead to.

use std::time::Instant;

use futures::future::BoxFuture;
use hibernal_api::OperatorId;

use crate::Exposure;

/// An operator, across its guests' restarts.
pub trait Owner: Send + Sync + 'static {
    /// Which one it is.
    fn id(&self) -> &OperatorId;

    /// Waits until it no longer wants these ports on this node.
    fn drops<'a>(&'a self, exposure: &'a Exposure) -> BoxFuture<'a, ()>;

    /// A connection to this port of its guest has carried work.
    fn worked(&self, port: u16);

    /// A connection could not be given to its guest.
    fn refused(&self);

    /// Whether its guest is asleep, and has done nothing since a request but answer it.
    fn has_slept_since(&self, asked: Instant, answered: Instant) -> bool;
}
