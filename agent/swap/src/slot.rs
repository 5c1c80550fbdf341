//! One guest's saved pages.

use std::time::Instant;

use crate::account::Account;
use crate::changes::Changes;
use crate::config::KIB;
use crate::disk::{Disk, Reservation};
use crate::error::{LoadError, SaveError};
use crate::extents::{self, BLOCK, Place};
use crate::index::{self, LARGEST_VALUE};
use crate::interrupt::Interrupt;
use crate::map::{self, FrameRef, Layer, Map};
use crate::pages::{Image, PAGE, PageList, PageSet, Run};
use crate::replay::Replay;
use crate::seal::TAG;
use crate::store::Store;
use crate::writer::Span;

/// A slot is written afresh when its waste exceeds both this and the bytes that are still of use.
const TOLERATED_WASTE: u64 = 64 * KIB;
/// About what the file system writes of its own for an append. It outweighs a small patch.
const METADATA_PER_WRITE: u64 = 3 * BLOCK;

/// What a save did. Sizes are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Saved {
    /// The size of the runs.
    pub bytes: u64,
    /// What it added to the extent files.
    pub written: u64,
    /// What the slot now holds in RAM instead.
    pub in_ram: u64,
}

/// What a save is subject to.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// Calls it off.
    pub interrupt: &'a Interrupt,
    /// The most bytes that it may write for pages that were written before.
    pub may_rewrite: u64,
}

/// What a load did. Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loaded {
    /// The size of the pages handed back.
    pub bytes: u64,
    /// What it read from the extent files.
    pub read: u64,
}

/// Holds the pages of one guest instance. Dropping it gives its space back in the background.
pub struct Slot {
    id: u64,
    /// What is on disk: the page map, and the space of each of its layers.
    map: Option<StoredMap>,
    spans: Vec<Vec<Span>>,
    patch: Option<Patch>,
    draft: Option<Draft>,
    account: Account,
    /// The bytes written for pages that were written before, since they were last asked for.
    rewritten: u64,
    /// Declared last, so that the writer thread outlives the fields that post to it.
    store: Store,
}

/// A layer that is being written. If its save does not finish, the next one goes on from it.
#[derive(Default)]
struct Draft {
    /// How many of the map's layers it lies on.
    base: usize,
    /// A later attempt's frames come first, and so outrank an earlier one's.
    layer: Layer,
    spans: Vec<Span>,
}

impl Draft {
    fn footprint(&self) -> u64 {
        self.spans.iter().map(|span| span.place.footprint()).sum()
    }
}

/// The changes since the last write, kept in RAM.
struct Patch {
    frames: Vec<Vec<u8>>,
    /// The slot's pages, if they are not the map's.
    pages: Option<PageList>,
    size: u64,
    store: Store,
}

impl Drop for Patch {
    fn drop(&mut self) {
        self.store.shared.stats.lock().ram_bytes -= self.size;
    }
}

/// A sealed page map in the index. Dropping it removes it.
struct StoredMap {
    serial: u64,
    pieces: u32,
    store: Store,
}

impl StoredMap {
    fn insert(store: &Store, slot: u64, map: &Map) -> Self {
        let (sealed, serial) = map.seal(store.sealer(), slot);
        for (piece, bytes) in (0..).zip(sealed.chunks(LARGEST_VALUE)) {
            store.shared.index.set(index::map_key(serial, piece), Some(bytes.into()));
        }
        store.writer().post(Disk::settle_maps);
        Self { serial, pieces: sealed.len().div_ceil(LARGEST_VALUE) as u32, store: store.clone() }
    }

    fn get(&self, slot: u64) -> Result<Map, LoadError> {
        let pieces = (0..self.pieces).map(|piece| self.store.shared.index.get(&index::map_key(self.serial, piece)));
        let pieces: Vec<_> = pieces.collect::<Option<_>>().ok_or(LoadError::Damaged("a page map is missing"))?;
        Map::open(self.store.sealer(), slot, self.serial, &mut pieces.concat())
    }
}

