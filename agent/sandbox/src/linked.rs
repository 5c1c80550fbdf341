//! wasmtime's view of a code file: mapping it, linking it and freeing it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};
use wasmtime::component::{self, Component};
use wasmtime::{InstancePre, Linker, Module};
use wasmtime_wasi::p2::bindings::CommandPre;

use crate::image::Image;
use crate::{mapping, p1, p2};

/// The module asks for what the host does not offer, or is not a program.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unlinkable(String);

/// The system interfaces.
pub(crate) struct Linkers {
    pub(crate) modules: Linker<p1::StoreData>,
    pub(crate) components: component::Linker<p2::StoreData>,
}

#[derive(Clone)]
pub(crate) enum Linked {
    Module(InstancePre<p1::StoreData>),
    Component(CommandPre<p2::StoreData>),
}

pub(crate) struct Code {
    pub(crate) linked: Linked,
    pub(crate) text: Range<usize>,
    /// Dropped after `linked`.
    source: Source,
}

/// A mapping of a code file.
struct Source {
    addresses: Range<usize>,
    /// If the mapping is wasmtime's: the descriptor that it owns beside it.
    descriptor: Option<RawFd>,
}

impl Drop for Source {
    fn drop(&mut self) {
        if self.descriptor.is_none() {
            // SAFETY: the mapping is ours, and the component that used it is gone.
            let _ = unsafe { mm::munmap(self.addresses.start as *mut _, self.addresses.len()) };
        }
    }
}

impl Code {
    pub(crate) fn link(linkers: &Linkers, file: &File, is_component: bool) -> wasmtime::Result<Code> {
        let unlinked = |error: wasmtime::Error| Unlinkable(format!("{error:#}"));
        let pages = |range: Range<*const u8>| {
            range.start as usize..(range.end as usize).next_multiple_of(rustix::param::page_size())
        };
        let numbers = |range: Range<*const u8>| range.start as usize..range.end as usize;
        if is_component {
            let bytes = file.metadata()?.len() as usize;
            // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
            let start = unsafe { mm::mmap(ptr::null_mut(), bytes, ProtFlags::READ, MapFlags::PRIVATE, file, 0) }?;
            let mapped = NonNull::slice_from_raw_parts(NonNull::new(start.cast()).expect("it was mapped"), bytes);
            let source = Source { addresses: pages(start.cast()..start.wrapping_add(bytes).cast()), descriptor: None };
            // SAFETY: only the compiler and verified bundles write the cache, the checksum holds, and `source`
            // outlives the component.
            let code = unsafe { Component::deserialize_raw(linkers.components.engine(), mapped) }?;
            let linked = linkers.components.instantiate_pre(&code).and_then(CommandPre::new).map_err(unlinked)?;
            Ok(Code { linked: Linked::Component(linked), text: numbers(code.text().as_ptr_range()), source })
        } else {
            let file = file.try_clone()?;
            let descriptor = Some(file.as_raw_fd());
            // SAFETY: as above. wasmtime maps a module itself, because its memory starts as a view of the file.
            let code = unsafe { Module::deserialize_open_file(linkers.modules.engine(), file) }?;
            let linked = Linked::Module(p1::link(&linkers.modules, &code).map_err(unlinked)?);
            let source = Source { addresses: pages(code.image_range()), descriptor };
            Ok(Code { linked, text: numbers(code.text().as_ptr_range()), source })
        }
    }

    /// Where the whole file is mapped.
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.source.addresses.clone()
    }

    /// Frees the code. If its tables are damaged, wasmtime's part is leaked but for the file.
    pub(crate) fn free(self, image: &Image) {
        if image.tables.as_ref().is_some_and(|tables| !tables.lock().are_whole()) {
            // SAFETY: no guest is left that could run, and wasmtime never gets to unmap or close these itself.
            unsafe {
                mapping::blank(&self.source.addresses);
                self.source.descriptor.inspect(|&descriptor| rustix::io::close(descriptor));
            }
            std::mem::forget(self);
        } else if image.damage.get().is_some() {
            // SAFETY: as above. A call that was leaked may keep wasmtime's claim to these addresses, so they stay taken.
            unsafe { mapping::blank(&self.source.addresses) };
            std::mem::forget(self.source);
        } else {
            drop(self);
            #[cfg(debug_assertions)]
            if image.tables.as_ref().is_some_and(|tables| tables.lock().is_used()) {
                let _essential = hibernal_base::Essential("the arena");
                panic!("something that outlives a module is among its tables");
            }
        }
    }
}
