//! The daemon's time, and waiting for it.

use std::io;
use std::time::{Duration, Instant};

use hibernal_scheduler::Time;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// tokio's timers are up to 2 ms late, which matters for a wait this short. kube-rs has one before every reconcile.
const SHORT: Duration = Duration::from_millis(5);

/// Converts between the system's monotonic clock and the scheduler's.
#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Time {
        self.time(Instant::now())
    }

    pub fn time(self, instant: Instant) -> Time {
        instant.saturating_duration_since(self.0).into()
    }

    /// Waits until `time`, or for ever.
    pub async fn sleep_until(self, time: Option<Time>) {
        match time.and_then(|time| self.0.checked_add(time.since_origin())) {
            Some(instant) => {
                let wait = instant.saturating_duration_since(Instant::now());
                if wait > SHORT || Box::pin(sleep_exactly(wait)).await.is_err() {
                    tokio::time::sleep_until(instant.into()).await;
                }
            }
            None => std::future::pending().await,
        }
    }
}

async fn sleep_exactly(wait: Duration) -> io::Result<()> {
    let timer =
        rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
    // A value of zero would disarm it.
    let it_value = wait.max(Duration::from_nanos(1)).try_into().map_err(io::Error::other)?;
    let once = Itimerspec { it_value, it_interval: Timespec::default() };
    rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)?;
    // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
    let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?;
    timer.readable().await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_wait_ends_early() {
        let clock = Clock::start();
        for micros in [0, 1, 300, 4_000, 8_000] {
            let deadline = clock.now() + Duration::from_micros(micros);
            clock.sleep_until(Some(deadline)).await;
            assert!(clock.now() >= deadline, "{micros} µs");
        }
    }
}