impl Drop for StoredMap {
    fn drop(&mut self) {
        (0..self.pieces).for_each(|piece| self.store.shared.index.set(index::map_key(self.serial, piece), None));
        self.store.writer().post(Disk::settle_maps);
    }
}

impl Slot {
    pub(crate) fn new(store: Store, id: u64, account: Account) -> Self {
        Self { id, map: None, spans: Vec::new(), patch: None, draft: None, account, rewritten: 0, store }
    }

    /// Saves all of the guest's dirty pages, given in ascending order. A page that was saved before
    /// and is absent now is forgotten. After an error, the slot still holds its previous save.
    pub fn save(&mut self, runs: &[Run<'_>], interrupt: &Interrupt) -> Result<Saved, SaveError> {
        self.save_on(runs, Terms { interrupt, may_rewrite: u64::MAX })
    }

    /// Like [`save`](Self::save), with a limit on wear.
    pub fn save_on(&mut self, runs: &[Run<'_>], terms: Terms<'_>) -> Result<Saved, SaveError> {
        let image = Image::new(runs)?;
        terms.interrupt.check()?;
        let map = self.map.as_ref().and_then(|map| map.get(self.id).ok());
        let written = match map {
            Some(map) if let Some(changes) = self.changes(&map.layers, &image, terms.interrupt)? => {
                self.update(&map, &image, &changes, terms)?
            }
            _ => match self.finish_draft(&[], &image, terms) {
                Some(outcome) => outcome?,
                None => self.write(&[], &image, &Changes::everything(&image), terms)?,
            },
        };
        Ok(Saved { bytes: image.bytes(), written, in_ram: self.patch_size() })
    }

    /// What saves, finished or not, have written since the last call for pages that were written before.
    pub fn take_rewritten(&mut self) -> u64 {
        std::mem::take(&mut self.rewritten)
    }

    /// Hands each page of the last successful save to `out` once, as an address and consecutive
    /// pages, in no particular order. The slot keeps them, so that the next save writes only changes.
    pub fn load(&self, out: &mut dyn FnMut(u64, &[u8])) -> Result<Loaded, LoadError> {
        let Some(map) = &self.map else { return Ok(Loaded::default()) };
        let _loading = self.store.shared.loads.begin();
        let map = map.get(self.id)?;
        let wanted =
            PageSet::from_list(self.patch.as_ref().and_then(|patch| patch.pages.as_ref()).unwrap_or(&map.pages));
        let mut replay = Replay::new(&wanted);
        let mut out = |first: u64, bytes: &[u8]| out(first * PAGE as u64, bytes);
        for frame in self.patch.iter().flat_map(|patch| &patch.frames) {
            replay.feed(frame, &mut out)?;
        }

        let mut reader = extents::Reader::new(&self.store.shared.dir);
        if map.layers.len() > 1 || self.spans.iter().flatten().count() > 1 {
            reader.prefetch(self.spans.iter().rev().flatten().map(|span| span.place));
        }
        let (mut buffer, mut read) = (Vec::new(), 0);
        for window in map::windows(&map.layers) {
            read += reader.read(window.iter().map(|frame| frame.place), &mut buffer)? as u64;
            for (serial, sealed) in map::split(&window, &mut buffer) {
                replay.feed(self.store.sealer().open(self.id, serial, sealed)?, &mut out)?;
            }
        }
        if !replay.is_complete() {
            return Err(LoadError::Damaged("pages are missing"));
        }
        Ok(Loaded { bytes: (wanted.len() * PAGE) as u64, read })
    }

    fn changes<'a>(
        &self,
        layers: &[Layer],
        image: &'a Image<'a>,
        interrupt: &Interrupt,
    ) -> Result<Option<Changes<'a>>, SaveError> {
        Changes::since(layers, image, &self.store, self.id, interrupt)
    }

