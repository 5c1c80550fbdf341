//! Page maps: which pages a slot has on disk, and where its frames are.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::error::LoadError;
use crate::extents::Place;
use crate::frame::Contents;
use crate::index::{self, LARGEST_VALUE};
use crate::pages::PageList;
use crate::store::Store;

/// The most read at once. Below 128 KiB, the allocator reuses memory instead of mapping more.
const WINDOW: usize = 124 << 10;
/// With this many layers, the next write replaces the small ones on top. It bounds a load's reads.
const MOST_LAYERS: usize = 8;

/// Where a sealed frame is, and what it holds.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FrameRef {
    pub place: Place,
    pub serial: u64,
    pub contents: Contents,
}

/// What one save wrote.
pub(crate) type Layer = Arc<Vec<FrameRef>>;

#[derive(Default)]
pub(crate) struct Map {
    pub pages: PageList,
    /// Oldest first.
    pub layers: Vec<Layer>,
}

impl Map {
    /// Puts together the parts that each of a slot's layers stored, oldest first.
    pub fn open<'a>(slot: u64, parts: impl Iterator<Item = &'a StoredPart>) -> Result<Self, LoadError> {
        let mut map = Self::default();
        for part in parts {
            let frames;
            (map.pages, frames) = part.get(slot)?;
            map.layers.push(Arc::new(frames));
        }
        Ok(map)
    }

    /// How many layers the next write should build on: all of them, or if there are too many, those
    /// up to the last one that outweighs everything above it.
    pub fn layers_to_keep(&self) -> usize {
        if self.layers.len() < MOST_LAYERS {
            return self.layers.len();
        }
        let size = |layers: &[Layer]| newest_first(layers).map(|frame| u64::from(frame.place.len)).sum::<u64>();
        let outweighs = |&kept: &usize| size(&self.layers[kept - 1..kept]) > size(&self.layers[kept..]);
        (1..=MOST_LAYERS / 2).rfind(outweighs).unwrap_or(1)
    }
}

/// One layer's part of a page map, sealed in the index. Dropping it removes it.
pub(crate) struct StoredPart {
    serial: u64,
    pieces: u32,
    store: Store,
}

impl StoredPart {
    /// Stores a layer's `frames`, and the slot's `pages` as of that layer.
    pub fn insert(store: &Store, slot: u64, pages: &PageList, frames: &[FrameRef]) -> Self {
        let mut sealed = postcard::to_stdvec(&(pages, frames)).expect("integers always serialise");
        let serial = store.sealer().seal(slot, &mut sealed);
        for (piece, bytes) in (0..).zip(sealed.chunks(LARGEST_VALUE)) {
            store.shared.index.set(index::map_key(serial, piece), Some(bytes.into()));
        }
        store.writer().post(Disk::settle_maps);
        Self { serial, pieces: sealed.len().div_ceil(LARGEST_VALUE) as u32, store: store.clone() }
    }

    fn get(&self, slot: u64) -> Result<(PageList, Vec<FrameRef>), LoadError> {
        let pieces = (0..self.pieces).map(|piece| self.store.shared.index.get(&index::map_key(self.serial, piece)));
        let pieces: Vec<_> = pieces.collect::<Option<_>>().ok_or(LoadError::Damaged("a page map is missing"))?;
        postcard::from_bytes(self.store.sealer().open(slot, self.serial, &mut pieces.concat())?)
            .or(Err(LoadError::Damaged("a page map is malformed")))
    }
}

impl Drop for StoredPart {
    fn drop(&mut self) {
        (0..self.pieces).for_each(|piece| self.store.shared.index.set(index::map_key(self.serial, piece), None));
        self.store.writer().post(Disk::settle_maps);
    }
}

/// The frames of `layers`, in the order in which a [replay](crate::replay) takes them.
pub(crate) fn newest_first(layers: &[Layer]) -> impl Iterator<Item = &FrameRef> {
    layers.iter().rev().flat_map(|layer| layer.iter())
}

/// `frames` in groups that are read together.
pub(crate) fn windows<'a>(frames: impl Iterator<Item = &'a FrameRef>) -> Vec<Vec<&'a FrameRef>> {
    let mut windows: Vec<Vec<&FrameRef>> = Vec::new();
    let mut room = 0;
    for frame in frames {
        let len = frame.place.len as usize;
        match windows.last_mut() {
            Some(window) if len <= room => window.push(frame),
            _ => {
                windows.push(vec![frame]);
                room = WINDOW;
            }
        }
        room = room.saturating_sub(len);
    }
    windows
}

/// The frames of a window, each with its part of the bytes that were read for it.
pub(crate) fn split<'a>(window: &[&FrameRef], mut bytes: &'a mut [u8]) -> impl Iterator<Item = (u64, &'a mut [u8])> {
    window.iter().map_while(move |frame| Some((frame.serial, bytes.split_off_mut(..frame.place.len as usize)?)))
}
