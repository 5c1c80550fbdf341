//! The folders that a guest can write to. They are kept in memory, so they wear no flash and leave no Secret on disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::tree::{MAX_PATH_BYTES, below, inside, join, parent};
use super::{FileError, now};

/// The one that every guest has.
const TMP: &str = "tmp";
/// The most files and folders in them.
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

/// A guest's writable folders, which share one quota.
pub struct Scratch {
    pub(super) roots: BTreeMap<String, ()>,
    pub(super) entries: BTreeMap<String, Entry>,
    room: Arc<AtomicU64>,
}

impl Scratch {
    /// `/tmp` alone, with room for `quota` bytes.
    pub fn new(quota: u64) -> Self {
        Self {
            roots: [(TMP.into(), ())].into(),
            entries: BTreeMap::new(),
            room: Arc::new(quota.min(u64::MAX / 2).into()),
        }
    }

    /// Adds a writable folder.
    pub fn add_root(&mut self, path: &str) -> Result<(), FileError> {
        let path = Some(join("", path)?).filter(|path| !path.is_empty()).ok_or(FileError::Exists)?;
        self.roots.insert(path, ());
        Ok(())
    }

    /// Whether `path` is one of the writable folders, or a folder above one. Those cannot be moved or removed.
    pub(super) fn leads_to_root(&self, path: &str) -> bool {
        self.roots.contains_key(path) || below(&self.roots, path).next().is_some()
    }

    /// Whether `path` is a writable folder, or lies in one.
    pub(super) fn covers(&self, path: &str) -> bool {
        self.roots.keys().any(|root| root == path || inside(root, path).is_some())
    }

    pub(super) fn get(&self, path: &str) -> Option<Entry> {
        if self.leads_to_root(path) { Some(None) } else { self.entries.get(path).cloned() }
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
