//! Keeps a range of addresses inaccessible until a guest reaches them, and so learns which it uses.
//!
//! Around a guest's memory, that is what lets it run with most of its pages still swapped out. Around code, it keeps the
//! kernel from caching and mapping what is not run: for one missing page of an executable mapping, recent kernels read
//! hundreds of kilobytes, whatever advice they were given, though never past the mapping.
//!
//! Code and wasmtime's tables are checked before their pages are opened, by the `Supply` that the caller gives.
//!
//! Reaching a page costs a signal, so the pages that a wake is [likely](crate::working_set) to use are opened in
//! advance, and the disk is started on all of them at once.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use fixedbitset::FixedBitSet;
use rustix::mm::{Advice, MprotectFlags, madvise, mprotect};

use crate::working_set::{Wake, WorkingSets};

/// The most runs of open pages in all guards. Each takes two of the 65,530 mappings that a process may have.
const MAX_RUNS: isize = 20_000;
/// A guest that has missed this many pages of its memory is sweeping its heap, and gets them in pairs.
const MANY_MISSES: u64 = 512;
/// A wake that has missed this many pages of code is doing unusual work, and the disk is started on all that it may need.
const UNUSUAL_MISSES: u64 = 192;

static RUNS: AtomicIsize = AtomicIsize::new(0);

/// Makes the addresses that are about to be opened fit for use.
pub(crate) type Supply<'a> = &'a mut dyn FnMut(Range<usize>) -> io::Result<()>;

pub(crate) struct Guard {
    /// Empty until it is first closed.
    range: Range<usize>,
    access: MprotectFlags,
    /// What is opened at a time. It is called a page here, though it may be several.
    page: usize,
    open: FixedBitSet,
    /// The pages that were open in the present stay, and have been closed again.
    reclosed: FixedBitSet,
    runs: isize,
    /// How often a closed page has been reached in the present stay.
    misses: u64,
    /// What the present stay in memory is for, if it is worth learning from.
    wake: Option<Wake>,
    learned: WorkingSets,
}

impl Guard {
    /// A guard that gives `access` to `page` bytes at a time. It starts around nothing.
    pub(crate) fn new(access: MprotectFlags, page: usize) -> Self {
        let (open, reclosed, learned) = Default::default();
        Self { range: 0..0, access, page, open, reclosed, runs: 0, misses: 0, wake: None, learned }
    }

    /// Closes `range`, and learns from those that were open.
    ///
    /// # Safety
    /// The range is whole pages, starts where any earlier one did, and stays mapped while the guard is used. Only code whose
    /// faults lead to [`reach`](Self::reach) touches its closed pages.
    pub(crate) unsafe fn close(&mut self, range: Range<usize>) -> io::Result<()> {
        let mut used = std::mem::replace(&mut self.open, FixedBitSet::with_capacity(range.len().div_ceil(self.page)));
        used.union_with(&std::mem::take(&mut self.reclosed));
        self.range = range;
        if let Some(wake) = self.wake.take() {
            self.learned.record(wake, used);
        }
        self.misses = 0;
        self.count_runs(-self.runs);
        self.protect(&self.range, MprotectFlags::empty())
    }

    /// Begins a stay, and starts the disk on the pages that such a wake is likely to use.
    pub(crate) fn expect(&mut self, wake: Wake) {
        self.wake = Some(wake);
        self.read_ahead(&runs(self.learned.likely(wake).ones()));
    }

    /// Opens those pages, and gives their addresses in ascending order.
    pub(crate) fn open_expected(&mut self, supply: Supply) -> io::Result<Vec<Range<usize>>> {
        let Some(wake) = self.wake.filter(|&wake| !self.learned.relearns(wake)) else { return Ok(Vec::new()) };
        self.open_runs(runs(self.learned.likely(wake).difference(&self.open)), supply)
    }

    /// Closes the open pages that are not wholly within the `present` addresses, which ascend.
    pub(crate) fn close_absent(&mut self, present: &[Range<usize>]) -> io::Result<()> {
        let is_absent = |&page: &usize| {
            let wanted = self.addresses(&(page..page + 1));
            let run = present.get(present.partition_point(|run| run.end <= wanted.start));
            run.is_none_or(|run| wanted.start < run.start || run.end < wanted.end)
        };
        for run in runs(self.open.ones().filter(is_absent)) {
            self.protect(&self.addresses(&run), MprotectFlags::empty())?;
            self.open.remove_range(run.clone());
            self.count_runs(self.open_neighbours(&run) - 1);
            self.reclosed.grow(self.open.len());
            self.reclosed.insert_range(run);
        }
        Ok(())
    }

