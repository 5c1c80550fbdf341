//! Brings a guest's swapped pages back as it reaches them.
//!
//! That happens in the handler of the guest's own fault, on its own thread. Unlike a signal from outside, the fault
//! comes only from an access to guest memory, which is never made under the allocator's or the store's locks. So the
//! handler may allocate and read the disk.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::mm::{Advice, MprotectFlags};

use crate::guard::Guard;
use crate::image::Image;
use crate::mapping::populate;
use crate::working_set::Wake;

/// Holds the pages of [`Guest::dirty_pages`](crate::Guest::dirty_pages) while they are out.
pub trait Backing: Send + Sync {
    /// Hands the pages that it has within `ranges` of addresses, which ascend, to `write`.
    fn load(&self, ranges: &[Range<u64>], write: &mut dyn FnMut(u64, &[u8])) -> io::Result<()>;
}

/// Fills `ranges` with what `backing` has for them, and gives the addresses that it had. A page that began as a
/// view of `image` is read from there first.
///
/// # Safety
/// The ranges ascend, and are writable guest memory that nothing else reads or writes meanwhile.
pub(crate) unsafe fn fill(
    ranges: &[Range<usize>],
    backing: &dyn Backing,
    image: &Weak<Image>,
) -> io::Result<Vec<Range<usize>>> {
    let wanted: Vec<_> = ranges.iter().map(|run| run.start as u64..run.end as u64).collect();
    let mut filled = Ok(Vec::new());
    backing.load(&wanted, &mut |address, bytes| {
        let Ok(runs) = &mut filled else { return };
        let range = wanted.get(wanted.partition_point(|range| range.end <= address));
        if !range.is_some_and(|range| range.start <= address && bytes.len() as u64 <= range.end - address) {
            filled = Err(io::Error::other("a page lies outside the memory that was asked for"));
        } else if let Err(error) =
            populate(runs.push_mut(address as usize..address as usize + bytes.len()), Advice::LinuxPopulateWrite)
        {
            image.upgrade().inspect(|image| image.damaged(&error));
            filled = Err(error);
        } else {
            // SAFETY: the target lies in one of the ranges.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        }
    })?;
    filled
}

pub(crate) struct Pager {
    guard: Mutex<Guard>,
    image: Weak<Image>,
    /// The addresses at which the memory began as a view of the code file, and their place in it.
    data: OnceLock<(Range<usize>, usize)>,
    /// There is none while the guest is out, nor before it first was.
    backing: Mutex<Option<Arc<dyn Backing>>>,
    /// Why a page did not come back. From then on the guest must have no effect.
    lost: OnceLock<String>,
}

impl Pager {
    pub(crate) fn new(image: Weak<Image>) -> Self {
        let guard = Mutex::new(Guard::new(MprotectFlags::READ | MprotectFlags::WRITE, rustix::param::page_size()));
        Self { guard, image, data: OnceLock::new(), backing: Mutex::new(None), lost: OnceLock::new() }
    }

    /// Makes the guest's `memory` inaccessible.
    ///
    /// # Safety
    /// As for [`Guard::close`].
    pub(crate) unsafe fn close(&self, memory: Range<usize>) -> io::Result<()> {
        self.detach();
        // SAFETY: the caller's promise.
        unsafe { self.guard.lock().close(memory) }
    }

    /// Notes where the guest's memory starts, once it has one.
    pub(crate) fn locate_data(&self, memory: &Range<usize>) -> io::Result<()> {
        let view = self.image.upgrade().map(|image| image.data_view(memory)).transpose()?.flatten();
        view.map(|view| self.data.set(view));
        Ok(())
    }

    /// [`fill`], and a check of the pages that it leaves to the code file.
    ///
    /// # Safety
    /// As for [`fill`].
    unsafe fn fill(&self, ranges: &[Range<usize>], backing: &dyn Backing) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let mut filled = unsafe { fill(ranges, backing, &self.image) }?;
        let Some(((data, offset), image)) = self.data.get().zip(self.image.upgrade()) else { return Ok(()) };
        filled.sort_unstable_by_key(|run| run.start);
        for range in ranges.iter().map(|range| range.start.max(data.start)..range.end.min(data.end)) {
            let (mut start, first) = (range.start, filled.partition_point(|run| run.end <= range.start));
            let within = filled[first..].iter().take_while(|run| run.start < range.end);
            for run in within.chain([&(range.end..range.end)]) {
                if start < run.start {
                    // SAFETY: the caller's promise.
                    unsafe { image.check(start..run.start, offset + start - data.start) }?;
                }
                start = run.end;
            }
        }
        Ok(())
    }

    pub(crate) fn detach(&self) {
        *self.backing.lock() = None;
    }

    /// Lets the guest run again, and if there is room, brings back now what such a wake is likely to use.
    pub(crate) fn attach(&self, backing: Arc<dyn Backing>, wake: Option<Wake>, has_room: bool) -> io::Result<()> {
        wake.inspect(|&wake| self.guard.lock().expect(wake));
        let opened = if has_room { self.guard.lock().open_expected(&mut |_| Ok(()))? } else { Vec::new() };
        // SAFETY: these pages were closed until now, and the guest does not run yet.
        unsafe { self.fill(&opened, &*backing) }?;
        *self.backing.lock() = Some(backing);
        Ok(())
    }

    /// Makes `addresses` accessible, with their content unless that is [`lost`](Self::lost). False if it cannot.
    pub(crate) fn reach(&self, addresses: Range<usize>) -> bool {
        let Some(backing) = &*self.backing.lock() else { return false };
        let opened = self.guard.lock().reach(addresses, &mut |_| Ok(()));
        let is_open = opened.is_ok();
        let filled = match opened {
            // SAFETY: these pages were closed until now, and the guest waits for this call.
            Ok(opened) if !opened.is_empty() => unsafe { self.fill(&opened, &**backing) },
            other => other.map(drop),
        };
        if let Err(error) = filled {
            let _ = self.lost.set(error.to_string());
        }
        is_open
    }

    /// Whether a fault at `address` was for a page that is out, and has been served.
    pub(crate) fn handle_fault(&self, address: usize) -> bool {
        let is_ours = self.guard.lock().surrounds(address);
        is_ours && self.reach(address..address + 1)
    }

    pub(crate) fn lost(&self) -> Option<&str> {
        self.lost.get().map(String::as_str)
    }

    /// The memory that has come back, and the address from which none has ever been out.
    pub(crate) fn extent(&self) -> (u64, usize) {
        let guard = self.guard.lock();
        (guard.open_bytes(), guard.end())
    }

    pub(crate) fn likely_bytes(&self, wake: Wake) -> u64 {
        self.guard.lock().likely_bytes(wake)
    }
}
