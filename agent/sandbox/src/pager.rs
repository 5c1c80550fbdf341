//! Brings a guest's swapped pages back as it reaches them.
//!
//! That happens in the handler of the guest's own fault, on its own thread. Unlike a signal from outside, the fault
//! comes only from an access to guest memory, which is never made under the allocator's or the store's locks. So the
//! handler may allocate and read the disk.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::mm::MprotectFlags;

use crate::guard::Guard;
use crate::mapping::populate;
use crate::working_set::Wake;

/// Holds the pages of [`Guest::dirty_pages`](crate::Guest::dirty_pages) while they are out.
pub trait Backing: Send + Sync {
    /// Hands the pages that it has within `ranges` of addresses, which ascend, to `write`.
    fn load(&self, ranges: &[Range<u64>], write: &mut dyn FnMut(u64, &[u8])) -> io::Result<()>;
}

/// Fills `ranges` with what `backing` has for them.
///
/// # Safety
/// The ranges ascend, and are writable guest memory that nothing else reads or writes meanwhile.
pub(crate) unsafe fn fill(ranges: &[Range<usize>], backing: &dyn Backing) -> io::Result<()> {
    let (wanted, mut stray): (Vec<_>, _) = (ranges.iter().map(|run| run.start as u64..run.end as u64).collect(), false);
    backing.load(&wanted, &mut |address, bytes| {
        let range = wanted.get(wanted.partition_point(|range| range.end <= address));
        if range.is_some_and(|range| range.start <= address && bytes.len() as u64 <= range.end - address) {
            populate(&(address as usize..address as usize + bytes.len()));
            // SAFETY: the target lies in one of the ranges.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        } else {
            stray = true;
        }
    })?;
    if stray { Err(io::Error::other("a page lies outside the memory that was asked for")) } else { Ok(()) }
}

pub(crate) struct Pager {
    guard: Mutex<Guard>,
    /// There is none while the guest is out, nor before it first was.
    backing: Mutex<Option<Arc<dyn Backing>>>,
    /// Why a page did not come back. From then on the guest must have no effect.
    lost: OnceLock<String>,
}

impl Pager {
    pub(crate) fn new() -> Self {
        let guard = Mutex::new(Guard::new(MprotectFlags::READ | MprotectFlags::WRITE));
        Self { guard, backing: Mutex::new(None), lost: OnceLock::new() }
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

    pub(crate) fn detach(&self) {
        *self.backing.lock() = None;
    }

    /// Lets the guest run again, and if there is room, brings back now what such a wake is likely to use.
    pub(crate) fn attach(&self, backing: Arc<dyn Backing>, wake: Option<Wake>, has_room: bool) -> io::Result<()> {
        let opened = wake.map_or(Ok(Vec::new()), |wake| self.guard.lock().prepare(wake, has_room))?;
        // SAFETY: these pages were closed until now, and the guest does not run yet.
        unsafe { fill(&opened, &*backing) }?;
        *self.backing.lock() = Some(backing);
        Ok(())
    }

    /// Makes `addresses` accessible, with their content unless that is [`lost`](Self::lost). False if it cannot.
    pub(crate) fn reach(&self, addresses: Range<usize>) -> bool {
        let Some(backing) = &*self.backing.lock() else { return false };
        let opened = self.guard.lock().reach(addresses);
        let is_open = opened.is_ok();
        let filled = match opened {
            // SAFETY: these pages were closed until now, and the guest waits for this call.
            Ok(opened) if !opened.is_empty() => unsafe { fill(&opened, &**backing) },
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
