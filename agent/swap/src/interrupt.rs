//! Calling off a save, and the waits that this cuts short.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::error::SaveError;

/// Calls off a save from another thread. Clones share one state; make a new one for each save.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<Signal>);

#[derive(Debug, Default)]
struct Signal {
    triggered: Mutex<bool>,
    changed: Condvar,
}

impl Interrupt {
    /// One that has not been triggered.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the save return within one frame's work, without waiting for the disk or the rate limit.
    /// A save that was about to finish may still succeed.
    pub fn trigger(&self) {
        *self.0.triggered.lock() = true;
        self.0.changed.notify_all();
    }

    /// Whether it was triggered.
    pub fn is_triggered(&self) -> bool {
        *self.0.triggered.lock()
    }

    pub(crate) fn check(&self) -> Result<(), SaveError> {
        if self.is_triggered() { Err(SaveError::Interrupted) } else { Ok(()) }
    }

    pub(crate) fn sleep_until(&self, deadline: Instant) -> Result<(), SaveError> {
        self.0.changed.wait_while_until(&mut self.0.triggered.lock(), |triggered| !*triggered, deadline);
        self.check()
    }

    /// Calls `ask`, then waits for its reply to be sent. A reply that comes too late is dropped.
    pub(crate) fn wait_for<T>(&self, ask: impl FnOnce(Reply<T>)) -> Result<T, SaveError> {
        self.check()?;
        let (sender, receiver) = mpsc::sync_channel(1);
        ask(Reply { sender, _waker: Waker(self.clone()) });
        let mut triggered = self.0.triggered.lock();
        while !*triggered {
            match receiver.try_recv() {
                Ok(value) => return Ok(value),
                Err(mpsc::TryRecvError::Disconnected) => return Err(SaveError::Stopped),
                Err(mpsc::TryRecvError::Empty) => self.0.changed.wait(&mut triggered),
            }
        }
        Err(SaveError::Interrupted)
    }
}

/// The way back to a waiting save. Dropping it unsent wakes the save too.
pub(crate) struct Reply<T> {
    sender: mpsc::SyncSender<T>,
    /// Declared last, so that the waiter wakes after the sender is gone.
    _waker: Waker,
}

impl<T> Reply<T> {
    pub fn send(self, value: T) {
        drop(self.sender.send(value));
    }
}

struct Waker(Interrupt);

impl Drop for Waker {
    fn drop(&mut self) {
        let signal = &self.0.0;
        // Taking the lock orders this after a waiter that has looked but does not sleep yet.
        drop(signal.triggered.lock());
        signal.changed.notify_all();
    }
}
