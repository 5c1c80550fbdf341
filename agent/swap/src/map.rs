//! Page maps: which pages a slot has on disk, and where its frames are.

use serde::{Deserialize, Serialize};

use crate::error::LoadError;
use crate::extents::Place;
use crate::pages::PageList;
use crate::seal::Sealer;

/// The most read at once. Below 128 KiB, the allocator reuses memory instead of mapping more.
const WINDOW: usize = 124 << 10;
/// With this many layers, the next write replaces the small ones on top. It bounds a load's reads.
const MOST_LAYERS: usize = 8;

/// Where a sealed frame is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct FrameRef {
    pub place: Place,
    pub serial: u64,
}

/// What one save wrote.
pub(crate) type Layer = Vec<FrameRef>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Map {
    pub pages: PageList,
    /// Oldest first.
    pub layers: Vec<Layer>,
}

impl Map {
    /// The sealed map and its serial number.
    pub fn seal(&self, sealer: &Sealer, slot: u64) -> (Vec<u8>, u64) {
        let mut bytes = postcard::to_stdvec(self).expect("integers always serialise");
        let serial = sealer.seal(slot, &mut bytes);
        (bytes, serial)
    }

    pub fn open(sealer: &Sealer, slot: u64, serial: u64, sealed: &mut [u8]) -> Result<Self, LoadError> {
        postcard::from_bytes(sealer.open(slot, serial, sealed)?).or(Err(LoadError::Damaged("a page map is malformed")))
    }

    /// How many layers the next write should build on: all of them, or if there are too many, those
    /// up to the last one that outweighs everything above it.
    pub fn layers_to_keep(&self) -> usize {
        if self.layers.len() < MOST_LAYERS {
            return self.layers.len();
        }
        let size = |layers: &[Layer]| layers.iter().flatten().map(|frame| u64::from(frame.place.len)).sum::<u64>();
        let outweighs = |&kept: &usize| size(&self.layers[kept - 1..kept]) > size(&self.layers[kept..]);
        (1..=MOST_LAYERS / 2).rfind(outweighs).unwrap_or(1)
    }
}

/// The frames of `layers`, newest layer first, in groups that are read together.
pub(crate) fn windows(layers: &[Layer]) -> Vec<Vec<FrameRef>> {
    let mut windows: Vec<Vec<FrameRef>> = Vec::new();
    let mut room = 0;
    for &frame in layers.iter().rev().flatten() {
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
pub(crate) fn split<'a>(window: &[FrameRef], mut bytes: &'a mut [u8]) -> impl Iterator<Item = (u64, &'a mut [u8])> {
    window.iter().map_while(move |frame| Some((frame.serial, bytes.split_off_mut(..frame.place.len as usize)?)))
}
