//! Keeps wasmtime's tables about each loaded module in a file, so that they cost no RAM while its guests sleep.
//!
//! wasmtime decodes those tables into ordinary heap allocations. [`Allocator`] serves the ones that are made inside
//! [`scope`] from a shared mapping of an unnamed file. Such pages can be dropped at any time and come back on use, so
//! it does not matter who else holds a pointer. A running guest only reads them, so they reach the disk once.
//!
//! No guest data passes through a scope, so the file needs no sealing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::mapping::discard;

const BLOCK_BYTES: usize = 64 << 10;
/// One GiB in all. Past that, tables stay on the heap.
const BLOCKS: usize = 16 << 10;

static ARENA: OnceLock<Option<Arena>> = OnceLock::new();

/// For each block, the allocations and scopes that use it. A block with none is free.
static USERS: [AtomicU32; BLOCKS] = [const { AtomicU32::new(0) }; BLOCKS];

/// Scopes take turns, which makes the one in progress the only claimant of blocks.
static TURN: Mutex<()> = Mutex::new(());

/// The blocks that the present scope has claimed, as an unbroken run, and the next free byte in them.
#[derive(Clone, Copy)]
struct Cursor {
    first: usize,
    end: usize,
    next: usize,
}

thread_local! {
    static CURSOR: Cell<Option<Cursor>> = const { Cell::new(None) };
}

struct Arena {
    file: File,
    base: usize,
}

impl Arena {
    fn create(folder: &Path) -> Option<Self> {
        // Only where space that was allocated can be rewritten on a full disk. Elsewhere that would be a SIGBUS.
        const EXT4: i64 = 0xEF53;
        const XFS: i64 = 0x5846_5342;
        let file = tempfile::tempfile_in(folder).ok()?;
        [EXT4, XFS].contains(&rustix::fs::fstatfs(&file).ok()?.f_type).then_some(())?;
        let (bytes, access) = (BLOCKS * BLOCK_BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping of a file that has no name, so nothing else can change it.
        let base = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0) }.ok()?;
        // SAFETY: the advice only turns read-ahead off.
        let _ = unsafe { mm::madvise(base, bytes, Advice::Random) };
        Some(Self { file, base: base as usize })
    }

    /// The arena, if `pointer` is in it.
    fn holding(pointer: *mut u8) -> Option<&'static Self> {
        let arena = ARENA.get()?.as_ref()?;
        ((pointer as usize).wrapping_sub(arena.base) < BLOCKS * BLOCK_BYTES).then_some(arena)
    }

    fn users(offset: usize, bytes: usize) -> &'static [AtomicU32] {
        &USERS[offset / BLOCK_BYTES..(offset + bytes).div_ceil(BLOCK_BYTES)]
    }

    /// Serves `layout` from the present scope, if there is one and it can.
    fn allocate(layout: Layout) -> Option<*mut u8> {
        let mut cursor = CURSOR.try_with(Cell::get).ok()??;
        let arena = ARENA.get()?.as_ref()?;
        let offset = cursor.next.next_multiple_of(layout.align());
        let end = offset.checked_add(layout.size())?.div_ceil(BLOCK_BYTES);
        if end > cursor.end {
            let wanted = USERS.get(cursor.end..end)?;
            wanted.iter().all(|users| users.load(Ordering::Acquire) == 0).then_some(())?;
            let (start, bytes) = (cursor.end * BLOCK_BYTES, wanted.len() * BLOCK_BYTES);
            fallocate(&arena.file, FallocateFlags::empty(), start as u64, bytes as u64).ok()?;
            wanted.iter().for_each(|users| users.store(1, Ordering::Relaxed));
            cursor.end = end;
        }
        for users in Self::users(offset, layout.size()) {
            users.fetch_add(1, Ordering::Relaxed);
        }
        cursor.next = offset + layout.size();
        CURSOR.set(Some(cursor));
        Some((arena.base + offset) as *mut u8)
    }

    fn leave(blocks: &[AtomicU32]) {
        for users in blocks {
            users.fetch_sub(1, Ordering::Release);
        }
    }

    /// Gives the disk space of the free blocks among `blocks` back. The caller holds the turn.
    fn trim(&self, blocks: Range<usize>) {
        for block in blocks.filter(|block| USERS[*block].load(Ordering::Acquire) == 0) {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, flags, (block * BLOCK_BYTES) as u64, BLOCK_BYTES as u64);
        }
    }
}

