//! The one folder that a guest can write to. It is kept in memory, so it wears no flash and leaves no Secret on disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::tree::{MAX_PATH_BYTES, below, inside, parent};
use super::{FileError, now};

pub(super) const SCRATCH: &str = "tmp";
/// The most files and folders in it.
const MAX_ENTRIES: usize = 1024;

/// A file. Its bytes count against the quota until it is both deleted and closed.
pub(crate) struct File {
    /// The bytes, and when they last changed.
    state: Mutex<(Vec<u8>, Duration)>,
    /// What is left of the quota.
    room: Arc<AtomicU64>,
}

impl File {
    pub(super) fn size(&self) -> u64 {
        self.state.lock().0.len() as u64
    }

    pub(super) fn modified(&self) -> Duration {
        self.state.lock().1
    }

    pub(super) fn read(&self, offset: u64, limit: usize) -> Bytes {
        let (bytes, _) = &*self.state.lock();
        let rest = &bytes[offset.min(bytes.len() as u64) as usize..];
        Bytes::copy_from_slice(&rest[..rest.len().min(limit)])
    }

    pub(super) fn resize(&self, size: u64) -> Result<(), FileError> {
        let (bytes, modified) = &mut *self.state.lock();
        let before = bytes.len() as u64;
        let charged = self.room.fetch_update(Relaxed, Relaxed, |room| (room + before).checked_sub(size));
        charged.map_err(|_| FileError::Full)?;
        // The quota is the spec's to choose, and may be more than the machine has.
        if bytes.try_reserve(size.saturating_sub(before) as usize).is_err() {
            self.room.fetch_add(size - before, Relaxed);
            return Err(FileError::Full);
        }
        bytes.resize(size as usize, 0);
        if size < before {
            bytes.shrink_to_fit();
        }
        *modified = now();
        Ok(())
    }

    /// Writes all of `part`, or nothing.
    pub(super) fn write(&self, offset: u64, part: &[u8]) -> Result<(), FileError> {
        if !part.is_empty() {
            self.resize(self.size().max(offset.checked_add(part.len() as u64).ok_or(FileError::Full)?))?;
            self.state.lock().0[offset as usize..][..part.len()].copy_from_slice(part);
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.room.fetch_add(self.size(), Relaxed);
    }
}

/// A file, or `None` for a folder.
pub(super) type Entry = Option<Arc<File>>;

pub(super) struct Scratch {
    pub(super) entries: BTreeMap<String, Entry>,
    room: Arc<AtomicU64>,
}

impl Scratch {
    pub(super) fn new(quota: u64) -> Self {
        Self { entries: BTreeMap::new(), room: Arc::new(quota.min(u64::MAX / 2).into()) }
    }

    pub(super) fn get(&self, path: &str) -> Option<Entry> {
        if path == SCRATCH { Some(None) } else { self.entries.get(path).cloned() }
    }

    /// Adds an empty file or folder at a free path, in one of this scratch's folders.
    pub(super) fn create(&mut self, path: String, is_folder: bool) -> Result<Entry, FileError> {
        if self.entries.len() >= MAX_ENTRIES {
            return Err(FileError::Full);
        }
        let entry = (!is_folder).then(|| Arc::new(File { state: (Vec::new(), now()).into(), room: self.room.clone() }));
        self.entries.insert(path, entry.clone());
        Ok(entry)
    }

    pub(super) fn remove(&mut self, path: &str, is_folder: bool) -> Result<(), FileError> {
        match (self.entries.get(path).ok_or(FileError::NotFound)?, is_folder) {
            (Some(_), true) => Err(FileError::NotFolder),
            (None, false) => Err(FileError::IsFolder),
            _ if below(&self.entries, path).next().is_some() => Err(FileError::NotEmpty),
            _ => {
                self.entries.remove(path);
                Ok(())
            }
        }
    }

    /// Moves an entry and all below it, replacing a file or an empty folder.
    pub(super) fn rename(&mut self, from: &str, to: &str) -> Result<(), FileError> {
        let entry = self.entries.get(from).ok_or(FileError::NotFound)?.clone();
        if from == to {
            return Ok(());
        }
        if parent(to) == from || inside(from, parent(to)).is_some() {
            return Err(FileError::Invalid);
        }
        let moved: Vec<_> = below(&self.entries, from).map(|(rest, entry)| (rest.to_owned(), entry.clone())).collect();
        if moved.iter().any(|(rest, _)| to.len() + rest.len() >= MAX_PATH_BYTES) {
            return Err(FileError::TooLong);
        }
        if self.entries.contains_key(to) {
            self.remove(to, entry.is_none())?;
        }
        self.entries.retain(|path, _| path != from && inside(from, path).is_none());
        self.entries.extend(moved.into_iter().map(|(rest, entry)| (format!("{to}/{rest}"), entry)));
        self.entries.insert(to.into(), entry);
        Ok(())
    }
}
