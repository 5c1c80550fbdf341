//! One guest's saved pages.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use crate::account::Account;
use crate::changes::{Base, Changes};
use crate::config::KIB;
use crate::disk::Reservation;
use crate::error::{LoadError, SaveError};
use crate::extents::{BLOCK, Place};
use crate::frame;
use crate::interrupt::Interrupt;
use crate::map::{FrameRef, Map, StoredPart};
use crate::pages::{Image, PAGE, PageList, PageSet, Run};
use crate::seal::TAG;
use crate::snapshot::{Patch, Snapshot};
use crate::store::Store;
use crate::writer::Span;

/// A slot is written afresh when its waste exceeds both this and the bytes that are still of use.
const TOLERATED_WASTE: u64 = 64 * KIB;
/// About what the file system writes of its own for an append. It outweighs a small patch.
const METADATA_PER_WRITE: u64 = 3 * BLOCK;

/// What a save did. Sizes are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Saved {
    /// The size of the pages that the slot now holds.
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
    /// Whether pages that were saved before, and are not given now, stay as they were. If not, they are forgotten.
    pub partial: bool,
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
    /// What is on disk, oldest first.
    layers: Vec<StoredLayer>,
    patch: Option<Arc<Patch>>,
    /// The last successful save, while pages are being loaded from it bit by bit.
    open: Option<Arc<Snapshot>>,
    draft: Option<Draft>,
    account: Account,
    /// The bytes written for pages that were written before, since they were last asked for.
    rewritten: u64,
    /// Declared last, so that the writer thread outlives the fields that post to it.
    store: Store,
}

struct StoredLayer {
    map: StoredPart,
    spans: Vec<Span>,
}

fn footprint(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.place.footprint()).sum()
}

/// A layer that is being written. If its save does not finish, the next one goes on from it.
#[derive(Default)]
struct Draft {
    /// How many of the map's layers it lies on.
    base: usize,
    /// A later attempt's frames come first, and so outrank an earlier one's.
    layer: Vec<FrameRef>,
    spans: Vec<Span>,
}

impl Draft {
    fn footprint(&self) -> u64 {
        footprint(&self.spans)
    }
}

/// One save under way.
#[derive(Clone, Copy)]
struct Save<'a> {
    image: &'a Image<'a>,
    last: &'a Snapshot,
    terms: Terms<'a>,
}

impl<'a> Save<'a> {
    fn changes(self, base: Base<'_>) -> Result<Option<Changes<'a>>, SaveError> {
        Changes::since(base, self.image, self.last, self.terms.interrupt)
    }
}

impl Store {
    /// An empty slot, for one guest instance.
    pub fn slot(&self) -> Slot {
        self.slot_for(Account::default())
    }

    /// An empty slot whose writes count against `account`, which lasts across an operator's instances.
    pub fn slot_for(&self, account: Account) -> Slot {
        Slot::new(self.clone(), self.shared.next_slot.fetch_add(1, std::sync::atomic::Ordering::Relaxed), account)
    }
}

impl Slot {
    pub(crate) fn new(store: Store, id: u64, account: Account) -> Self {
        Self { id, layers: Vec::new(), patch: None, open: None, draft: None, account, rewritten: 0, store }
    }