/// The start of the first run of free blocks that would hold even a very large module's tables.
fn first_gap() -> usize {
    const ROOM: usize = (16 << 20) / BLOCK_BYTES;
    let mut start = 0;
    for (block, users) in USERS.iter().enumerate() {
        if users.load(Ordering::Acquire) != 0 {
            start = block + 1;
        } else if block + 1 - start >= ROOM {
            break;
        }
    }
    start
}

/// The blocks that a scope used. Drop it after what the scope made.
pub(crate) struct Lease(Range<usize>);

impl Lease {
    pub(crate) fn bytes(&self) -> u64 {
        (self.0.len() * BLOCK_BYTES) as u64
    }

    /// Takes the blocks out of this process's memory until they are next used.
    pub(crate) fn release(&self) {
        if let Some(Some(arena)) = ARENA.get() {
            // SAFETY: the mapping is shared and never unmapped, so every change is kept in the file.
            let _ =
                unsafe { discard(&(arena.base + self.0.start * BLOCK_BYTES..arena.base + self.0.end * BLOCK_BYTES)) };
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(Some(arena)) = ARENA.get() {
            let _turn = TURN.lock();
            arena.trim(self.0.clone());
        }
    }
}

/// Runs `load`, and keeps the allocations that it makes in a file in `folder`, if there is one and it suits.
pub(crate) fn scope<T>(folder: Option<&Path>, load: impl FnOnce() -> T) -> (T, Lease) {
    struct Close;
    impl Drop for Close {
        fn drop(&mut self) {
            if let Some(cursor) = CURSOR.take() {
                Arena::leave(&USERS[cursor.first..cursor.end]);
            }
        }
    }

    let Some(arena) = folder.and_then(|folder| ARENA.get_or_init(|| Arena::create(folder)).as_ref()) else {
        return (load(), Lease(0..0));
    };
    let _turn = TURN.lock();
    let first = first_gap();
    CURSOR.set(Some(Cursor { first, end: first, next: first * BLOCK_BYTES }));
    let close = Close;
    let loaded = load();
    let blocks = first..CURSOR.get().map_or(first, |cursor| cursor.end);
    drop(close);
    arena.trim(blocks.clone());
    (loaded, Lease(blocks))
}

/// The system allocator, except while a module is being loaded. Without it as the global allocator, everything
/// works and each loaded module costs more RAM.
pub struct Allocator;

// SAFETY: an arena allocation is aligned, overlaps no other while its blocks have users, and is told from the
// system's by its address. Everything else is passed on unchanged.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let fits = layout.align() <= 4096;
        // SAFETY: the caller's promise.
        fits.then(|| Arena::allocate(layout)).flatten().unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        match Arena::holding(pointer) {
            Some(arena) => Arena::leave(Arena::users(pointer as usize - arena.base, layout.size())),
            // SAFETY: the caller's promise, and the pointer is not the arena's.
            None => unsafe { System.dealloc(pointer, layout) },
        }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller promises that the pointer has this layout and that the new size suits its alignment.
        unsafe {
            let in_scope = CURSOR.try_with(|cursor| cursor.get().is_some()).unwrap_or(false);
            if !in_scope && Arena::holding(pointer).is_none() {
                return System.realloc(pointer, layout, bytes);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(bytes, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(pointer, moved, layout.size().min(bytes));
                self.dealloc(pointer, layout);
            }
            moved
        }
    }
}
