//! Loading compiled code, and sharing it between the guests that run it.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hibernal_base::Digest;
use parking_lot::Mutex;
use rustix::mm::MprotectFlags;
use wasmtime::component::{self, Component};
use wasmtime::{Engine, InstancePre, Linker, Module, Precompiled};
use wasmtime_wasi::p2::bindings::CommandPre;

use crate::arena::{self, Lease};
use crate::engine::{Kind, Target, engine, id_of};
use crate::epoch::Epochs;
use crate::guard::Guard;
use crate::pagemap::Pagemap;
use crate::{Wake, code, mapping, p1, p2};

/// Why compiled code cannot run.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The cache has no usable entry, and compiling the module makes one.
    #[error("no usable compiled code at {path:?}: {detail}")]
    NotCached {
        /// The entry.
        path: PathBuf,
        /// What is wrong with it.
        detail: String,
    },
    /// The module asks for what the host does not offer, or is not a program.
    #[error("the module cannot be linked: {0}")]
    Link(String),
}

/// How code is to be loaded, which depends on the disk.
#[derive(Clone, Copy, Debug)]
pub struct Loading {
    /// Whether wasmtime's tables may be written to disk to take them out of RAM.
    pub spill: bool,
    /// Whether a missing code page brings its neighbours with it, and a wake all of a guest's pages. That saves seeks,
    /// and costs memory.
    pub read_ahead: bool,
    /// Whether page cache is so scarce that it pays to track which code pages are in use, even for a component.
    pub cramped: bool,
}

/// The engines and system interfaces that all guests share.
pub struct Runtime {
    id: String,
    cache: PathBuf,
    modules: Linker<p1::StoreData>,
    components: component::Linker<p2::StoreData>,
    pub(crate) epochs: Epochs,
    pub(crate) pagemap: Pagemap,
}

impl Runtime {
    /// A runtime that finds compiled code in the folder `cache`.
    pub fn new(cache: PathBuf) -> io::Result<Arc<Self>> {
        let failed = |error: wasmtime::Error| io::Error::other(format!("cannot set up wasmtime: {error:#}"));
        let modules = engine(Kind::Module, Target::NATIVE).map_err(failed)?;
        let components = engine(Kind::Component, Target::NATIVE).map_err(failed)?;
        Ok(Arc::new(Self {
            id: id_of(Target::NATIVE, &modules, &components),
            cache,
            modules: p1::linker(&modules).map_err(failed)?,
            components: p2::linker(&components).map_err(failed)?,
            epochs: Epochs::start([modules, components])?,
            pagemap: Pagemap::open()?,
        }))
    }

    /// This runtime's [`engine_id`](crate::engine_id).
    pub fn engine_id(&self) -> &str {
        &self.id
    }

    /// The folder of compiled code.
    pub fn cache(&self) -> &Path {
        &self.cache
    }

    /// Where the compiled code of a module belongs.
    pub fn entry(&self, module: Digest) -> PathBuf {
        self.cache.join(hibernal_base::layout::code_file(module, &self.id))
    }

    /// Checks and maps the compiled code of a module. This reads the whole entry.
    pub fn load(self: &Arc<Self>, module: Digest, how: Loading) -> Result<Program, LoadError> {
        let path = self.entry(module);
        let unusable = |detail: String| LoadError::NotCached { path: path.clone(), detail };
        let (file, stamp) = open_entry(&path, module, how).map_err(|error| unusable(error.to_string()))?;
        // Through the descriptor, so that what is mapped is what was checked.
        let checked = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let refused = |error: wasmtime::Error| unusable(format!("{error:#}"));
        let unlinked = |error: wasmtime::Error| LoadError::Link(format!("{error:#}"));

        let kind = Engine::detect_precompiled_file(&checked).map_err(refused)?;
        let (loaded, metadata) = arena::scope(how.spill.then_some(&self.cache), || {
            if kind == Some(Precompiled::Component) {
                // SAFETY: only the compiler and verified bundles write the cache, and the checksum holds.
                let code =
                    unsafe { Component::deserialize_file(self.components.engine(), &checked) }.map_err(refused)?;
                let linked = self.components.instantiate_pre(&code).and_then(CommandPre::new).map_err(unlinked)?;
                Ok((Linked::Component(linked), code.image_range(), code.text().as_ptr_range()))
            } else {
                // SAFETY: as above.
                let code = unsafe { Module::deserialize_file(self.modules.engine(), &checked) }.map_err(refused)?;
                let linked = p1::link(&self.modules, &code).map_err(unlinked)?;
                Ok((Linked::Module(linked), code.image_range(), code.text().as_ptr_range()))
            }
        });
        let (linked, image, text) = loaded?;
        let is_paged = !how.read_ahead && matches!(linked, Linked::Module(_));
        let is_guardd = is_paged || (how.cramped && !how.read_ahead);
        let guard = is_guardd.then(|| Arc::new(Mutex::new(Guard::new(MprotectFlags::READ | MprotectFlags::EXEC))));
        let image = image.start as usize..(image.end as usize).next_multiple_of(rustix::param::page_size());
        if !how.read_ahead {
            mapping::forgo_read_ahead(&image);
        }
        let (runtime, text, resident) = (self.clone(), text.start as usize..text.end as usize, Mutex::new(0));
        let program = Program { runtime, linked, is_paged, image, text, guard, metadata, file, stamp, resident };
        program.release();
        Ok(program)
    }
}

