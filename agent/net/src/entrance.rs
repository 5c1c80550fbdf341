//! The way into a guest's network.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::listener::Backlog;
use crate::{NetError, Stream};

/// What a guest and its entrance share.
pub(crate) struct Inside {
    pub(crate) listeners: Mutex<BTreeMap<u16, Weak<Backlog>>>,
    pub(crate) sockets: Arc<Semaphore>,
    pub(crate) connections: Arc<Semaphore>,
}

impl Inside {
    /// The guest's end of a new connection, and the far end.
    pub(crate) fn pair(&self) -> Result<(Stream, Stream), NetError> {
        let (mut near, far) = Stream::pair(permit(&self.connections)?);
        near.socket = Some(permit(&self.sockets)?);
        Ok((near, far))
    }

    pub(crate) fn backlog(&self, port: u16) -> Option<Arc<Backlog>> {
        self.listeners.lock().get(&port)?.upgrade()
    }
}

/// Connects to a guest's listeners from outside. It leads nowhere once the guest is gone, and by default.
#[derive(Clone, Default)]
pub struct Entrance(pub(crate) Weak<Inside>);

impl Entrance {
    /// The far end of a connection that now waits for the guest to accept it.
    pub fn connect(&self, port: u16) -> Result<Stream, NetError> {
        let inside = self.0.upgrade().ok_or(NetError::Refused)?;
        let (backlog, (near, far)) = (inside.backlog(port).ok_or(NetError::Refused)?, inside.pair()?);
        backlog.push(near);
        Ok(far)
    }

    pub(crate) fn is_listening(&self, port: u16) -> bool {
        self.0.upgrade().is_some_and(|inside| inside.backlog(port).is_some())
    }

    pub(crate) fn hand_over(&self, port: u16, stream: Stream) {
        if let Some(backlog) = self.0.upgrade().and_then(|inside| inside.backlog(port)) {
            backlog.push(stream);
        }
    }
}

pub(crate) fn permit(limit: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, NetError> {
    limit.clone().try_acquire_owned().map_err(|_| NetError::TooManySockets)
}
