//! What all guests share of the machine: its time, its memory and its disk.

use std::sync::Arc;

use hibernal_scheduler::Disk;
use hibernal_swap::{DiskClass, Store};
use tokio::sync::Semaphore;

use crate::clock::Clock;
use crate::governor::Governor;
use crate::trim::Trimmer;

const CONCURRENT_SAVES: usize = 4;

pub struct Machine {
    pub clock: Clock,
    pub governor: Governor,
    pub trimmer: Arc<Trimmer>,
    pub store: Store,
    /// Limits the swap-outs in progress.
    pub saves: Semaphore,
}

impl Machine {
    pub fn new(store: Store, memory_budget: Option<u64>) -> Self {
        let (clock, saves) = (Clock::start(), Semaphore::new(CONCURRENT_SAVES));
        Self { clock, governor: Governor::new(clock, memory_budget), trimmer: Arc::default(), store, saves }
    }

    pub fn disk(&self) -> Disk {
        match self.store.stats().class {
            DiskClass::Ssd => Disk::Ssd,
            DiskClass::Hdd => Disk::Hdd,
            DiskClass::Flash => Disk::Flash,
        }
    }
}
