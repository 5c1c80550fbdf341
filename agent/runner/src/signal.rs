//! How the rest of the daemon gets the attention of a guest's driver.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;

use tokio::sync::Notify;

#[derive(Clone, Copy)]
pub enum Flag {
    /// One of the guest's sockets is ready.
    Woken = 1,
    /// Memory is short, and the guest should leave it.
    Evict = 2,
    /// The guest is to end.
    Stop = 4,
}

/// Flags that stay raised until the driver takes them. As a waker, it raises [`Flag::Woken`].
#[derive(Default)]
pub struct Signal {
    flags: AtomicU8,
    notify: Notify,
}

impl Signal {
    pub fn raise(&self, flag: Flag) {
        self.flags.fetch_or(flag as u8, SeqCst);
        self.nudge();
    }

    /// Makes the driver look at its plan again.
    pub fn nudge(&self) {
        self.notify.notify_one();
    }

    pub fn is(&self, flag: Flag) -> bool {
        self.flags.load(SeqCst) & flag as u8 != 0
    }

    pub fn take(&self, flag: Flag) -> bool {
        self.flags.fetch_and(!(flag as u8), SeqCst) & flag as u8 != 0
    }

    /// Waits for the next flag or nudge, or returns at once if there was one since the last wait.
    pub async fn nudged(&self) {
        self.notify.notified().await;
    }

    /// Waits until one of `flags` is raised, and leaves it so.
    pub async fn any(&self, flags: &[Flag]) {
        while !flags.iter().any(|flag| self.is(*flag)) {
            self.nudged().await;
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise(Flag::Woken);
    }
}