fn open_entry(path: &Path, module: Digest, how: Loading) -> io::Result<(File, Stamp)> {
    let file = File::open(path)?;
    let stamp = Stamp::of(&file.metadata()?);
    if !how.read_ahead {
        // Read-ahead would cache the file in large folios, which the kernel cannot evict in part.
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
    }
    if !code::is_sound(&file, module)? {
        return Err(io::Error::other("it is damaged"));
    }
    Ok((file, stamp))
}

/// Changes when a file is written to.
#[derive(PartialEq)]
struct Stamp(u64, i64, i64);

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self(metadata.len(), metadata.mtime(), metadata.mtime_nsec())
    }
}

pub(crate) enum Linked {
    Module(InstancePre<p1::StoreData>),
    Component(CommandPre<p2::StoreData>),
}

/// A module's compiled code, ready to be started any number of times.
pub struct Program {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) linked: Linked,
    /// Whether its guests' pages come back as they are reached.
    pub(crate) is_paged: bool,
    image: Range<usize>,
    text: Range<usize>,
    pub(crate) guard: Option<Arc<Mutex<Guard>>>,
    metadata: Lease,
    file: File,
    stamp: Stamp,
    /// How many resident guests run this code.
    resident: Mutex<usize>,
}

impl Program {
    /// Whether the code file is still as it was checked. Deleting or replacing the file is harmless; writing to it
    /// is not.
    pub fn is_intact(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| Stamp::of(&metadata) == self.stamp)
    }

    /// Whether it was built from an unmodified program, which expects all that a Pod has.
    pub fn is_adapted(&self) -> bool {
        matches!(&self.linked, Linked::Module(linked) if p1::is_adapted(linked.module()))
    }

    /// The memory that a module starts with. A native program has this data in its file.
    pub fn data_bytes(&self) -> u64 {
        const WASM_PAGE: u64 = 64 << 10;
        let Linked::Module(linked) = &self.linked else { return 0 };
        linked.module().resources_required().max_initial_memory_size.unwrap_or_default().saturating_mul(WASM_PAGE)
    }

    /// About how much memory a guest takes as it starts. A component touches half of its code. A module that is paged
    /// needs only a little of its code at a time, and a heap that grows with its size.
    pub fn start_bytes(&self) -> u64 {
        self.image.len() as u64 / if self.is_paged { 16 } else { 2 }
    }

    /// The bytes that loading wrote to disk, to take wasmtime's tables out of RAM.
    pub fn spilled_bytes(&self) -> u64 {
        self.metadata.bytes()
    }

    pub(crate) fn present_bytes(&self, range: &Range<usize>) -> u64 {
        self.runtime.pagemap.present(range).unwrap_or_default().iter().map(|run| run.len() as u64).sum()
    }

    /// The code in RAM, divided among the resident guests.
    pub(crate) fn code_share(&self) -> u64 {
        let bytes = self.guard.as_ref().map_or_else(|| self.present_bytes(&self.image), |it| it.lock().open_bytes());
        bytes / (*self.resident.lock()).max(1) as u64
    }

    /// The first resident guest brings the code pages that such a wake is likely to use.
    pub(crate) fn add_resident(&self, wake: Option<Wake>) {
        let mut resident = self.resident.lock();
        *resident += 1;
        if let (1, Some(guard), Some(wake)) = (*resident, &self.guard, wake) {
            // Whatever stays closed is opened when it is reached.
            let _ = guard.lock().prepare(wake, true);
        }
    }

    /// The last resident guest takes the code pages with it.
    pub(crate) fn remove_resident(&self) {
        let mut resident = self.resident.lock();
        *resident -= 1;
        if *resident == 0 {
            self.release();
        }
    }

    /// Unmaps the code. What is still in use comes back.
    pub(crate) fn release(&self) {
        if let Some(guard) = &self.guard {
            // SAFETY: `linked` keeps the text mapped, and only guests run it. If it stays open, it is only not tracked.
            let _ = unsafe { guard.lock().close(self.text.clone()) };
        }
        // SAFETY: the image is an unmodified mapping of a file, so its pages come back from there.
        let _ = unsafe { mapping::discard(&self.image) };
        self.metadata.release();
    }
}