    /// Saves over intact earlier layers, in the cheapest way that works. Gives the bytes written.
    fn update(&mut self, map: &Map, image: &Image, changes: &Changes, terms: Terms) -> Result<u64, SaveError> {
        let shared = self.store.shared.clone();
        let patch = self.make_patch(map, image, changes, terms.interrupt)?;
        let stored: u64 = self.spans.iter().flatten().map(|span| span.place.footprint()).sum();
        let wasteful = stored.saturating_sub(changes.useful_bytes) > changes.useful_bytes.max(TOLERATED_WASTE);
        let shed = |patch: &Patch| shared.tuning.sheds_patches && patch.size > BLOCK && shared.shedding.has_credit();

        // The first write that succeeds ends the save. If none does, the patch may still stand in.
        let mut outcome = self.finish_draft(&map.layers, image, terms);
        if outcome.is_none() && wasteful {
            outcome = Some(self.write(&[], image, &changes.afresh(), terms));
        }
        let was_refused = |outcome: &Result<_, _>| outcome.is_err() && !terms.interrupt.is_triggered();
        if outcome.as_ref().is_none_or(was_refused) && patch.as_ref().is_none_or(shed) {
            outcome = Some(self.add_layer(map, image, changes, terms));
        }
        match outcome {
            Some(Ok(written)) => {
                shared.shedding.charge_leniently(written + METADATA_PER_WRITE);
                Ok(written)
            }
            Some(Err(error)) if patch.is_none() => Err(error),
            _ => {
                self.patch = patch;
                Ok(0)
            }
        }
    }

    /// The changes as a patch, if they fit this slot's and the store's share of RAM.
    fn make_patch(
        &self,
        map: &Map,
        image: &Image,
        changes: &Changes,
        interrupt: &Interrupt,
    ) -> Result<Option<Patch>, SaveError> {
        let shared = &self.store.shared;
        let pages = Some(image.set.to_list()).filter(|pages| *pages != map.pages);
        let (mut frames, mut size) = (Vec::new(), pages.as_ref().map_or(0, PageList::ram) as u64);
        for frame in changes.frames() {
            interrupt.check()?;
            size += frame.len() as u64;
            if size > shared.tuning.patch_limit + image.bytes() / 16 {
                return Ok(None);
            }
            frames.push(frame);
        }
        let mut stats = shared.stats.lock();
        if size > self.patch_size() && stats.ram_bytes - self.patch_size() + size > shared.ram_limit {
            return Ok(None);
        }
        stats.ram_bytes += size;
        Ok(Some(Patch { frames, pages, size, store: self.store.clone() }))
    }

    fn patch_size(&self) -> u64 {
        self.patch.as_ref().map_or(0, |patch| patch.size)
    }

    fn add_layer(&mut self, map: &Map, image: &Image, changes: &Changes, terms: Terms) -> Result<u64, SaveError> {
        let kept = &map.layers[..map.layers_to_keep()];
        if kept.len() < map.layers.len()
            && let Some(merged) = self.changes(kept, image, terms.interrupt)?
        {
            return self.write(kept, image, &merged, terms);
        }
        self.write(&map.layers, image, changes, terms)
    }

    /// Writes what the draft on `layers` lacks. `None` if there is no draft that is of use.
    fn finish_draft(&mut self, layers: &[Layer], image: &Image, terms: Terms) -> Option<Result<u64, SaveError>> {
        let draft = self.draft.take().filter(|draft| draft.footprint() <= 2 * image.bytes())?;
        let kept = layers.get(..draft.base)?;
        match self.changes(&[kept, std::slice::from_ref(&draft.layer)].concat(), image, terms.interrupt).transpose()? {
            Ok(changes) => Some(self.complete(draft, kept, image, &changes, terms)),
            Err(error) => {
                self.draft = Some(draft);
                Some(Err(error))
            }
        }
    }

    /// Writes `changes` as a layer on top of `kept`, and lets go of everything else.
    fn write(&mut self, kept: &[Layer], image: &Image, changes: &Changes, terms: Terms) -> Result<u64, SaveError> {
        self.complete(Draft { base: kept.len(), ..Draft::default() }, kept, image, changes, terms)
    }

