//! The store as a whole: opening it, learned state and figures.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;

use crate::class::{self};
use crate::config::{Config, MIB, Tuning};
use crate::disk::Disk;
use crate::error::{OpenError, TooLarge};
use crate::index::{self};
use crate::interrupt::Interrupt;
use crate::rate::Rate;
use crate::seal::Sealer;
use crate::shared::{Accesses, Shared, Stats};
use crate::writer::{Writer, WriterThread};

/// How far writes may run ahead of their rate.
const RATE_BURST: Duration = Duration::from_millis(250);
const HOUR: Duration = Duration::from_secs(3600);
/// What an SSD may spend per hour on getting patches out of RAM. It can save up for two hours.
const SHEDDING_PER_HOUR: u64 = 4 * MIB;

/// The swap store. Clones are cheap and share it; it closes when the last clone and slot are gone.
#[derive(Clone)]
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    thread: Arc<WriterThread>,
}

impl Store {
    /// Opens the store. Pages of an earlier process are discarded; learned state and the day's
    /// budget are kept. It opens on a full or damaged disk too, and swaps once that is fixed.
    pub fn open(config: Config) -> Result<Self, OpenError> {
        let (class, written) = config.disk_class.map_or_else(|| class::detect(&config.dir), |class| (class, 0));
        let tuning = Tuning::of(class);
        let stats =
            Stats { class, written_bytes: 0, stored_bytes: 0, ram_bytes: 0, budget_left: None, index_rebuilds: 0 };
        let shared = Arc::new(Shared {
            dir: config.dir.clone(),
            class,
            tuning,
            ram_limit: config.ram_limit,
            index: Arc::default(),
            rate: Rate::new(config.rate.map_or(tuning.rate, NonZeroU64::get), Duration::from_secs(1), RATE_BURST),
            shedding: Rate::new(SHEDDING_PER_HOUR, HOUR, 2 * HOUR),
            loads: Accesses::default(),
            writes: Accesses::default(),
            stats: Mutex::new(stats),
            sealer: Sealer::new()?,
            next_slot: AtomicU64::new(0),
        });
        let for_disk = shared.clone();
        let thread = WriterThread::start(move || Disk::open(for_disk, config, written)).map_err(OpenError::Thread)?;
        let store = Self { shared, thread: Arc::new(thread) };
        store.flush();
        Ok(store)
    }

    /// Keeps a little state across restarts, unsealed: at most 1,020 bytes of key and value.
    ///
    /// It never waits for the disk, and is cheap enough to call at every swap-out: an unchanged
    /// value costs nothing, and changes are written together, minutes apart.
    pub fn remember(&self, key: &str, bytes: &[u8]) -> Result<(), TooLarge> {
        const LENGTH_PREFIXES: usize = 4;
        let (size, limit) = (key.len() + bytes.len(), index::LARGEST_VALUE - LENGTH_PREFIXES);
        if size > limit {
            return Err(TooLarge { size, limit });
        }
        self.learn(key, postcard::to_stdvec(&(key, bytes)).ok());
        Ok(())
    }

    /// What was remembered under `key`.
    pub fn recall(&self, key: &str) -> Option<Vec<u8>> {
        decode_learned(&self.shared.index.get(&index::learned_key(key))?).map(|(_, bytes)| bytes)
    }

    /// Drops what was remembered under `key`.
    pub fn forget(&self, key: &str) {
        self.learn(key, None);
    }

    /// The keys under which something is remembered, in no particular order.
    pub fn keys(&self) -> Vec<String> {
        let values = self.shared.index.learned_values();
        values.iter().filter_map(|value| decode_learned(value)).map(|(key, _)| key).collect()
    }

    /// Waits until queued work is done and learned state is written. Call it before exiting.
    pub fn flush(&self) {
        drop(self.writer().run(&Interrupt::new(), Disk::write_learning));
    }

    /// Counts bytes that were written outside the store in order to save memory, as if the store had written them.
    pub fn charge(&self, bytes: u64) {
        self.shared.rate.charge(bytes);
        self.writer().post(move |disk| disk.count(bytes));
    }

    /// The current figures. It never waits for the disk.
    pub fn stats(&self) -> Stats {
        *self.shared.stats.lock()
    }

    /// For how long the oldest read or write that is under way has waited for the disk.
    pub fn waiting_for(&self) -> Duration {
        self.shared.loads.longest().max(self.shared.writes.longest())
    }

    pub(crate) fn writer(&self) -> &Writer {
        &self.thread.writer
    }

    pub(crate) fn sealer(&self) -> &Sealer {
        &self.shared.sealer
    }

    fn learn(&self, key: &str, value: Option<Vec<u8>>) {
        let key = index::learned_key(key);
        if self.shared.index.get(&key).as_deref() != value.as_deref() {
            self.shared.index.set(key, value.map(Into::into));
            self.writer().post(Disk::plan_learning);
        }
    }
}

fn decode_learned(value: &[u8]) -> Option<(String, Vec<u8>)> {
    postcard::from_bytes(value).ok()
}
