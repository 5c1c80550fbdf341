//! Swaps wasmtime's tables about one module, so that they cost no RAM while its guests sleep.
//!
//! They go to an unnamed file beside the code, and come back page by page as they are reached, if their checksums
//! hold. A running guest only reads them, so they are seldom written. No guest data is among them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::MprotectFlags;

use crate::arena::Lease;
use crate::checksums::of_page;
use crate::guard::Guard;
use crate::mapping::set_accessible;

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Unused,
    /// It stays in memory, because the file does not have it as it is.
    Changed,
    Stored(u32),
}

pub(crate) struct Tables {
    lease: Lease,
    /// Shared by all modules. A page has the same place here as in the arena.
    file: Arc<File>,
    pages: Box<[Page]>,
    guard: Guard,
    /// Set once a damaged page may read as zeroes, and then says whether one does.
    zeroed: Option<bool>,
}

fn punch(file: &File, range: Range<usize>) {
    let _ =
        fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range.start as u64, range.len() as u64);
}

impl Tables {
    pub(crate) fn new(lease: Lease, file: Arc<File>) -> Self {
        let page = rustix::param::page_size();
        let pages =
            lease.offsets().step_by(page).map(|at| if lease.is_used(at) { Page::Changed } else { Page::Unused });
        Self {
            pages: pages.collect(),
            guard: Guard::new(MprotectFlags::READ | MprotectFlags::WRITE, page),
            zeroed: None,
            lease,
            file,
        }
    }

    fn addresses(&self) -> Range<usize> {
        let ((_, base), offsets) = (self.lease.memory(), self.lease.offsets());
        base + offsets.start..base + offsets.end
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        (self.pages.iter().filter(|page| matches!(page, Page::Stored(_))).count() * rustix::param::page_size()) as u64
    }

    /// Closes all pages, and frees those that the file has. If it `may_write`, it first gives the file the others.
    ///
    /// # Safety
    /// Nothing is using the tables, and from now on only code whose faults lead to [`reach`](Self::reach) does.
    pub(crate) unsafe fn close(&mut self, may_write: bool) {
        let ((memory, base), size) = (self.lease.memory(), rustix::param::page_size());
        let (mut buffer, mut free_from) = (vec![0; size], self.lease.offsets().start);
        let mut free = Vec::new();
        for (at, page) in self.lease.offsets().step_by(size).zip(&mut self.pages) {
            if *page == Page::Changed || (*page != Page::Unused && self.guard.is_open(base + at)) {
                let sum = memory.read_exact_at(&mut buffer, at as u64).map(|()| of_page(at / size, &buffer));
                let write = || may_write && self.file.write_all_at(&buffer, at as u64).is_ok();
                *page = sum.ok().map(Page::Stored).filter(|new| new == page || write()).unwrap_or(Page::Changed);
            }
            if *page == Page::Changed {
                free.push(std::mem::replace(&mut free_from, at + size)..at);
            }
        }
        free.push(free_from..self.lease.offsets().end);
        // SAFETY: the arena stays mapped, and the rest is the caller's promise.
        if unsafe { self.guard.close(self.addresses()) }.is_ok() {
            free.into_iter().filter(|run| !run.is_empty()).for_each(|run| punch(memory, run));
        } else {
            self.pages.iter_mut().filter(|page| **page != Page::Unused).for_each(|page| *page = Page::Changed);
        }
    }

    pub(crate) fn surrounds(&self, address: usize) -> bool {
        self.guard.surrounds(address)
    }

    /// Brings back the page at `address`, or all pages.
    pub(crate) fn reach(&mut self, address: Option<usize>) -> io::Result<()> {
        let wanted = address.map_or(self.addresses(), |address| address..address + 1);
        let ((memory, base), size) = (self.lease.memory(), rustix::param::page_size());
        let (first, mut buffer) = (self.lease.offsets().start, vec![0; size]);
        let mut supply = |addresses: Range<usize>| {
            for at in (addresses.start - base..addresses.end - base).step_by(size) {
                let Page::Stored(sum) = self.pages[(at - first) / size] else { continue };
                let read = hibernal_base::wait_out(|| self.file.read_exact_at(&mut buffer, at as u64));
                let damaged = || io::Error::other("a page of its tables is damaged");
                match (
                    read.and_then(|()| (of_page(at / size, &buffer) == sum).then_some(()).ok_or_else(damaged)),
                    &mut self.zeroed,
                ) {
                    (Ok(()), _) => hibernal_base::wait_out(|| memory.write_all_at(&buffer, at as u64))?,
                    (Err(_), Some(zeroed)) => *zeroed = true,
                    (Err(error), None) => return Err(error),
                }
            }
            Ok(())
        };
        self.guard.reach(wanted, &mut supply).map(drop)
    }

    /// From now on a damaged page reads as zeroes.
    ///
    /// # Safety
    /// Nothing will use the tables but to free a store while the program lives. That reads the sizes of allocations,
    /// which the allocator ignores, and lowers counts of references, which from zero never reach the last.
    pub(crate) unsafe fn give_up(&mut self) {
        self.zeroed.get_or_insert(false);
    }

    /// Brings back all pages, and says whether they are as they were.
    pub(crate) fn are_whole(&mut self) -> bool {
        self.reach(None).is_ok() && self.zeroed != Some(true)
    }

    /// Whether an allocation among them has not been freed.
    #[cfg(debug_assertions)]
    pub(crate) fn is_used(&self) -> bool {
        self.lease.offsets().step_by(rustix::param::page_size()).any(|at| self.lease.is_used(at))
    }
}

impl Drop for Tables {
    fn drop(&mut self) {
        punch(self.lease.memory().0, self.lease.offsets());
        punch(&self.file, self.lease.offsets());
        // SAFETY: these are the lease's pages, which are only being opened for their next user.
        let _ = hibernal_base::wait_out(|| unsafe { set_accessible(&self.addresses(), true) });
    }
}
