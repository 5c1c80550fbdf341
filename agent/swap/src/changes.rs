//! What a guest has changed since its pages were written.
//!
//! A save compares the guest's pages with the written ones themselves, normally from the page
//! cache. That needs no RAM for hashes, cannot be fooled by a collision, yields differences smaller
//! than pages, and finds damage while the guest is still resident and can be written again.

use std::borrow::Cow;
use std::ops::Range;

use crate::error::{LoadError, SaveError};
use crate::interrupt::Interrupt;
use crate::map::{self, Layer};
use crate::pages::{Image, PAGE, PageSet};
use crate::replay::{MALFORMED, Replay, Search};
use crate::snapshot::Snapshot;
use crate::{diff, extents, frame};

/// How many pages that the guest does not hold are read back at a time, when they must be written again.
const BATCH: usize = 64;
/// A page whose difference is longer than this is saved whole.
const LONGEST_DIFF: usize = PAGE * 3 / 4;
/// Beyond this many bytes of differences, pages are saved whole. It bounds a save's scratch memory.
const MOST_DIFF_BYTES: usize = 2 << 20;

#[derive(Clone, PartialEq)]
enum Change {
    None,
    Diff(Range<u32>),
    Whole,
}

/// What changes are measured from: the oldest `kept` layers of the last save, and perhaps a draft on top of them.
#[derive(Clone, Copy)]
pub(crate) struct Base<'a> {
    pub kept: usize,
    pub draft: Option<&'a Layer>,
}

pub(crate) struct Changes<'a> {
    image: &'a Image<'a>,
    /// Has the pages that the image has no content for.
    last: &'a Snapshot,
    /// By rank.
    pages: Vec<Change>,
    diff_bytes: Vec<u8>,
    /// About how many written bytes are whole pages that are still of use.
    pub useful_bytes: u64,
    /// How many of the pages have been written before.
    known_pages: usize,
}

impl<'a> Changes<'a> {
    /// The changes from nothing.
    pub fn everything(image: &'a Image<'a>, last: &'a Snapshot) -> Self {
        let pages = vec![Change::Whole; image.set.len()];
        Self { image, last, pages, diff_bytes: Vec::new(), useful_bytes: 0, known_pages: 0 }
    }

    /// The same pages, all to be written whole.
    pub fn afresh(&self) -> Self {
        Self { known_pages: self.known_pages, ..Self::everything(self.image, self.last) }
    }

    /// The most that the pages can take that have never been written.
    pub fn new_bytes(&self) -> u64 {
        ((self.pages.len() - self.known_pages) * (PAGE + frame::ENTRY_OVERHEAD)) as u64
    }

