//! A slot's last successful save, opened for reading any of its pages.

use std::sync::Arc;

use crate::error::LoadError;
use crate::extents;
use crate::frame::{self, Contents};
use crate::map::{self, Map};
use crate::pages::{PageList, PageSet};
use crate::replay::{Replay, Search};
use crate::store::Store;

/// The changes since the last write, kept in RAM.
pub(crate) struct Patch {
    pub frames: Vec<Vec<u8>>,
    /// The slot's pages, if they are not the map's.
    pub pages: Option<PageList>,
    pub size: u64,
    pub store: Store,
}

impl Drop for Patch {
    fn drop(&mut self) {
        self.store.shared.stats.lock().ram_bytes -= self.size;
    }
}

pub(crate) struct Snapshot {
    pub slot: u64,
    pub store: Store,
    pub map: Map,
    pub pages: PageSet,
    patch: Option<Arc<Patch>>,
    /// What each frame of the patch holds.
    pub patched: Vec<Contents>,
}

impl Snapshot {
    pub fn new(store: Store, slot: u64, map: Map, patch: Option<Arc<Patch>>) -> Self {
        let pages = PageSet::from_list(patch.as_ref().and_then(|patch| patch.pages.as_ref()).unwrap_or(&map.pages));
        let patched = patch.iter().flat_map(|patch| &patch.frames).map(|frame| frame::contents(frame)).collect();
        Self { slot, store, map, pages, patch, patched }
    }

    pub fn patch_frames(&self) -> &[Vec<u8>] {
        self.patch.as_ref().map_or(&[], |patch| &patch.frames)
    }

    /// Hands each of `wanted`, which are among its pages, to `out` once. Gives the bytes read from the extent files.
    pub fn read(&self, wanted: &PageSet, out: &mut dyn FnMut(u64, &[u8])) -> Result<u64, LoadError> {
        let (mut search, mut replay) = (Search::new(wanted), Replay::new(wanted));
        for (frame, _) in self.patch_frames().iter().zip(&self.patched).filter(|(_, contents)| search.needs(contents)) {
            replay.feed(frame, out)?;
        }

        let windows = map::windows(map::newest_first(&self.map.layers).filter(|frame| search.needs(&frame.contents)));
        let mut reader = extents::Reader::new(&self.store.shared.dir);
        if windows.len() > 1 {
            reader.prefetch(windows.iter().flatten().map(|frame| frame.place));
        }
        let (mut buffer, mut read) = (Vec::new(), 0);
        for window in windows {
            read += reader.read(window.iter().map(|frame| frame.place), &mut buffer)? as u64;
            for (serial, sealed) in map::split(&window, &mut buffer) {
                replay.feed(self.store.sealer().open(self.slot, serial, sealed)?, out)?;
            }
        }
        if replay.is_complete() { Ok(read) } else { Err(LoadError::Damaged("pages are missing")) }
    }
}
