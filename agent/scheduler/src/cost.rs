//! What a swap costs, as the idle time at which it breaks even.

use std::time::Duration;

const MIB: f32 = 1024.0 * 1024.0;
/// Code and tables that leave memory along with a guest's dirty pages, roughly.
const CLEAN_MIB: f32 = 2.0;
/// One second of restoring, which an event may wait for, is worth this many MiB held for a second.
const RESTORE_PRICE: f32 = 1000.0;
/// Nobody waits for a swap-out, and much of its time is spent queueing.
const SWAP_OUT_PRICE: f32 = 50.0;
/// The weight of the newest measurement in a running mean.
const SMOOTHING: f32 = 0.25;

/// The kind of disk that holds swapped pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disk {
    /// Fast, and hard to wear out.
    #[default]
    Ssd,
    /// Every access may seek.
    Hdd,
    /// An SD card, eMMC or USB stick: writes wear it out.
    Flash,
}

/// The measurements of one swap-out.
#[derive(Clone, Copy, Debug, Default)]
pub struct SwapOut {
    /// How long it took.
    pub took: Duration,
    /// The size of the guest's dirty pages.
    pub bytes: u64,
    /// What it wrote to disk.
    pub written: u64,
}

/// Running means of an operator's swaps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub disk: Disk,
    pub assumed: Option<f32>,
    swap_out_seconds: f32,
    restore_seconds: f32,
    written_mib: f32,
    dirty_mib: f32,
    /// The quickest swap-out so far, which a busy moment cannot inflate. 0 before the first.
    best_swap_out_seconds: f32,
}

impl Cost {
    pub fn new(disk: Disk) -> Self {
        Self { disk, ..Self::default() }
    }

    pub fn swapped_out(&mut self, swap: SwapOut) {
        self.swap_out_seconds += SMOOTHING * (swap.took.as_secs_f32() - self.swap_out_seconds);
        self.written_mib += SMOOTHING * (swap.written as f32 / MIB - self.written_mib);
        self.dirty_mib = swap.bytes as f32 / MIB;
        if self.best_swap_out_seconds == 0.0 || swap.took.as_secs_f32() < self.best_swap_out_seconds {
            self.best_swap_out_seconds = swap.took.as_secs_f32();
        }
    }

    pub fn restored(&mut self, took: Duration) {
        // Believe a slow restore at once and a fast one slowly: timers depend on this estimate.
        let took = took.as_secs_f32();
        self.restore_seconds = took.max(self.restore_seconds + SMOOTHING * (took - self.restore_seconds));
    }

    /// The seconds of residency that cost as much as one swap-out and restore.
    ///
    /// The ceiling keeps one slow measurement from pinning an operator in memory.
    pub fn break_even(&self) -> f32 {
        let (floor, ceiling, wear_price) = match self.disk {
            Disk::Ssd => (4.0, 10.0, 1.0),
            Disk::Hdd => (8.0, 14.0, 5.0),
            Disk::Flash => (10.0, 15.0, 30.0),
        };
        let price = RESTORE_PRICE * self.restore_seconds
            + SWAP_OUT_PRICE * self.swap_out_seconds
            + wear_price * self.written_mib;
        self.assumed.unwrap_or_else(|| f32::min(floor + price / (self.dirty_mib + CLEAN_MIB), ceiling))
    }

    /// The shortest sleep that is worth the time of a swap-out and a restore.
    pub fn shortest_sleep(&self) -> Duration {
        Duration::from_secs_f32((10.0 * (self.best_swap_out_seconds + self.restore_seconds)).clamp(1.0, 10.0))
    }

    /// How long before a deadline a restore must begin.
    pub fn restore_lead(&self) -> Duration {
        Duration::from_secs_f32((2.0 * self.restore_seconds + 0.002).min(2.0))
    }
}