    /// Saves all of the guest's dirty pages, given in ascending order. A page that was saved before
    /// and is absent now is forgotten. After an error, the slot still holds its previous save.
    pub fn save(&mut self, runs: &[Run<'_>], interrupt: &Interrupt) -> Result<Saved, SaveError> {
        self.save_on(runs, Terms { interrupt, may_rewrite: u64::MAX, partial: false })
    }

    /// Like [`save`](Self::save), on other terms.
    pub fn save_on(&mut self, runs: &[Run<'_>], terms: Terms<'_>) -> Result<Saved, SaveError> {
        let mut image = Image::new(runs)?;
        terms.interrupt.check()?;
        let last = match self.snapshot() {
            Ok(last) => last,
            Err(error) if terms.partial => return Err(error.into()),
            Err(_) => Arc::new(Snapshot::new(self.store.clone(), self.id, Map::default(), None)),
        };
        if terms.partial {
            image = image.over(&last.pages);
        }
        let (save, kept) = (Save { image: &image, last: &last, terms }, last.map.layers.len());
        let written = if kept > 0
            && let Some(changes) = save.changes(Base { kept, draft: None })?
        {
            self.update(save, &changes)?
        } else if let Some(outcome) = self.finish_draft(0, save) {
            outcome?
        } else {
            self.write(0, save, &Changes::everything(&image, &last))?
        };
        self.open = None;
        Ok(Saved { bytes: image.bytes(), written, in_ram: self.patch_size() })
    }

    /// What saves, finished or not, have written since the last call for pages that were written before.
    pub fn take_rewritten(&mut self) -> u64 {
        std::mem::take(&mut self.rewritten)
    }

    /// Hands each page of the last successful save to `out` once, as an address and consecutive
    /// pages, in no particular order. The slot keeps them, so that the next save writes only changes.
    pub fn load(&self, out: &mut dyn FnMut(u64, &[u8])) -> Result<Loaded, LoadError> {
        let last = self.snapshot()?;
        self.read(&last, &last.pages, out)
    }

    /// Like [`load`](Self::load), for the pages within `ranges` of addresses, which ascend. The page map stays open
    /// until the next successful save, so that further calls are cheap.
    pub fn load_within(&mut self, ranges: &[Range<u64>], out: &mut dyn FnMut(u64, &[u8])) -> Result<Loaded, LoadError> {
        let last = self.snapshot()?;
        self.open = Some(last.clone());
        let numbers = ranges.iter().map(|range| range.start / PAGE as u64..range.end.div_ceil(PAGE as u64));
        self.read(&last, &last.pages.within(numbers), out)
    }

    fn read(&self, last: &Snapshot, wanted: &PageSet, out: &mut dyn FnMut(u64, &[u8])) -> Result<Loaded, LoadError> {
        if wanted.len() == 0 {
            return Ok(Loaded::default());
        }
        let _loading = self.store.shared.loads.begin();
        let read = last.read(wanted, &mut |first, bytes| out(first * PAGE as u64, bytes))?;
        Ok(Loaded { bytes: (wanted.len() * PAGE) as u64, read })
    }

    fn snapshot(&self) -> Result<Arc<Snapshot>, LoadError> {
        if let Some(open) = &self.open {
            return Ok(open.clone());
        }
        let map = Map::open(self.id, self.layers.iter().map(|layer| &layer.map))?;
        Ok(Arc::new(Snapshot::new(self.store.clone(), self.id, map, self.patch.clone())))
    }

    /// Saves over intact earlier layers, in the cheapest way that works. Gives the bytes written.
    fn update(&mut self, save: Save, changes: &Changes) -> Result<u64, SaveError> {
        let shared = self.store.shared.clone();
        let patch = self.make_patch(save, changes)?;
        let stored: u64 = self.layers.iter().map(|layer| footprint(&layer.spans)).sum();
        let wasteful = stored.saturating_sub(changes.useful_bytes) > changes.useful_bytes.max(TOLERATED_WASTE);
        let shed = |patch: &Patch| shared.tuning.sheds_patches && patch.size > BLOCK && shared.shedding.has_credit();

        // The first write that succeeds ends the save. If none does, the patch may still stand in.
        let mut outcome = self.finish_draft(self.layers.len(), save);
        if outcome.is_none() && wasteful {
            outcome = Some(self.write(0, save, &changes.afresh()));
        }
        let was_refused = |outcome: &Result<_, _>| outcome.is_err() && !save.terms.interrupt.is_triggered();
        if outcome.as_ref().is_none_or(was_refused) && patch.as_ref().is_none_or(shed) {
            outcome = Some(self.add_layer(save, changes));
        }
        match outcome {
            Some(Ok(written)) => {
                shared.shedding.charge_leniently(written + METADATA_PER_WRITE);
                Ok(written)
            }
            Some(Err(error)) if patch.is_none() => Err(error),
            _ => {
                self.patch = patch.map(Arc::new);
                Ok(0)
            }
        }
    }

    /// The changes as a patch, if they fit this slot's and the store's share of RAM.
    fn make_patch(&self, Save { image, last, terms }: Save, changes: &Changes) -> Result<Option<Patch>, SaveError> {
        let shared = &self.store.shared;
        let pages = Some(image.set.to_list()).filter(|pages| *pages != last.map.pages);
        let (mut frames, mut size) = (Vec::new(), pages.as_ref().map_or(0, PageList::ram) as u64);
        for frame in changes.frames() {
            terms.interrupt.check()?;
            let frame = frame?;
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

    fn add_layer(&mut self, save: Save, changes: &Changes) -> Result<u64, SaveError> {
        let kept = save.last.map.layers_to_keep();
        if kept < self.layers.len()
            && let Some(merged) = save.changes(Base { kept, draft: None })?
        {
            return self.write(kept, save, &merged);
        }
        self.write(self.layers.len(), save, changes)
    }

    /// Writes what the draft lacks. `None` if there is no draft that is of use on top of so many `intact` layers.
    fn finish_draft(&mut self, intact: usize, save: Save) -> Option<Result<u64, SaveError>> {
        let draft =
            self.draft.take().filter(|draft| draft.base <= intact && draft.footprint() <= 2 * save.image.bytes())?;
        match save.changes(Base { kept: draft.base, draft: Some(&Arc::new(draft.layer.clone())) }).transpose()? {
            Ok(changes) => Some(self.complete(draft, save, &changes)),
            Err(error) => {
                self.draft = Some(draft);
                Some(Err(error))
            }
        }
    }

    /// Writes `changes` as a layer on top of the oldest `kept`, and lets go of everything else.
    fn write(&mut self, kept: usize, save: Save, changes: &Changes) -> Result<u64, SaveError> {
        self.complete(Draft { base: kept, ..Draft::default() }, save, changes)
    }

    fn complete(&mut self, mut draft: Draft, save: Save, changes: &Changes) -> Result<u64, SaveError> {
        let (before, earlier_frames) = (draft.footprint(), draft.layer.len());
        let outcome = self.extend(&mut draft, changes, save.terms);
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

        let Draft { base, layer, mut spans } = draft;
        let map = StoredPart::insert(&self.store, self.id, &save.image.set.to_list(), &layer);
        spans.shrink_to_fit();
        self.layers.truncate(base);
        self.layers.push(StoredLayer { map, spans });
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
    fn reserve(
        &self,
        changes: &Changes,
        Terms { interrupt, may_rewrite, .. }: Terms,
    ) -> Result<Reservation, SaveError> {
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
            let sizes = changes.frames().map(|frame| interrupt.check().and_then(|()| Ok((frame?.len() + TAG) as u64)));
            reserve(sizes.sum::<Result<_, _>>()?)
        })
    }

    /// Seals and appends one write's worth of `frames`, and adds them to `layer`.
    fn write_piece(
        &self,
        frames: &mut impl Iterator<Item = Result<Vec<u8>, LoadError>>,
        layer: &mut Vec<FrameRef>,
        interrupt: &Interrupt,
    ) -> Result<Span, SaveError> {
        let shared = &self.store.shared;
        let (mut bytes, mut sealed) = (Vec::new(), Vec::new());
        while bytes.len() < shared.tuning.write_size
            && let Some(mut frame) = frames.next().transpose()?
        {
            interrupt.check()?;
            let contents = frame::contents(&frame);
            let serial = self.store.sealer().seal(self.id, &mut frame);
            sealed.push((serial, contents, bytes.len() as u32, frame.len() as u32));
            bytes.append(&mut frame);
        }
        shared.rate.wait((bytes.len() as u64).next_multiple_of(BLOCK), interrupt)?;
        let span = self.store.writer().append(bytes, interrupt)?;
        let Place { file, offset, .. } = span.place;
        layer.extend(sealed.into_iter().map(|(serial, contents, at, len)| FrameRef {
            place: Place { file, offset: offset + at, len },
            serial,
            contents,
        }));
        Ok(span)
    }
}
