//! Extent files: where sealed frames live.
//!
//! All slots append to one file until it is full, so writes are sequential. Freed ranges become
//! holes, and a file with nothing left in it is deleted. No descriptor is kept between operations,
//! so a deleted folder is noticed at once and made again by the next write.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, FallocateFlags};
use serde::{Deserialize, Serialize};

use crate::error::{LoadError, SaveError};

const FOLDER: &str = "extents";
const FILE_SIZE: u64 = 8 << 20;
/// Writes start on file system blocks, so that none rewrites a block and each can become a hole.
pub(crate) const BLOCK: u64 = 4096;

/// A range of an extent file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Place {
    pub file: u64,
    pub offset: u32,
    pub len: u32,
}

impl Place {
    /// The disk space that a write to this place takes.
    pub fn footprint(&self) -> u64 {
        u64::from(self.len).next_multiple_of(BLOCK)
    }
}

fn path_of(store: &Path, file: u64) -> PathBuf {
    store.join(FOLDER).join(file.to_string())
}

#[derive(Default)]
struct Usage {
    /// Bytes that some slot needs.
    live: u64,
    /// Bytes that take space: more than `live` where holes cannot be made.
    held: u64,
}

/// The writing side, which the writer thread owns.
pub(crate) struct Extents {
    store: PathBuf,
    files: HashMap<u64, Usage>,
    /// The file being filled, and how far.
    tail: (u64, u64),
    held: u64,
}

impl Extents {
    /// Discards the files of an earlier process, whose key is gone.
    pub fn new(store: &Path) -> Self {
        remove(&store.join(FOLDER));
        Self { store: store.to_owned(), files: HashMap::new(), tail: (0, 0), held: 0 }
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    /// Appends to the page cache. [`write_out`](Self::write_out) sends it to the disk.
    pub fn append(&mut self, bytes: &[u8]) -> Result<Place, SaveError> {
        if self.tail.1 >= FILE_SIZE {
            self.roll();
        }
        let place = Place { file: self.tail.0, offset: self.tail.1 as u32, len: bytes.len() as u32 };
        let usage = self.files.entry(place.file).or_default();
        for count in [&mut usage.live, &mut usage.held, &mut self.held, &mut self.tail.1] {
            *count += place.footprint();
        }
        let path = path_of(&self.store, place.file);
        let written = create(&path).and_then(|file| {
            // Setting the length first keeps the next append from touching this one's last block.
            file.set_len(self.tail.1)?;
            file.write_all_at(bytes, place.offset.into())
        });
        written.map(|()| place).map_err(|cause| {
            self.roll();
            self.free(place);
            SaveError::writing(&path, &cause)
        })
    }

    /// Sends what was appended to a file to the disk, and waits for it.
    ///
    /// Done here and not by the kernel later, the write has this thread's I/O priority, its errors
    /// are seen, and its pages can be reclaimed. Nothing needs to survive a power cut, so the
    /// journal and the disk's cache are left alone.
    pub fn write_out(&self, file: u64) -> Result<(), (PathBuf, io::Error)> {
        let path = path_of(&self.store, file);
        let sync = |file: File| {
            let flags = libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
            // SAFETY: the call takes no pointers, and `file` keeps the descriptor open.
            match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        match File::open(&path).and_then(sync) {
            Err(cause) if cause.kind() != io::ErrorKind::Unsupported => Err((path, cause)),
            _ => Ok(()),
        }
    }

    /// Gives back the space of one append.
    pub fn free(&mut self, place: Place) {
        let Some(usage) = self.files.get_mut(&place.file) else { return };
        let path = path_of(&self.store, place.file);
        usage.live -= place.footprint();
        if usage.live == 0 {
            self.held -= usage.held;
            self.files.remove(&place.file);
            remove(&path);
            if place.file == self.tail.0 {
                self.roll();
            }
            return;
        }
        let punched = OpenOptions::new().write(true).open(&path).and_then(|file| {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            Ok(rustix::fs::fallocate(file, hole, place.offset.into(), place.footprint())?)
        });
        if punched.is_ok() || !path.exists() {
            usage.held -= place.footprint();
            self.held -= place.footprint();
        }
    }

    fn roll(&mut self) {
        self.tail = (self.tail.0 + 1, 0);
    }
}

/// Opens a file of the store for writing, making it and its folder if need be.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    let open = || OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path);
    open().or_else(|_| {
        let folder = path.parent().unwrap_or(path);
        if folder.ends_with(FOLDER) && folder.is_file() {
            fs::remove_file(folder)?;
        }
        fs::create_dir_all(folder)?;
        open()
    })
}

/// The reading side, for any thread. It holds one file open at a time.
pub(crate) struct Reader<'a> {
    store: &'a Path,
    open: Option<(u64, File)>,
}

impl<'a> Reader<'a> {
    pub fn new(store: &'a Path) -> Self {
        Self { store, open: None }
    }

    /// Starts the disk on places that will be read soon.
    pub fn prefetch(&mut self, places: impl IntoIterator<Item = Place>) {
        for place in join(places) {
            if let Ok(file) = self.file(place.file) {
                // Only a hint: the read that follows reports any trouble.
                let _ =
                    rustix::fs::fadvise(file, place.offset.into(), NonZeroU64::new(place.len.into()), Advice::WillNeed);
            }
        }
    }

    /// Reads places, one after another, into the start of `buffer`. Gives the bytes read.
    pub fn read(&mut self, places: impl IntoIterator<Item = Place>, buffer: &mut Vec<u8>) -> Result<usize, LoadError> {
        let places = join(places);
        let total = places.iter().map(|place| place.len as usize).sum();
        if buffer.len() < total {
            *buffer = vec![0; total];
        }
        let mut at = 0;
        for place in places {
            let part = &mut buffer[at..at + place.len as usize];
            at += part.len();
            let read = hibernal_base::wait_out(|| self.file(place.file)?.read_exact_at(part, place.offset.into()));
            read.map_err(|cause| LoadError::Io { path: path_of(self.store, place.file), cause })?;
        }
        Ok(total)
    }

    fn file(&mut self, number: u64) -> io::Result<&File> {
        let open = match self.open.take() {
            Some(open) if open.0 == number => open,
            _ => {
                let file = File::open(path_of(self.store, number))?;
                // What lies beyond a place is another page's, or another guest's, and would only fill the cache.
                let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
                (number, file)
            }
        };
        Ok(&self.open.insert(open).1)
    }
}

/// Merges places that follow each other directly.
fn join(places: impl IntoIterator<Item = Place>) -> Vec<Place> {
    let mut joined: Vec<Place> = Vec::new();
    for place in places {
        match joined.last_mut() {
            Some(last) if last.file == place.file && last.offset + last.len == place.offset => last.len += place.len,
            _ => joined.push(place),
        }
    }
    joined
}

/// Removes a file or folder of the store, if it can. What stays behind is never trusted.
pub(crate) fn remove(path: &Path) {
    drop(fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)));
}
