//! What slots and the writer thread have in common.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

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
    /// Writes give way to these.
    pub loads: Accesses,
    pub writes: Accesses,
    pub stats: Mutex<Stats>,
    pub sealer: Sealer,
    pub next_slot: AtomicU64,
}

/// How long a batch gives way to loads, so that a stream of them cannot stop swapping.
const LONGEST_YIELD: Duration = Duration::from_millis(50);

/// The accesses to the disk that are under way.
#[derive(Default)]
pub(crate) struct Accesses {
    /// When each began, oldest first.
    began: Mutex<Vec<Instant>>,
    none: Condvar,
}

/// One access under way.
pub(crate) struct Access<'a>(&'a Accesses, Instant);

impl Accesses {
    pub fn begin(&self) -> Access<'_> {
        let mut began = self.began.lock();
        Access(self, *began.push_mut(Instant::now()))
    }

    pub fn wait_for_none(&self) {
        self.none.wait_while_for(&mut self.began.lock(), |began| !began.is_empty(), LONGEST_YIELD);
    }

    /// The age of the oldest.
    pub fn longest(&self) -> Duration {
        self.began.lock().first().map(Instant::elapsed).unwrap_or_default()
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        let mut began = self.0.began.lock();
        began.iter().position(|began| *began == self.1).map(|at| began.remove(at));
        self.0.none.notify_one();
    }
}
