//! Loading compiled code, and sharing it between the guests that run it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hibernal_base::Digest;
use parking_lot::Mutex;
use rustix::mm::MprotectFlags;
use wasmtime::{Engine, Module, Precompiled};

use crate::checksums::{Checksums, Remainder};
use crate::engine::{Kind, Target, engine, id_of};
use crate::epoch::Epochs;
use crate::guard::Guard;
use crate::image::{Image, Stamp};
use crate::linked::{Code, Linked, Linkers, Unlinkable};
use crate::pagemap::Pagemap;
use crate::tables::Tables;
use crate::{Wake, arena, code, mapping, p1, p2};

/// The code that is checked and opened at a time, unless page cache is scarce.
const CODE_UNIT: usize = 16 << 10;
/// The same where every read may seek.
const SEEKING_UNIT: usize = 128 << 10;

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
    /// The machine is short of descriptors or memory.
    #[error("cannot load compiled code: {0}")]
    Shortage(String),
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
    /// Whether page cache is so scarce that it pays to track code page by page, even for a component.
    pub cramped: bool,
}

/// The engines and system interfaces that all guests share.
pub struct Runtime {
    id: String,
    cache: PathBuf,
    /// Holds the tables of all modules.
    spill: OnceLock<Arc<File>>,
    linkers: Linkers,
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
            spill: OnceLock::new(),
            linkers: Linkers {
                modules: p1::linker(&modules).map_err(failed)?,
                components: p2::linker(&components).map_err(failed)?,
            },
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
        self.load_entry(&path, module, how).map_err(|error| {
            let detail = format!("{error:#}");
            let errno = error.downcast_ref::<rustix::io::Errno>().map(|&errno| io::Error::from(errno));
            match errno.as_ref().or(error.downcast_ref()) {
                Some(cause) if hibernal_base::is_shortage(cause) => LoadError::Shortage(detail),
                _ if error.is::<Unlinkable>() => LoadError::Link(detail),
                _ => LoadError::NotCached { path, detail },
            }
        })
    }

    fn load_entry(self: &Arc<Self>, path: &Path, module: Digest, how: Loading) -> wasmtime::Result<Program> {
        let file = File::open(path)?;
        let stamp = Stamp::of(&file.metadata()?);
        if !how.read_ahead {
            // Read-ahead would cache the file in large folios, which the kernel cannot evict in part.
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
        }
        let pages = code::check(&file, module)?;
        // Through the descriptor, so that what is mapped is what was checked.
        let kind = Engine::detect_precompiled_file(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let link = || Code::link(&self.linkers, &file, kind == Some(Precompiled::Component));
        let (code, tables) = match self.spill_file().filter(|_| how.spill) {
            Some(spill) => {
                // What modules share, such as their types, is made by this first copy, and so stays on the heap.
                let _first = link()?;
                let (code, lease) = arena::scope(|| link().ok());
                let tables = lease.map(|lease| Mutex::new(Tables::new(lease, spill)));
                code.map_or_else(|| link().map(|code| (code, None)), |code| Ok((code, tables)))?
            }
            None => (link()?, None),
        };

        let (page, is_module) = (rustix::param::page_size(), matches!(code.linked, Linked::Module(_)));
        let is_paged = !how.read_ahead && is_module;
        let unit = match how {
            Loading { read_ahead: true, .. } => SEEKING_UNIT,
            Loading { cramped: false, .. } if !is_paged => CODE_UNIT.max(page),
            _ => page,
        };
        let (addresses, text) = (code.addresses(), code.text.start..code.text.end / page * page);
        if !how.read_ahead {
            mapping::forgo_read_ahead(&addresses);
        }
        let text_offsets = text.start - addresses.start..text.end - addresses.start;
        let checked = if is_paged { 0..pages.len() * page } else { text_offsets.clone() };
        let image = Arc::new(Image {
            checksums: Checksums::new(&pages, checked, unit),
            remainder: Mutex::new((Remainder::new(&pages, text_offsets), Instant::now())),
            guard: Mutex::new(Guard::new(MprotectFlags::READ | MprotectFlags::EXEC, unit)),
            rechecked: Mutex::new(Instant::now()),
            data: OnceLock::new(),
            damage: OnceLock::new(),
            users: Default::default(),
            file,
            stamp,
            addresses,
            text,
            tables,
        });
        let (is_adapted, data_bytes) = match &code.linked {
            Linked::Module(linked) => (p1::is_adapted(linked.module()), initial_memory_bytes(linked.module())),
            Linked::Component(_) => (false, 0),
        };
        let (runtime, code, resident) = (self.clone(), Some(code), Mutex::new(0));
        let program = Program { runtime, code, image, is_paged, is_adapted, data_bytes, resident };
        program.release(true);
        Ok(program)
    }

    fn spill_file(&self) -> Option<Arc<File>> {
        let create = || {
            let file = tempfile::tempfile_in(&self.cache).ok()?;
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
            Some(self.spill.get_or_init(|| file.into()))
        };
        self.spill.get().or_else(create).cloned()
    }
}