    fn complete(
        &mut self,
        mut draft: Draft,
        kept: &[Layer],
        image: &Image,
        changes: &Changes,
        terms: Terms,
    ) -> Result<u64, SaveError> {
        let (before, earlier_frames) = (draft.footprint(), draft.layer.len());
        let outcome = self.extend(&mut draft, changes, terms);
        draft.layer.rotate_left(earlier_frames);
        let written = draft.footprint() - before;
        self.account.spend(Instant::now(), written);
        self.rewritten += written.saturating_sub(changes.new_bytes());
        if let Err(error) = outcome {
            // A draft must not hold space that the store is short of.
            let lacks_space =
                matches!(error, SaveError::Quota { .. } | SaveError::DiskFull { .. } | SaveError::Io { .. });
            if !lacks_space && !draft.layer.is_empty() {
                self.draft = Some(draft);
            }
            return Err(error);
        }

        let Draft { layer, mut spans, .. } = draft;
        let map = Map { pages: image.set.to_list(), layers: [kept, &[layer]].concat() };
        self.map = Some(StoredMap::insert(&self.store, self.id, &map));
        self.spans.truncate(kept.len());
        spans.shrink_to_fit();
        self.spans.push(spans);
        (self.patch, self.draft) = (None, None);
        Ok(written)
    }

    fn extend(&self, draft: &mut Draft, changes: &Changes, terms: Terms) -> Result<(), SaveError> {
        let mut room = self.reserve(changes, terms)?;
        let mut frames = changes.frames().peekable();
        while frames.peek().is_some() {
            let span = self.write_piece(&mut frames, &mut draft.layer, terms.interrupt)?;
            room.used(span.place.footprint());
            draft.spans.push(span);
        }
        Ok(())
    }

    /// Refuses a write that could not finish, before it uses up budget for nothing.
    fn reserve(&self, changes: &Changes, Terms { interrupt, may_rewrite }: Terms) -> Result<Reservation, SaveError> {
        let write_size = self.store.shared.tuning.write_size as u64;
        let reserve = |bytes: u64| {
            if bytes.saturating_sub(changes.new_bytes()) > may_rewrite {
                return Err(SaveError::Wear);
            }
            let padded = bytes + bytes.div_ceil(write_size) * BLOCK;
            let room = self.store.writer().run(interrupt, move |disk| disk.reserve(padded))??;
            let is_fair =
                self.store.stats().budget_left.is_none_or(|left| self.account.spent(Instant::now()) + padded <= left);
            if is_fair { Ok(room) } else { Err(SaveError::Share) }
        };
        reserve(changes.worst_case()).or_else(|_| {
            let sizes = changes.frames().map(|frame| interrupt.check().map(|()| (frame.len() + TAG) as u64));
            reserve(sizes.sum::<Result<_, _>>()?)
        })
    }

    /// Seals and appends one write's worth of `frames`, and adds them to `layer`.
    fn write_piece(
        &self,
        frames: &mut impl Iterator<Item = Vec<u8>>,
        layer: &mut Layer,
        interrupt: &Interrupt,
    ) -> Result<Span, SaveError> {
        let shared = &self.store.shared;
        let (mut bytes, mut sealed) = (Vec::new(), Vec::new());
        while bytes.len() < shared.tuning.write_size
            && let Some(mut frame) = frames.next()
        {
            interrupt.check()?;
            let serial = self.store.sealer().seal(self.id, &mut frame);
            sealed.push((serial, bytes.len() as u32, frame.len() as u32));
            bytes.append(&mut frame);
        }
        shared.rate.wait((bytes.len() as u64).next_multiple_of(BLOCK), interrupt)?;
        let span = self.store.writer().append(bytes, interrupt)?;
        let Place { file, offset, .. } = span.place;
        layer.extend(
            sealed
                .into_iter()
                .map(|(serial, at, len)| FrameRef { place: Place { file, offset: offset + at, len }, serial }),
        );
        Ok(span)
    }
}
