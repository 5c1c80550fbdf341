//! The sled store, and how the swap store outlives it.
//!
//! Changes wait in [`Index`] until the writer thread's [`IndexWriter`] moves them into sled. One failed
//! write ends a sled instance for good; the writer then takes its content back, so that swapped
//! guests can still wake, and builds a new one when the disk allows.
//!
//! ```text
//! 'l' | 16 bytes of the name's SHA-256   ->  (name, learned state) in postcard
//! 'm' | serial number | piece number     ->  a piece of a sealed page map
//! ```
//!
//! Keys are short and values at most [`LARGEST_VALUE`], which keeps every tree node inside sled's
//! log. Larger nodes become files of their own, and sled hangs if it cannot write one of those.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use sled::{Db, IVec};

use crate::extents::{self, BLOCK, remove};

pub(crate) const LARGEST_VALUE: usize = 1024;
/// The size of sled's write buffer, which it writes when full.
pub(crate) const SEGMENT: u64 = 128 << 10;
pub(crate) const LEARNED: u8 = b'l';
const MAP: u8 = b'm';
/// What opening sled writes besides its log: its settings and a snapshot.
const OPENING_WRITES: u64 = 4 * BLOCK;
const REBUILD_PAUSE: Duration = Duration::from_secs(5);
/// Without its flusher thread sled is slow to reuse space, so a file this far beyond need is rebuilt.
const MOST_SLACK: u64 = 4 << 20;

pub(crate) fn learned_key(name: &str) -> IVec {
    [&[LEARNED], &digest(&SHA256, name.as_bytes()).as_ref()[..16]].concat().into()
}

pub(crate) fn map_key(serial: u64, piece: u32) -> IVec {
    [&[MAP][..], &serial.to_be_bytes(), &piece.to_be_bytes()].concat().into()
}

/// The side that any thread may use. Sled caches all of it, so nothing here waits for the disk.
#[derive(Default)]
pub(crate) struct Index(Mutex<State>);

#[derive(Default)]
struct State {
    db: Option<Db>,
    /// Changes that sled does not have yet. `None` is a removal.
    pending: BTreeMap<IVec, Option<IVec>>,
}

impl Index {
    pub fn get(&self, key: &IVec) -> Option<IVec> {
        let state = self.0.lock();
        match state.pending.get(key) {
            Some(value) => value.clone(),
            None => guarded(|| state.db.as_ref().map_or(Ok(None), |db| db.get(key))).ok()?,
        }
    }

    pub fn set(&self, key: IVec, value: Option<IVec>) {
        let mut state = self.0.lock();
        if value.is_none() && state.db.is_none() {
            state.pending.remove(&key);
        } else {
            state.pending.insert(key, value);
        }
    }

    pub fn learned_values(&self) -> Vec<IVec> {
        let state = self.0.lock();
        let mut all = state.pending.clone();
        state.db.iter().for_each(|db| copy_missing(db, &[LEARNED], &mut all));
        all.into_iter().filter(|(key, _)| key[0] == LEARNED).filter_map(|(_, value)| value).collect()
    }

    pub fn has_unwritten_learning(&self) -> bool {
        self.0.lock().pending.keys().next().is_some_and(|key| key[0] == LEARNED)
    }

    fn db(&self) -> Option<Db> {
        self.0.lock().db.clone()
    }
}

/// The side that writes, which the writer thread owns.
pub(crate) struct IndexWriter {
    index: Arc<Index>,
    folder: PathBuf,
    /// The inode of sled's file, to notice its deletion.
    inode: u64,
    /// The size of that file, and the size at which it is rebuilt.
    size: (u64, u64),
    /// How much of sled's log has been counted.
    counted: u64,
    /// Bytes written and not yet reported.
    written: u64,
    rebuild_at: Instant,
    pub rebuilds: u64,
}

impl IndexWriter {
    /// Opens the store of an earlier process for what it learned, or else starts an empty one.
    pub fn open(store: &Path, index: Arc<Index>) -> Self {
        let (folder, rebuild_at) = (store.join("index"), Instant::now());
        let mut index_writer =
            Self { index, folder, inode: 0, size: (0, 0), counted: 0, written: 0, rebuild_at, rebuilds: 0 };
        // Damage can make sled abort the process while it opens. The marker breaks that loop.
        let marker = store.join("opening");
        let opened = if marker.exists() {
            Err("the last attempt to open it never finished".to_owned())
        } else {
            drop(extents::create(&marker));
            index_writer.attach().and_then(|db| {
                // Reading every key also fills sled's cache.
                let keys: Vec<_> = guarded(|| db.iter().keys().collect())?;
                let stale = keys.into_iter().filter(|key| key.first() != Some(&LEARNED));
                guarded(|| stale.map(|key| db.remove(key)).try_for_each(|removed| removed.map(drop)))
            })
        };
        remove(&marker);
        if let Err(error) = opened {
            tracing::warn!(%error, path = %index_writer.folder.display(), "replacing the swap index");
            index_writer.close();
            index_writer.settle(true, true);
        }
        index_writer
    }