fn initial_memory_bytes(module: &Module) -> u64 {
    const WASM_PAGE: u64 = 64 << 10;
    module.resources_required().max_initial_memory_size.unwrap_or_default().saturating_mul(WASM_PAGE)
}

/// A module's compiled code, ready to be started any number of times.
pub struct Program {
    pub(crate) runtime: Arc<Runtime>,
    /// Present until it is dropped.
    code: Option<Code>,
    pub(crate) image: Arc<Image>,
    /// Whether its guests' pages come back as they are reached.
    pub(crate) is_paged: bool,
    is_adapted: bool,
    data_bytes: u64,
    /// How many resident guests run this code.
    resident: Mutex<usize>,
}

impl Program {
    /// Whether its code and tables are still as they were checked, as far as is known.
    pub fn is_intact(&self) -> bool {
        self.image.is_intact()
    }

    /// Whether it was built from an unmodified program, which expects all that a Pod has.
    pub fn is_adapted(&self) -> bool {
        self.is_adapted
    }

    /// The memory that a module starts with. A native program has this data in its file.
    pub fn data_bytes(&self) -> u64 {
        self.data_bytes
    }

    /// About how much memory a guest takes as it starts. A component touches half of its code. A module that is paged
    /// needs only a little of its code at a time, and a heap that grows with its size.
    pub fn start_bytes(&self) -> u64 {
        self.image.addresses.len() as u64 / if self.is_paged { 16 } else { 2 }
    }

    /// The bytes that loading wrote to disk, to take wasmtime's tables out of RAM.
    pub fn spilled_bytes(&self) -> u64 {
        self.image.tables.as_ref().map_or(0, |tables| tables.lock().stored_bytes())
    }

    /// Only a resident guest may use it, within [`Shared::enter`](crate::wait::Shared::enter).
    pub(crate) fn linked(&self) -> &Linked {
        &self.code.as_ref().expect("it is not being dropped").linked
    }

    pub(crate) fn is_component(&self) -> bool {
        matches!(self.linked(), Linked::Component(_))
    }

    pub(crate) fn present_bytes(&self, range: &Range<usize>) -> u64 {
        self.runtime.pagemap.present(range).unwrap_or_default().iter().map(|run| run.len() as u64).sum()
    }

    /// The code in RAM, divided among the resident guests. It does not wait for one that waits for the disk.
    pub(crate) fn code_share(&self) -> u64 {
        let open = self.image.guard.try_lock().map_or(0, |guard| guard.open_bytes());
        open / self.resident.try_lock().map_or(1, |resident| *resident).max(1) as u64
    }

    /// The first resident guest starts the disk on the code that such a wake is likely to use.
    pub(crate) fn add_resident(&self, wake: Option<Wake>) {
        let mut resident = self.resident.lock();
        *resident += 1;
        if let (1, Some(wake)) = (*resident, wake) {
            self.image.expect(wake);
        }
    }

    /// Opens that code, unless another guest has come meanwhile. The caller is a resident guest, before its step.
    pub(crate) fn open_expected(&self) {
        let resident = self.resident.lock();
        (*resident == 1).then(|| self.image.open_expected());
    }

    /// The last resident guest takes the code and the tables with it. Only a swap-out `may_write` to the disk.
    pub(crate) fn remove_resident(&self, may_write: bool) {
        let mut resident = self.resident.lock();
        *resident -= 1;
        if *resident == 0 {
            self.release(may_write);
        }
    }

    /// Lets go of what only a start needs. The caller is a resident guest, between its steps.
    pub(crate) fn started(&self) {
        match self.resident.try_lock() {
            Some(resident) if *resident == 1 => self.release(false),
            _ => self.image.close_code(),
        }
    }

    /// No guest is in a step.
    fn release(&self, may_write: bool) {
        self.image.close_code();
        // SAFETY: the tables are used only through `linked`, and when the code is freed.
        self.image.tables.iter().for_each(|tables| unsafe { tables.lock().close(may_write) });
    }
}

impl Drop for Program {
    /// On a thread of its own, because it waits for the disk.
    fn drop(&mut self) {
        let (code, image) = (std::mem::ManuallyDrop::new(self.code.take()), self.image.clone());
        let free = move || std::mem::ManuallyDrop::into_inner(code).map(|code| code.free(&image));
        let _ = std::thread::Builder::new().name("unload".into()).spawn(free);
    }
}