    /// Opens the pages that `addresses` lie in, and gives the addresses that were closed until now, in ascending order.
    pub(crate) fn reach(&mut self, addresses: Range<usize>, supply: Supply) -> io::Result<Vec<Range<usize>>> {
        let offset = |address: usize| address.clamp(self.range.start, self.range.end) - self.range.start;
        let pages = offset(addresses.start) / self.page..offset(addresses.end).div_ceil(self.page);
        if pages.clone().all(|page| self.open[page]) {
            return Ok(Vec::new());
        }
        self.misses += 1;
        let is_code = self.access.contains(MprotectFlags::EXEC);
        if is_code && self.misses == UNUSUAL_MISSES {
            self.read_ahead(&runs(self.learned.possible().difference(&self.open)));
        }
        let group = if self.misses > MANY_MISSES && !is_code { 2 } else { 1 };
        let pages = pages.start / group * group..pages.end.next_multiple_of(group).min(self.open.len());
        self.open_runs(runs(pages.filter(|&page| !self.open[page])), supply)
    }

    pub(crate) fn surrounds(&self, address: usize) -> bool {
        self.range.contains(&address)
    }

    pub(crate) fn is_open(&self, address: usize) -> bool {
        self.surrounds(address) && self.open[(address - self.range.start) / self.page]
    }

    pub(crate) fn end(&self) -> usize {
        self.range.end
    }

    pub(crate) fn open_bytes(&self) -> u64 {
        (self.open.count_ones(..) * self.page) as u64
    }

    /// What such a wake is [expected](Self::expect) to use.
    pub(crate) fn likely_bytes(&self, wake: Wake) -> u64 {
        (self.learned.likely(wake).count_ones(..) * self.page) as u64
    }

    /// Opens closed `wanted` pages, or all pages if the process would have too many mappings.
    fn open_runs(&mut self, wanted: Vec<Range<usize>>, supply: Supply) -> io::Result<Vec<Range<usize>>> {
        if wanted.is_empty() {
            return Ok(wanted);
        }
        let addresses: Vec<_> = wanted.iter().map(|run| self.addresses(run)).collect();
        let has_room = RUNS.load(Relaxed) + wanted.len() as isize <= MAX_RUNS;
        addresses.iter().filter(|_| has_room).cloned().try_for_each(&mut *supply)?;
        if has_room && addresses.iter().all(|run| self.protect(run, self.access).is_ok()) {
            for run in wanted {
                self.count_runs(1 - self.open_neighbours(&run));
                self.open.insert_range(run);
            }
            return Ok(addresses);
        }
        let closed: Vec<_> = runs(self.open.zeroes()).iter().map(|run| self.addresses(run)).collect();
        closed.iter().cloned().try_for_each(supply)?;
        self.protect(&self.range, self.access)?;
        self.open.insert_range(..);
        self.count_runs(-self.runs);
        self.wake = None;
        Ok(closed)
    }

    fn open_neighbours(&self, run: &Range<usize>) -> isize {
        [run.start.wrapping_sub(1), run.end].into_iter().filter(|&page| self.open[page]).count() as isize
    }

    fn read_ahead(&self, pages: &[Range<usize>]) {
        for run in pages.iter().map(|run| self.addresses(run)) {
            // SAFETY: the advice only starts reading, where a file backs the pages.
            let _ = unsafe { madvise(run.start as *mut _, run.len(), Advice::WillNeed) };
        }
    }

    fn addresses(&self, pages: &Range<usize>) -> Range<usize> {
        self.range.start + pages.start * self.page..self.range.end.min(self.range.start + pages.end * self.page)
    }

    fn protect(&self, pages: &Range<usize>, access: MprotectFlags) -> io::Result<()> {
        // SAFETY: these are whole pages of the range that `close` was given, with its caller's promise.
        Ok(unsafe { mprotect(pages.start as *mut _, pages.len(), access) }?)
    }

    fn count_runs(&mut self, added: isize) {
        self.runs += added;
        RUNS.fetch_add(added, Relaxed);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.count_runs(-self.runs);
    }
}

/// Ascending numbers, as ranges of consecutive ones.
fn runs(numbers: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some(run) if run.end == number => run.end += 1,
            _ => runs.push(number..number + 1),
        }
    }
    runs
}
