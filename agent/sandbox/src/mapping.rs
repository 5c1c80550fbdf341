//! The address ranges that the host maps for guests: component memories and fiber stacks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

/// Sets whether `range` can be read and written.
///
/// # Safety
/// The range is whole pages of a live mapping, and no reference into it is used while it is closed.
pub(crate) unsafe fn set_accessible(range: &Range<usize>, accessible: bool) -> io::Result<()> {
    let flags = if accessible { MprotectFlags::READ | MprotectFlags::WRITE } else { MprotectFlags::empty() };
    // SAFETY: the caller's promise.
    Ok(unsafe { mm::mprotect(range.start as *mut _, range.len(), flags) }?)
}

/// Gives the pages of `range` back to the kernel.
///
/// # Safety
/// The range is whole pages of a live mapping. Private changes to it are lost, so they are dead or saved.
pub(crate) unsafe fn discard(range: &Range<usize>) -> io::Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { mm::madvise(range.start as *mut _, range.len(), Advice::LinuxDontNeed) }?)
}

/// Frees all that `range` holds, and lets go of any file behind it. The addresses stay reserved and inaccessible.
///
/// # Safety
/// The range is whole pages of a live mapping, which nothing uses again.
pub(crate) unsafe fn blank(range: &Range<usize>) {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the caller's promise.
    let _ = unsafe { mm::mmap_anonymous(range.start as *mut _, range.len(), ProtFlags::empty(), flags) };
}

/// Has the kernel supply the pages of `range` in one go, to be read or written as `how` says, which is quicker than a fault for each.
/// Fails if a file behind them cannot be read, where a fault would end the process.
pub(crate) fn populate(range: &Range<usize>, how: Advice) -> io::Result<()> {
    // SAFETY: the advice changes no content.
    match unsafe { mm::madvise(range.start as *mut _, range.len(), how) } {
        Err(Errno::FAULT) => Err(Errno::IO.into()),
        _ => Ok(()),
    }
}

/// Has the kernel read only the missing page when a file backs `range`.
pub(crate) fn forgo_read_ahead(range: &Range<usize>) {
    // SAFETY: the advice changes no content.
    let _ = unsafe { mm::madvise(range.start as *mut _, range.len(), Advice::Random) };
}

/// Reserved addresses between two guards, of which a growing prefix is accessible.
pub(crate) struct Mapping {
    pub(crate) reserved: Range<usize>,
    guard: usize,
    accessible: AtomicUsize,
}

impl Mapping {
    pub(crate) fn new(capacity: usize, guard: usize, accessible: usize) -> io::Result<Arc<Self>> {
        let bytes = capacity + 2 * guard;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), flags) }? as usize;
        let mapping = Self { reserved: start..start + bytes, guard, accessible: AtomicUsize::new(0) };
        mapping.grow_to(accessible)?;
        Ok(Arc::new(mapping))
    }

    pub(crate) fn capacity(&self) -> usize {
        self.reserved.len() - 2 * self.guard
    }

    pub(crate) fn grow_to(&self, bytes: usize) -> io::Result<()> {
        if bytes > self.capacity() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let start = self.reserved.start + self.guard;
        // SAFETY: the range lies in our reservation, as checked above, and is only being opened.
        unsafe { set_accessible(&(start..start + bytes), true) }?;
        self.accessible.store(bytes, Relaxed);
        Ok(())
    }

    /// The accessible addresses.
    pub(crate) fn range(&self) -> Range<usize> {
        let start = self.reserved.start + self.guard;
        start..start + self.accessible.load(Relaxed)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the last owner is gone, and with it every pointer into the mapping.
        let _ = unsafe { mm::munmap(self.reserved.start as *mut _, self.reserved.len()) };
    }
}
