//! Keeps the kernel from caching code that a guest does not run.
//!
//! For one missing page of an executable mapping, recent kernels read hundreds of kilobytes, whatever advice
//! they were given, though never past the mapping. In a small cgroup that evicts the code that is in use. A fence
//! therefore starts with all of a program's code inaccessible, and opens each page when a guest first reaches it,
//! so that a mapping covers only pages in use. That costs a signal for each page, and so is for small cgroups only.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};

use rustix::mm::{MprotectFlags, mprotect};
use wasmtime::Store;
use wasmtime::unix::StoreExt;

/// The most runs of open pages in all fences. Each takes two of the 65,530 mappings that a process may have.
const MAX_RUNS: isize = 20_000;

static RUNS: AtomicIsize = AtomicIsize::new(0);

pub(crate) struct Fence {
    text: Range<usize>,
    page: usize,
    /// Only for counting runs. The kernel's protections are what is true.
    open: Box<[AtomicBool]>,
    runs: AtomicIsize,
}

impl Fence {
    /// A fence around `text`, which must stay mapped for as long as the fence is closed or opened. It starts open.
    pub(crate) fn new(text: Range<usize>) -> Arc<Self> {
        let (start, page) = (text.start, rustix::param::page_size());
        let open: Box<[_]> = (0..text.len() / page).map(|_| AtomicBool::new(false)).collect();
        Arc::new(Self { text: start..start + open.len() * page, page, open, runs: AtomicIsize::new(0) })
    }

    /// Lets the guest in `store` through. Every store that runs the code needs this.
    pub(crate) fn admit<T>(self: Arc<Self>, store: &mut Store<T>) {
        let handler = move |signal, info: *const libc::siginfo_t, _| {
            // SAFETY: the kernel's description of a SIGSEGV has the faulting address.
            signal == libc::SIGSEGV && self.open(unsafe { (*info).si_addr() } as usize)
        };
        // SAFETY: the handler uses only atomics and `mprotect`, and claims only faults that it has mended.
        unsafe { store.set_signal_handler(handler) };
    }

    /// Forgets which pages are in use.
    pub(crate) fn close(&self) {
        self.protect(&self.text, MprotectFlags::empty());
        self.open.iter().for_each(|open| open.store(false, Relaxed));
        self.forget_runs();
    }

    fn open(&self, address: usize) -> bool {
        if !self.text.contains(&address) {
            return false;
        }
        let (index, runnable) = ((address - self.text.start) / self.page, MprotectFlags::READ | MprotectFlags::EXEC);
        let start = self.text.start + index * self.page;
        if RUNS.load(Relaxed) >= MAX_RUNS || !self.protect(&(start..start + self.page), runnable) {
            self.forget_runs();
            return self.protect(&self.text, runnable);
        }
        if !self.open[index].swap(true, Relaxed) {
            let is_open = |index| isize::from(self.open.get(index).is_some_and(|open: &AtomicBool| open.load(Relaxed)));
            let added = 1 - is_open(index.wrapping_sub(1)) - is_open(index + 1);
            self.runs.fetch_add(added, Relaxed);
            RUNS.fetch_add(added, Relaxed);
        }
        true
    }

    fn protect(&self, pages: &Range<usize>, flags: MprotectFlags) -> bool {
        // SAFETY: these are whole pages of the code. Only guests touch them, and their faults open them again.
        unsafe { mprotect(pages.start as *mut _, pages.len(), flags) }.is_ok()
    }

    fn forget_runs(&self) {
        RUNS.fetch_sub(self.runs.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.forget_runs();
    }
}
