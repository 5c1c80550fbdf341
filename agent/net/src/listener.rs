//! A listening port inside a guest's network.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use crate::Stream;

/// Connections that wait to be accepted. The guest's socket limit bounds them.
#[derive(Default)]
pub(crate) struct Backlog(Mutex<(VecDeque<Stream>, Option<Waker>)>);

impl Backlog {
    pub(crate) fn push(&self, stream: Stream) {
        let (waiting, acceptor) = &mut *self.0.lock();
        waiting.push_back(stream);
        if let Some(acceptor) = acceptor.take() {
            acceptor.wake();
        }
    }
}

/// A port that accepts connections until it is dropped.
pub struct Listener {
    pub(crate) port: u16,
    pub(crate) backlog: Arc<Backlog>,
    pub(crate) _permit: OwnedSemaphorePermit,
}

impl Listener {
    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The next waiting connection.
    pub fn try_accept(&self) -> Option<Stream> {
        self.backlog.0.lock().0.pop_front()
    }

    /// Ready when a connection is waiting.
    pub fn poll_acceptable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (waiting, acceptor) = &mut *self.backlog.0.lock();
        if waiting.is_empty() {
            *acceptor = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}
