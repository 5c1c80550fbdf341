//! Gives wasmtime the mappings for component memories and fiber stacks, and makes components' code executable.

use std::ops::Range;
use std::sync::Arc;

use rustix::mm::{MprotectFlags, mprotect};
use wasmtime::{CustomCodeMemory, LinearMemory, MemoryCreator, MemoryType, StackCreator, StackMemory};

use crate::mapping::Mapping;
use crate::wait::Shared;

/// Makes mappings for wasmtime, and tells the guest that is being stepped where they are.
pub(crate) struct Creator;

struct Mapped(Arc<Mapping>);

// SAFETY: memories are zeroed, never move, and have the reservation and guards that wasmtime asks for.
unsafe impl MemoryCreator for Creator {
    fn new_memory(
        &self,
        _: MemoryType,
        minimum: usize,
        _: Option<usize>,
        reserved: Option<usize>,
        guard: usize,
    ) -> Result<Box<dyn LinearMemory>, String> {
        let capacity = reserved.unwrap_or(minimum).max(minimum);
        let mapping = Mapping::new(capacity, guard, minimum).map_err(|e| format!("cannot map a memory: {e}"))?;
        Shared::with_current(|shared| shared.memories.lock().push(Arc::downgrade(&mapping)));
        Ok(Box::new(Mapped(mapping)))
    }
}

// SAFETY: the pointer is stable, and exactly `byte_size` bytes from it are accessible whenever the guest runs.
unsafe impl LinearMemory for Mapped {
    fn byte_size(&self) -> usize {
        self.0.range().len()
    }

    fn byte_capacity(&self) -> usize {
        self.0.capacity()
    }

    fn grow_to(&mut self, bytes: usize) -> wasmtime::Result<()> {
        Ok(self.0.grow_to(bytes)?)
    }

    fn as_ptr(&self) -> *mut u8 {
        self.0.range().start as *mut u8
    }
}

// SAFETY: stacks are zeroed, page-aligned, used by nothing else, and have a guard page below them.
unsafe impl StackCreator for Creator {
    fn new_stack(&self, bytes: usize, _zeroed: bool) -> wasmtime::Result<Box<dyn StackMemory>> {
        let page = rustix::param::page_size();
        let bytes = bytes.next_multiple_of(page);
        let mapping = Mapping::new(bytes, page, bytes)?;
        Shared::with_current(|shared| *shared.stack.lock() = Arc::downgrade(&mapping));
        Ok(Box::new(Mapped(mapping)))
    }
}

// SAFETY: as for `StackCreator`.
unsafe impl StackMemory for Mapped {
    fn top(&self) -> *mut u8 {
        self.0.range().end as *mut u8
    }

    fn range(&self) -> Range<usize> {
        self.0.range()
    }

    fn guard_range(&self) -> Range<*mut u8> {
        self.0.reserved.start as *mut u8..self.0.range().start as *mut u8
    }
}

impl CustomCodeMemory for Creator {
    fn required_alignment(&self) -> usize {
        rustix::param::page_size()
    }

    fn publish_executable(&self, text: *const u8, bytes: usize) -> wasmtime::Result<()> {
        // SAFETY: wasmtime names the text of a mapped code file, which nothing writes to.
        Ok(unsafe { mprotect(text as *mut _, bytes, MprotectFlags::READ | MprotectFlags::EXEC) }?)
    }

    /// The mapping is removed next.
    fn unpublish_executable(&self, _: *const u8, _: usize) -> wasmtime::Result<()> {
        Ok(())
    }
}
