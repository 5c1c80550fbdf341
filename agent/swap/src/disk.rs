//! The store's folder, and the limits on what goes into it. Only the writer thread touches this.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::budget::Budget;
use crate::class::DiskClass;
use crate::config::{Config, MIB};
use crate::error::{SPACE_RETRY, SaveError};
use crate::extents::{BLOCK, Extents, Place};
use crate::index::{self, IndexWriter};
use crate::shared::Shared;

/// Budget that is kept for what sled has buffered and will write without asking.
const INDEX_HEADROOM: u64 = 2 * index::SEGMENT;
/// The kernel writes a page that is changed over and over about this often.
const WRITEBACK_PERIOD: Duration = Duration::from_secs(30);
/// Learned state waits this long for more of its kind.
const LEARNING_DELAY: Duration = Duration::from_secs(2);

/// Room set aside for one save, so that saves side by side do not each get halfway and fail.
pub(crate) struct Reservation {
    bytes: u64,
    reserved: Arc<AtomicU64>,
}

impl Reservation {
    /// Lets go of room that has now been written to.
    pub fn used(&mut self, bytes: u64) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        self.reserved.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used(self.bytes);
    }
}

pub(crate) struct Disk {
    pub shared: Arc<Shared>,
    config: Config,
    extents: Extents,
    index_writer: IndexWriter,
    budget: Option<Budget>,
    /// The sum of all reservations.
    reserved: Arc<AtomicU64>,
    /// When a write of the budget's own file was last counted.
    budget_counted: Option<Instant>,
    /// When learned state will next be written, and when it last was.
    learning_due: Option<Instant>,
    learning_written: Option<Instant>,
}

impl Disk {
    /// `written` is what was already written to find the disk's class.
    pub fn open(shared: Arc<Shared>, config: Config, written: u64) -> Self {
        let flash = shared.class == DiskClass::Flash;
        let mut disk = Self {
            extents: Extents::new(&config.dir),
            index_writer: IndexWriter::open(&config.dir, shared.index.clone()),
            budget: flash.then(|| Budget::open(&config.dir, config.flash_daily_budget, Instant::now())),
            reserved: Arc::default(),
            budget_counted: None,
            learning_due: None,
            learning_written: None,
            shared,
            config,
        };
        disk.count(written);
        disk.publish();
        disk
    }

    pub fn dir(&self) -> &Path {
        &self.config.dir
    }

    /// Sets room aside, if there is enough beside other reservations.
    pub fn reserve(&mut self, bytes: u64) -> Result<Reservation, SaveError> {
        self.check(bytes)?;
        self.check(bytes + self.reserved.load(Relaxed)).map_err(|error| match error {
            // The others may need less than they have reserved.
            SaveError::Budget { budget, .. } => SaveError::Budget { budget, retry_after: SPACE_RETRY },
            error => error,
        })?;
        self.reserved.fetch_add(bytes, Relaxed);
        Ok(Reservation { bytes, reserved: self.reserved.clone() })
    }

    /// Whether the budget, the quota and the free space allow writing `bytes` more.
    fn check(&mut self, bytes: u64) -> Result<(), SaveError> {
        self.check_budget(bytes)?;
        let space = self.config.dir.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        let sizes = space.filter(|fs| fs.f_blocks > 0).map(|fs| (fs.f_blocks * fs.f_frsize, fs.f_bavail * fs.f_frsize));
        let (total, free) = sizes.unwrap_or((u64::MAX, u64::MAX));
        let quota = self.config.quota.unwrap_or((total / 4).clamp(64 * MIB, 8192 * MIB));
        if self.stored() + bytes > quota {
            return Err(SaveError::Quota { quota });
        }
        if free.saturating_sub(self.config.keep_free.unwrap_or((total / 10).min(512 * MIB))) < bytes {
            return Err(SaveError::DiskFull { path: self.config.dir.clone() });
        }
        Ok(())
    }