    /// The changes from `base`, or `None` if that can no longer be read.
    pub fn since(
        base: Base<'_>,
        image: &'a Image<'a>,
        last: &'a Snapshot,
        interrupt: &Interrupt,
    ) -> Result<Option<Self>, SaveError> {
        let mut changes = Self::everything(image, last);
        match changes.find(base, interrupt) {
            Ok(()) => Ok(Some(changes)),
            Err(SaveError::Unreadable(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn find(&mut self, base: Base<'_>, interrupt: &Interrupt) -> Result<(), SaveError> {
        let (image, last) = (self.image, self.last);
        let (kept, dropped) = last.map.layers.split_at(base.kept);
        let layers: Vec<Layer> = kept.iter().chain(base.draft).cloned().collect();
        let content = |number| image.content[image.set.rank(number)?];
        let is_absent = |&number: &u64| image.set.rank(number).is_some_and(|rank| image.content[rank].is_none());
        for (change, _) in self.pages.iter_mut().zip(&image.content).filter(|(_, content)| content.is_none()) {
            *change = Change::None;
        }
        let present = image.set.numbers().filter(|&number| content(number).is_some()).collect();
        self.compare(&layers, &present, |number| content(number).expect("it is present"), interrupt)?;

        if dropped.is_empty() && base.draft.is_none() {
            self.carry_patch(is_absent)?;
        } else {
            // An absent page differs from the base only if something other than the kept layers mentions it.
            let others = dropped.iter().chain(base.draft).flat_map(|layer| layer.iter().map(|frame| &frame.contents));
            let mentioned = others.chain(&last.patched).flat_map(|contents| contents.entries());
            let stale: PageSet = mentioned.map(|(number, _)| number).filter(is_absent).collect();
            for batch in stale.numbers().collect::<Vec<_>>().chunks(BATCH) {
                let batch: PageSet = batch.iter().copied().collect();
                let pages = read(last, &batch)?;
                self.compare(&layers, &batch, |number| &pages[batch.rank(number).expect("it was read")], interrupt)?;
            }
        }
        self.weigh(&layers);
        Ok(())
    }

    /// Sets the change of each of `wanted`, from what `layers` have to what `content` gives.
    fn compare<'b>(
        &mut self,
        layers: &[Layer],
        wanted: &PageSet,
        content: impl Fn(u64) -> &'b [u8; PAGE],
        interrupt: &Interrupt,
    ) -> Result<(), SaveError> {
        let Snapshot { store, slot, .. } = self.last;
        wanted.numbers().for_each(|number| *self.change(number) = Change::Whole);
        let (mut search, mut replay, mut buffer) = (Search::new(wanted), Replay::new(wanted), Vec::new());
        for window in map::windows(map::newest_first(layers).filter(|frame| search.needs(&frame.contents))) {
            let places: Vec<_> = window.iter().map(|frame| frame.place).collect();
            buffer = store.writer().run(interrupt, move |disk| {
                extents::Reader::new(disk.dir()).read(places, &mut buffer).map(|_| buffer)
            })??;
            for (serial, sealed) in map::split(&window, &mut buffer) {
                interrupt.check()?;
                replay.feed(store.sealer().open(*slot, serial, sealed)?, &mut |first, old| {
                    for (number, old) in (first..).zip(old.chunks(PAGE)) {
                        *self.change(number) = self.difference(old, content(number));
                    }
                })?;
            }
        }
        Ok(())
    }

    fn difference(&mut self, old: &[u8], new: &[u8; PAGE]) -> Change {
        let start = self.diff_bytes.len();
        if old == new {
            return Change::None;
        }
        if start < MOST_DIFF_BYTES {
            diff::encode(old, new, &mut self.diff_bytes);
            if self.diff_bytes.len() - start <= LONGEST_DIFF {
                return Change::Diff(start as u32..self.diff_bytes.len() as u32);
            }
            self.diff_bytes.truncate(start);
        }
        Change::Whole
    }

    /// An absent page keeps the change that the last patch had for it.
    fn carry_patch(&mut self, is_absent: impl Fn(&u64) -> bool) -> Result<(), LoadError> {
        let (last, mut body) = (self.last, vec![0; frame::BODY]);
        let frames = last.patch_frames().iter().zip(&last.patched);
        for (frame, _) in frames.filter(|(_, contents)| contents.entries().any(|(number, _)| is_absent(&number))) {
            let entries = frame::unpack(frame, &mut body, |number| is_absent(&number)).ok_or(MALFORMED)?;
            let mut rest = &body[..];
            for (number, len) in entries {
                let bytes = rest.split_off(..usize::from(len)).ok_or(MALFORMED)?;
                if is_absent(&number) && bytes.len() == PAGE {
                    *self.change(number) = Change::Whole;
                } else if is_absent(&number) {
                    let start = self.diff_bytes.len() as u32;
                    self.diff_bytes.extend_from_slice(bytes);
                    *self.change(number) = Change::Diff(start..self.diff_bytes.len() as u32);
                }
            }
        }
        Ok(())
    }

    /// Counts the pages that `layers` have, and the bytes there that stay of use.
    fn weigh(&mut self, layers: &[Layer]) {
        let mut search = Search::new(&self.image.set);
        for frame in map::newest_first(layers) {
            let mut useful = 0;
            search.visit(&frame.contents, |rank, whole| {
                self.known_pages += usize::from(whole);
                useful += u64::from(whole && self.pages[rank] != Change::Whole);
            });
            self.useful_bytes += u64::from(frame.place.len) * useful / frame.contents.entries().len() as u64;
        }
    }

    fn change(&mut self, number: u64) -> &mut Change {
        &mut self.pages[self.image.set.rank(number).expect("only the image's pages change")]
    }

    /// The changes as frames, compressed one by one.
    pub fn frames(&self) -> impl Iterator<Item = Result<Vec<u8>, LoadError>> {
        let pages = self.image.set.numbers().zip(&self.image.content).zip(&self.pages);
        let mut changed = pages.filter(|(_, change)| **change != Change::None);
        let batches = std::iter::from_fn(move || {
            let batch: Vec<_> = changed.by_ref().take(BATCH).collect();
            let absent = batch.iter().filter(|((_, content), change)| content.is_none() && **change == Change::Whole);
            let absent: PageSet = absent.map(|((number, _), _)| *number).collect();
            let mut absent = match read(self.last, &absent) {
                Ok(pages) => pages.into_iter(),
                Err(error) => return Some(vec![Err(error)]),
            };
            let entries = batch.iter().map(|&((number, content), change)| match (change, content) {
                (Change::Diff(at), _) => Ok((number, Cow::from(&self.diff_bytes[at.start as usize..at.end as usize]))),
                (_, Some(content)) => Ok((number, Cow::from(&content[..]))),
                (_, None) => Ok((number, Cow::from(absent.next().expect("it was read").to_vec()))),
            });
            (!batch.is_empty()).then(|| entries.collect())
        });
        frame::pack(batches.flatten())
    }

    /// The most that the sealed frames can add up to.
    pub fn worst_case(&self) -> u64 {
        let sizes = self.pages.iter().map(|change| match change {
            Change::None => 0,
            Change::Diff(range) => range.len() + frame::ENTRY_OVERHEAD,
            Change::Whole => PAGE + frame::ENTRY_OVERHEAD,
        });
        sizes.sum::<usize>() as u64
    }
}

/// The `wanted` pages as they were last saved, by rank.
fn read(last: &Snapshot, wanted: &PageSet) -> Result<Vec<[u8; PAGE]>, LoadError> {
    let mut pages = vec![[0; PAGE]; wanted.len()];
    if wanted.len() > 0 {
        last.read(wanted, &mut |first, bytes| {
            let rank = wanted.rank(first).expect("only wanted pages are read");
            pages[rank..].as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
        })?;
    }
    Ok(pages)
}
