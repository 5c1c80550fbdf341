//! What a guest has changed since its pages were written.
//!
//! A save compares the guest's pages with the written ones themselves, normally from the page
//! cache. That needs no RAM for hashes, cannot be fooled by a collision, yields differences smaller
//! than pages, and finds damage while the guest is still resident and can be written again.

use std::ops::Range;

use crate::error::SaveError;
use crate::interrupt::Interrupt;
use crate::map::{self, Layer};
use crate::pages::{Image, PAGE};
use crate::replay::Replay;
use crate::store::Store;
use crate::{diff, extents, frame};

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

pub(crate) struct Changes<'a> {
    image: &'a Image<'a>,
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
    pub fn everything(image: &'a Image<'a>) -> Self {
        Self {
            image,
            pages: vec![Change::Whole; image.set.len()],
            diff_bytes: Vec::new(),
            useful_bytes: 0,
            known_pages: 0,
        }
    }

    /// The same pages, all to be written whole.
    pub fn afresh(&self) -> Self {
        Self { known_pages: self.known_pages, ..Self::everything(self.image) }
    }

    /// The most that the pages can take that have never been written.
    pub fn new_bytes(&self) -> u64 {
        ((self.pages.len() - self.known_pages) * (PAGE + frame::ENTRY_OVERHEAD)) as u64
    }

    /// The changes from a slot's `layers`, or `None` if those can no longer be read.
    pub fn since(
        layers: &[Layer],
        image: &'a Image<'a>,
        store: &Store,
        slot: u64,
        interrupt: &Interrupt,
    ) -> Result<Option<Self>, SaveError> {
        let mut changes = Self::everything(image);
        let mut replay = Replay::new(&image.set);
        let mut buffer = Vec::new();
        for window in map::windows(layers) {
            let places: Vec<_> = window.iter().map(|frame| frame.place).collect();
            let read = store.writer().run(interrupt, move |disk| {
                extents::Reader::new(disk.dir()).read(places, &mut buffer).map(|_| buffer)
            })?;
            let Ok(read) = read else { return Ok(None) };
            buffer = read;
            for (serial, sealed) in map::split(&window, &mut buffer) {
                interrupt.check()?;
                let (len, mut useful) = (sealed.len(), 0);
                let mut compare = |first, old: &[u8]| useful += changes.compare(first, old);
                let opened = store.sealer().open(slot, serial, sealed);
                let Ok(entries) = opened.and_then(|frame| replay.feed(frame, &mut compare)) else { return Ok(None) };
                changes.useful_bytes += (len * useful / entries) as u64;
            }
        }
        Ok(Some(changes))
    }

    /// Compares consecutive written pages with the image, and counts those that stay of use.
    fn compare(&mut self, first: u64, old: &[u8]) -> usize {
        let first_rank = self.image.set.rank(first).expect("a replay gives only wanted pages");
        let mut useful = 0;
        self.known_pages += old.len() / PAGE;
        for (rank, old) in (first_rank..).zip(old.chunks(PAGE)) {
            let (new, start) = (self.image.content[rank], self.diff_bytes.len());
            if old == new {
                self.pages[rank] = Change::None;
            } else if start < MOST_DIFF_BYTES {
                diff::encode(old, new, &mut self.diff_bytes);
                if self.diff_bytes.len() - start <= LONGEST_DIFF {
                    self.pages[rank] = Change::Diff(start as u32..self.diff_bytes.len() as u32);
                } else {
                    self.diff_bytes.truncate(start);
                }
            }
            useful += usize::from(self.pages[rank] != Change::Whole);
        }
        useful
    }

    /// The changes as frames, compressed one by one.
    pub fn frames(&self) -> impl Iterator<Item = Vec<u8>> {
        frame::pack(self.entries())
    }

    /// The most that the sealed frames can add up to.
    pub fn worst_case(&self) -> u64 {
        self.entries().map(|(_, bytes)| (bytes.len() + frame::ENTRY_OVERHEAD) as u64).sum()
    }

    fn entries(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let pages = self.image.set.numbers().zip(&self.image.content).zip(&self.pages);
        pages.filter_map(|((number, content), change)| match change {
            Change::None => None,
            Change::Diff(range) => Some((number, &self.diff_bytes[range.start as usize..range.end as usize])),
            Change::Whole => Some((number, &content[..])),
        })
    }
}
