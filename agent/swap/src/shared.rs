//! What slots and the writer thread have in common.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::class::DiskClass;
use crate::config::Tuning;
use crate::index::Index;
use crate::rate::Rate;
use crate::seal::Sealer;

/// A store's figures. Sizes are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// The class that the disk is treated as.
    pub class: DiskClass,
    /// Written since the store opened, in whole blocks, sled's writes included.
    pub written_bytes: u64,
    /// Disk space in use.
    pub stored_bytes: u64,
    /// Patches held in RAM.
    pub ram_bytes: u64,
    /// What is left of the daily budget, on flash.
    pub budget_left: Option<u64>,
    /// How often the sled store was replaced.
    pub index_rebuilds: u64,
}

pub(crate) struct Shared {
    pub dir: PathBuf,
    pub class: DiskClass,
    pub tuning: Tuning,
    pub ram_limit: u64,
    pub index: Arc<Index>,
    pub rate: Rate,
    /// Rations the writes that only save RAM.
    pub shedding: Rate,
    pub loads: Loads,
    pub stats: Mutex<Stats>,
    pub sealer: Sealer,
    pub next_slot: AtomicU64,
}

/// How long a batch gives way to loads, so that a stream of them cannot stop swapping.
const LONGEST_YIELD: Duration = Duration::from_millis(50);

/// The loads under way, to which writes give way.
#[derive(Default)]
pub(crate) struct Loads {
    count: Mutex<usize>,
    none: Condvar,
}

/// One load under way.
pub(crate) struct Loading<'a>(&'a Loads);

impl Loads {
    pub fn begin(&self) -> Loading<'_> {
        *self.count.lock() += 1;
        Loading(self)
    }

    pub fn wait_for_none(&self) {
        self.none.wait_while_for(&mut self.count.lock(), |count| *count > 0, LONGEST_YIELD);
    }
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        *self.0.count.lock() -= 1;
        self.0.none.notify_one();
    }
}