    /// Moves page maps into sled and, if `learning`, writes learned state through to the disk.
    /// What cannot be moved stays pending.
    pub fn settle(&mut self, mut learning: bool, may_rebuild: bool) {
        if self.index.db().is_some() {
            match fs::metadata(self.folder.join("db")) {
                Ok(file) if file.ino() == self.inode => self.size.0 = file.len(),
                _ => self.take_back("its file is gone"),
            }
            if self.size.0 > self.size.1 && may_rebuild {
                self.take_back("its file has grown");
            }
        }
        let rebuilding = self.index.db().is_none();
        if rebuilding {
            if !may_rebuild || Instant::now() < self.rebuild_at {
                return;
            }
            remove(&self.folder);
            learning = true;
        }
        let db = self.index.db().map_or_else(|| self.attach(), Ok);
        match db.and_then(|db| self.move_pending(&db, learning)) {
            Ok(()) if rebuilding => {
                self.rebuilds += 1;
                self.measure();
            }
            Ok(()) => {}
            Err(error) => {
                self.take_back(&error);
                self.rebuild_at = Instant::now() + REBUILD_PAUSE;
            }
        }
    }

    /// The bytes that sled has written since the last call.
    pub fn take_written(&mut self) -> u64 {
        if let Some(db) = self.index.db() {
            let end = log_end(&db);
            self.written += end.saturating_sub(self.counted);
            self.counted = end;
        }
        std::mem::take(&mut self.written)
    }

    pub fn size(&self) -> u64 {
        self.size.0
    }

    pub fn close(&mut self) {
        self.written = self.take_written();
        let db = self.index.0.lock().db.take();
        // Sled panics if its last sync fails.
        drop(catch_unwind(AssertUnwindSafe(|| drop(db))));
        self.size = (0, 0);
    }

    fn attach(&mut self) -> Result<Db, String> {
        let config = || sled::Config::new().path(&self.folder).flush_every_ms(None).segment_size(SEGMENT as usize);
        let mut opened = guarded(|| config().open());
        // The threads of an instance that was just closed may hold its lock a little longer.
        for _ in 0..50 {
            if opened.as_ref().is_err_and(|error| error.contains("could not acquire lock")) {
                std::thread::sleep(Duration::from_millis(20));
                opened = guarded(|| config().open());
            }
        }
        let db = opened?;
        self.written += OPENING_WRITES;
        self.counted = log_end(&db);
        self.measure();
        self.index.0.lock().db = Some(db.clone());
        Ok(db)
    }

    fn measure(&mut self) {
        if let Ok(file) = fs::metadata(self.folder.join("db")) {
            self.inode = file.ino();
            self.size = (file.len(), 2 * file.len() + MOST_SLACK);
        }
    }

    fn move_pending(&mut self, db: &Db, learning: bool) -> Result<(), String> {
        let from = IVec::from(&[if learning { LEARNED } else { MAP }]);
        let moving: Vec<_> = self.index.0.lock().pending.range(from..).map(|(k, v)| (k.clone(), v.clone())).collect();
        for (key, value) in &moving {
            guarded(|| match value {
                Some(value) => db.insert(key, value),
                None => db.remove(key),
            })?;
        }
        // Page maps die with the process, so they are never worth a flush.
        if learning && guarded(|| db.flush())? > 0 {
            self.written += BLOCK;
        }
        let mut state = self.index.0.lock();
        for (key, value) in moving {
            if state.pending.get(&key) == Some(&value) {
                state.pending.remove(&key);
            }
        }
        Ok(())
    }

    /// Makes everything in sled pending again, and closes it.
    fn take_back(&mut self, reason: &str) {
        tracing::info!(reason, path = %self.folder.display(), "the swap index will be rebuilt");
        let mut state = self.index.0.lock();
        let State { db, pending } = &mut *state;
        db.iter().for_each(|db| copy_missing(db, &[], pending));
        drop(state);
        self.close();
        self.index.0.lock().pending.retain(|_, value| value.is_some());
    }
}

/// Adds the readable entries under `prefix` whose keys `entries` does not have.
fn copy_missing(db: &Db, prefix: &[u8], entries: &mut BTreeMap<IVec, Option<IVec>>) {
    drop(guarded(|| {
        db.scan_prefix(prefix).try_for_each(|entry| {
            let (key, value) = entry?;
            entries.entry(key).or_insert(Some(value));
            Ok(())
        })
    }));
}

/// How far sled's log is written. It has no documented counter, and the position never goes back.
fn log_end(db: &Db) -> u64 {
    db.context.pagecache.log.stable_offset().try_into().unwrap_or(0)
}

/// Calls into sled, which panics on some kinds of damage.
fn guarded<T>(call: impl FnOnce() -> sled::Result<T>) -> Result<T, String> {
    let result = catch_unwind(AssertUnwindSafe(call)).map_err(|_| "sled panicked")?;
    result.map_err(|error| error.to_string())
}
