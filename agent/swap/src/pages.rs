//! Sets of pages. A page's *number* is its address over [`PAGE`]; its *rank* is its place in a set.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::error::SaveError;

/// The unit in which memory is saved, whatever the kernel's page size.
pub const PAGE: usize = 4096;

/// Consecutive pages of guest memory.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// Where they start: a multiple of [`PAGE`].
    pub address: u64,
    /// Their content: a multiple of [`PAGE`] long.
    pub bytes: &'a [u8],
}

/// A set of pages in compact form: pages skipped, then pages present, over and over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PageList(Vec<(u64, u64)>);

impl PageList {
    pub fn ram(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

/// A set of pages that is quick to search.
#[derive(Default)]
pub(crate) struct PageSet {
    stretches: Vec<Stretch>,
    len: usize,
}

struct Stretch {
    first: u64,
    end: u64,
    rank: usize,
}

impl PageSet {
    pub fn from_list(list: &PageList) -> Self {
        let mut set = Self::default();
        for &(skipped, present) in &list.0 {
            set.push(set.end() + skipped, present);
        }
        set
    }

    pub fn to_list(&self) -> PageList {
        let ends = [0].into_iter().chain(self.stretches.iter().map(|stretch| stretch.end));
        PageList(self.stretches.iter().zip(ends).map(|(this, end)| (this.first - end, this.end - this.first)).collect())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn rank(&self, number: u64) -> Option<usize> {
        let stretch = self.reaching(number).first()?;
        Some(stretch.rank + number.checked_sub(stretch.first)? as usize)
    }

    pub fn overlaps(&self, numbers: RangeInclusive<u64>) -> bool {
        self.reaching(*numbers.start()).first().is_some_and(|stretch| stretch.first <= *numbers.end())
    }

    /// Its pages within `ranges` of numbers, which ascend.
    pub fn within(&self, ranges: impl Iterator<Item = Range<u64>>) -> Self {
        let mut part = Self::default();
        for range in ranges {
            let start = range.start.max(part.end());
            for stretch in self.reaching(start).iter().take_while(|stretch| stretch.first.max(start) < range.end) {
                let first = stretch.first.max(start);
                part.push(first, stretch.end.min(range.end) - first);
            }
        }
        part
    }

    /// The stretches from the one that has `number`, or the next one above it.
    fn reaching(&self, number: u64) -> &[Stretch] {
        &self.stretches[self.stretches.partition_point(|stretch| stretch.end <= number)..]
    }

    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.stretches.iter().flat_map(|stretch| stretch.first..stretch.end)
    }

    fn end(&self) -> u64 {
        self.stretches.last().map_or(0, |stretch| stretch.end)
    }

    fn push(&mut self, first: u64, count: u64) {
        match self.stretches.last_mut() {
            Some(last) if last.end == first => last.end += count,
            _ => self.stretches.push(Stretch { first, end: first + count, rank: self.len }),
        }
        self.len += count as usize;
    }
}

/// From numbers in any order.
impl FromIterator<u64> for PageSet {
    fn from_iter<Numbers: IntoIterator<Item = u64>>(numbers: Numbers) -> Self {
        let mut numbers: Vec<u64> = numbers.into_iter().collect();
        numbers.sort();
        numbers.dedup();
        let mut set = Self::default();
        numbers.into_iter().for_each(|number| set.push(number, 1));
        set
    }
}

/// The pages being saved, with their content.
pub(crate) struct Image<'a> {
    pub set: PageSet,
    /// By rank. `None` for a page that stays as it was last saved.
    pub content: Vec<Option<&'a [u8; PAGE]>>,
}

impl<'a> Image<'a> {
    pub fn new(runs: &[Run<'a>]) -> Result<Self, SaveError> {
        const PAGES_IN_64_BITS: u64 = u64::MAX / PAGE as u64 + 1;
        let mut image = Self { set: PageSet::default(), content: Vec::new() };
        for &Run { address, bytes } in runs.iter().filter(|run| !run.bytes.is_empty()) {
            let (pages, rest) = bytes.as_chunks();
            let (first, count) = (address / PAGE as u64, pages.len() as u64);
            let whole = address.is_multiple_of(PAGE as u64) && rest.is_empty();
            if !whole || first < image.set.end() || first + count > PAGES_IN_64_BITS {
                return Err(SaveError::BadRun { address });
            }
            image.set.push(first, count);
            image.content.extend(pages.iter().map(Some));
        }
        Ok(image)
    }

    /// Adds the `saved` pages that it lacks.
    pub fn over(self, saved: &PageSet) -> Self {
        let set: PageSet = saved.numbers().chain(self.set.numbers()).collect();
        let content = set.numbers().map(|number| self.content[self.set.rank(number)?]).collect();
        Self { set, content }
    }

    pub fn bytes(&self) -> u64 {
        (self.content.len() * PAGE) as u64
    }
}