    /// Appends each piece, and sends them to the disk together.
    pub fn append(&mut self, pieces: &[&[u8]]) -> Vec<Result<Place, SaveError>> {
        let mut places: Vec<_> = pieces.iter().map(|piece| self.append_one(piece)).collect();
        let mut files: Vec<_> = places.iter().flatten().map(|place| place.file).collect();
        files.dedup();
        for file in files {
            let Err((path, cause)) = self.extents.write_out(file) else { continue };
            for result in &mut places {
                if let Ok(place) = *result
                    && place.file == file
                {
                    self.extents.free(place);
                    *result = Err(SaveError::writing(&path, &cause));
                }
            }
        }
        self.publish();
        places
    }

    pub fn free(&mut self, place: Place) {
        self.extents.free(place);
        self.publish();
    }

    /// Moves page maps into sled.
    pub fn settle_maps(&mut self) {
        self.settle(false);
    }

    /// Arranges for learned state to be written, no sooner than its ration allows.
    pub fn plan_learning(&mut self) {
        let soon = Instant::now() + LEARNING_DELAY;
        let allowed = self.learning_written.map_or(soon, |last| last + self.shared.tuning.remember_every);
        self.learning_due.get_or_insert(soon.max(allowed));
    }

    pub fn learning_due(&self) -> Option<Instant> {
        self.learning_due
    }

    pub fn write_learning(&mut self) {
        self.learning_due = None;
        if self.shared.index.has_unwritten_learning() {
            self.learning_written = Some(Instant::now());
            let affordable = self.check_budget(BLOCK).is_ok();
            self.settle(affordable);
        }
        if self.shared.index.has_unwritten_learning() {
            self.plan_learning();
        }
    }

    pub fn close(mut self) {
        self.write_learning();
        self.index_writer.close();
        // Closing makes sled write what it has buffered.
        let written = self.index_writer.take_written();
        self.count(written + BLOCK);
    }

    fn append_one(&mut self, piece: &[u8]) -> Result<Place, SaveError> {
        let footprint = (piece.len() as u64).next_multiple_of(BLOCK);
        self.check(footprint)?;
        // Counted first, so that a crash cannot hide the write from the budget.
        self.count(footprint);
        self.extents.append(piece)
    }

    fn settle(&mut self, learning: bool) {
        let may_rebuild = self.check_budget(index::SEGMENT).is_ok();
        self.index_writer.settle(learning, may_rebuild);
        self.publish();
    }

    fn check_budget(&mut self, bytes: u64) -> Result<(), SaveError> {
        if self.budget.as_mut().is_some_and(|budget| budget.advance(Instant::now())) {
            // Record the hour, or restarts would keep a spent budget from ever renewing.
            self.count(0);
        }
        match &self.budget {
            Some(budget) if budget.left() < bytes + INDEX_HEADROOM => {
                Err(SaveError::Budget { budget: budget.limit, retry_after: budget.until_next_hour() })
            }
            _ => Ok(()),
        }
    }

    fn stored(&self) -> u64 {
        self.extents.held() + self.index_writer.size()
    }

    pub fn count(&mut self, mut bytes: u64) {
        if let Some(budget) = &mut self.budget {
            let now = Instant::now();
            if self.budget_counted.is_none_or(|last| now - last > WRITEBACK_PERIOD) {
                self.budget_counted = Some(now);
                bytes += BLOCK;
            }
            budget.advance(now);
            budget.spend(bytes);
            budget.record();
        }
        let mut stats = self.shared.stats.lock();
        stats.written_bytes += bytes;
        stats.budget_left = self.budget.as_ref().map(Budget::left);
    }

    /// Counts what sled wrote, and brings the figures up to date.
    fn publish(&mut self) {
        let by_sled = self.index_writer.take_written();
        if by_sled > 0 {
            self.count(by_sled);
            self.shared.rate.charge(by_sled);
        }
        let mut stats = self.shared.stats.lock();
        stats.stored_bytes = self.stored();
        stats.index_rebuilds = self.index_writer.rebuilds;
    }
}
