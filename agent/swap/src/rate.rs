//! Limits on bytes per unit of time.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::SaveError;
use crate::interrupt::Interrupt;

/// A token bucket: in any time `t`, it lets through at most `t + burst` worth of bytes.
pub(crate) struct Rate {
    bytes_per_second: f64,
    burst: f64,
    origin: Instant,
    /// When everything taken so far is paid for, in seconds from `origin`.
    paid_at: Mutex<f64>,
}

impl Rate {
    pub fn new(bytes: u64, per: Duration, burst: Duration) -> Self {
        let (bytes_per_second, burst) = (bytes as f64 / per.as_secs_f64(), burst.as_secs_f64());
        Self { bytes_per_second, burst, origin: Instant::now(), paid_at: Mutex::new(-burst) }
    }

    /// Waits in line until `bytes` may be written.
    pub fn wait(&self, bytes: u64, interrupt: &Interrupt) -> Result<(), SaveError> {
        let turn = self.origin + Duration::from_secs_f64(self.take(bytes, f64::INFINITY).max(0.0));
        interrupt.sleep_until(turn).inspect_err(|_| *self.paid_at.lock() -= bytes as f64 / self.bytes_per_second)
    }

    /// Counts bytes that were written without waiting.
    pub fn charge(&self, bytes: u64) {
        self.take(bytes, f64::INFINITY);
    }

    /// Like [`charge`](Self::charge), but forgives debt beyond one burst.
    pub fn charge_leniently(&self, bytes: u64) {
        self.take(bytes, self.burst);
    }

    pub fn has_credit(&self) -> bool {
        *self.paid_at.lock() < self.origin.elapsed().as_secs_f64()
    }

    fn take(&self, bytes: u64, most_debt: f64) -> f64 {
        let now = self.origin.elapsed().as_secs_f64();
        let mut paid_at = self.paid_at.lock();
        *paid_at = (paid_at.max(now - self.burst) + bytes as f64 / self.bytes_per_second).min(now + most_debt);
        *paid_at
    }
}
