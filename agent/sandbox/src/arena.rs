//! Gathers wasmtime's tables about each loaded module in one place, from which [`Tables`](crate::tables) swaps them.
//!
//! wasmtime decodes those tables into ordinary heap allocations. [`Allocator`] serves the ones that are made inside
//! [`scope`] from a mapping of a file in memory, so that a page can be filled while it is still inaccessible.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

const BLOCK_BYTES: usize = 64 << 10;
/// One GiB in all. Past that, tables stay on the heap.
const BLOCKS: usize = 16 << 10;

static ARENA: OnceLock<Option<Arena>> = OnceLock::new();

/// For each block, the allocations and the lease that use it. A block with none is free.
static USERS: [AtomicU32; BLOCKS] = [const { AtomicU32::new(0) }; BLOCKS];

/// Scopes take turns, which makes the one in progress the only claimant of blocks.
static TURN: Mutex<()> = Mutex::new(());

/// The end of the blocks that the present scope has claimed, as an unbroken run, and the next free byte in them.
#[derive(Clone, Copy)]
struct Cursor {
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
    fn create() -> Option<Self> {
        let file = File::from(memfd_create("wasmtime-tables", MemfdFlags::CLOEXEC).ok()?);
        file.set_len((BLOCKS * BLOCK_BYTES) as u64).ok()?;
        let (bytes, access) = (BLOCKS * BLOCK_BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping of a file that has no name, so nothing else can change it.
        let base = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0) }.ok()?;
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

/// The blocks that a scope used. No other scope gets them until this is dropped.
pub(crate) struct Lease(Range<usize>);

impl Lease {
    /// The file in memory, and the address of its start.
    pub(crate) fn memory(&self) -> (&'static File, usize) {
        let arena = ARENA.get().and_then(Option::as_ref).expect("a lease is of the arena");
        (&arena.file, arena.base)
    }

    /// Where it lies in that file.
    pub(crate) fn offsets(&self) -> Range<usize> {
        self.0.start * BLOCK_BYTES..self.0.end * BLOCK_BYTES
    }

    /// Whether an allocation still lives in the block at `offset`.
    pub(crate) fn is_used(&self, offset: usize) -> bool {
        USERS[offset / BLOCK_BYTES].load(Ordering::Acquire) > 1
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        Arena::leave(&USERS[self.0.clone()]);
    }
}

/// Runs `load`, and gathers the new allocations that it makes, if there is an arena.
///
/// Nothing but the result may refer to them afterwards.
pub(crate) fn scope<T>(load: impl FnOnce() -> T) -> (T, Option<Lease>) {
    struct Close;
    impl Drop for Close {
        fn drop(&mut self) {
            CURSOR.set(None);
        }
    }

    if ARENA.get_or_init(Arena::create).is_none() {
        return (load(), None);
    }
    let (_turn, first) = (TURN.lock(), first_gap());
    CURSOR.set(Some(Cursor { end: first, next: first * BLOCK_BYTES }));
    let _close = Close;
    let loaded = load();
    (loaded, CURSOR.get().filter(|cursor| cursor.end > first).map(|cursor| Lease(first..cursor.end)))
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
            // What was on the heap before a scope belongs to someone else, and stays there.
            if Arena::holding(pointer).is_none() {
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
