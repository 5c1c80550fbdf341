//! Loads each module's code once, however many operators run it, and compiles it when the cache has none.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hibernal_api::{Failure, Reason};
use hibernal_base::{Backoff, Digest};
use hibernal_sandbox::{LoadError, Loading, PARTIAL_PREFIX, Program, Runtime};
use hibernal_swap::{DiskClass, Store};
use parking_lot::Mutex;

use super::compiler::Compiler;
use super::source::Module;
use crate::memory;

/// With less of the flash budget left than this, a module's tables stay in RAM.
const SPILL_BUDGET: u64 = 32 << 20;
/// Between compilations of a module that keep failing, unless each takes longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What is known about one module. An operator holds on to it between starts, so that a crash loop does not load
/// the code again, nor a bad module go back to the compiler.
#[derive(Default)]
pub struct Claim(tokio::sync::Mutex<Known>);

#[derive(Default)]
struct Known {
    outcome: Option<Result<Arc<Program>, Failure>>,
    failed_compilation: Option<FailedCompilation>,
}

/// It stands for all operators of the module, for a time that doubles with each failure.
struct FailedCompilation {
    failure: Failure,
    until: Instant,
    backoff: Backoff,
}

pub struct Programs {
    runtime: Arc<Runtime>,
    compiler: Compiler,
    store: Store,
    /// `--code-dir`.
    shipped_code: Option<PathBuf>,
    claims: Mutex<HashMap<Digest, Weak<Claim>>>,
}

impl Programs {
    /// Removes what an earlier run left half-written.
    pub fn new(runtime: Arc<Runtime>, compiler: Compiler, store: Store, shipped_code: Option<PathBuf>) -> Self {
        remove_partial_entries(runtime.cache());
        Self { runtime, compiler, store, shipped_code, claims: Mutex::default() }
    }

    pub fn claim(&self, module: Digest) -> Arc<Claim> {
        let mut claims = self.claims.lock();
        claims.get(&module).and_then(Weak::upgrade).unwrap_or_else(|| {
            claims.retain(|_, claim| claim.strong_count() > 0);
            let claim = Arc::default();
            claims.insert(module, Arc::downgrade(&claim));
            claim
        })
    }

    /// The module's code. `compiling` is called if that will take a while.
    pub async fn get(&self, claim: &Claim, module: &Module, compiling: impl Fn()) -> Result<Arc<Program>, Failure> {
        let mut known = claim.0.lock().await;
        match &known.outcome {
            Some(Ok(program)) if program.is_intact() => return Ok(program.clone()),
            Some(Err(failure)) if failure.reason == Reason::InvalidModule => return Err(failure.clone()),
            _ => {}
        }
        let outcome = self.load_or_compile(module, &mut known.failed_compilation, compiling).await;
        known.outcome.insert(outcome).clone()
    }

    /// Compiles the module unless there is code for it, and loads nothing.
    pub async fn precompile(&self, module: &Module) -> Result<(), Failure> {
        let (claim, entry) = (self.claim(module.digest), self.runtime.entry(module.digest));
        let _turn = claim.0.lock().await;
        if entry.exists() || self.shipped(&entry).is_some() {
            return Ok(());
        }
        tracing::info!("compiling {:?}, to be ready to take it over", module.path);
        self.compiler.compile(module, &entry).await
    }

    fn shipped(&self, entry: &Path) -> Option<PathBuf> {
        Some(self.shipped_code.as_ref()?.join(entry.file_name()?)).filter(|shipped| shipped.is_file())
    }

    async fn load_or_compile(
        &self,
        module: &Module,
        failed: &mut Option<FailedCompilation>,
        compiling: impl Fn(),
    ) -> Result<Arc<Program>, Failure> {
        let mut loaded = self.load(module.digest).await?;
        if let Err(LoadError::NotCached { path, .. }) = &loaded
            && let Some(shipped) = self.shipped(path)
        {
            compiling();
            copy_entry(&shipped, path).await?;
            loaded = self.load(module.digest).await?;
        }
        if let Err(LoadError::NotCached { path, detail }) = &loaded {
            if let Some(failed) = failed.as_ref().filter(|failed| Instant::now() < failed.until) {
                return Err(failed.failure.clone());
            }
            let why = if path.exists() { detail } else { "the cache has no code for it" };
            tracing::info!("compiling {:?}: {why}", module.path);
            compiling();
            let (began, compiled) = (Instant::now(), self.compiler.compile(module, path).await);
            let earlier = failed.take();
            if let Err(failure) = compiled {
                let mut backoff = earlier.map_or_else(|| Backoff::up_to(LONGEST_PAUSE), |earlier| earlier.backoff);
                let until = Instant::now() + backoff.pause().max(began.elapsed());
                *failed = Some(FailedCompilation { failure: failure.clone(), until, backoff });
                return Err(failure);
            }
            loaded = self.load(module.digest).await?;
        }
        loaded.map(Arc::new).map_err(|error| match error {
            LoadError::NotCached { .. } => Failure::new(Reason::CompileFailed, error),
            LoadError::Shortage(_) => Failure::node_busy(error),
            LoadError::Link(_) => Failure::new(Reason::InvalidModule, error),
        })
    }

    async fn load(&self, module: Digest) -> Result<Result<Program, LoadError>, Failure> {
        let (runtime, store) = (self.runtime.clone(), self.store.clone());
        let load = move || {
            let disk = store.stats();
            let spill = disk.budget_left.is_none_or(|left| left >= SPILL_BUDGET);
            let how = Loading { spill, read_ahead: disk.class == DiskClass::Hdd, cramped: memory::is_cramped() };
            let loaded = runtime.load(module, how);
            loaded.inspect(|program| store.charge(program.spilled_bytes()))
        };
        tokio::task::spawn_blocking(load).await.map_err(Failure::internal)
    }
}

/// Copies shipped code into the cache. Mapped where it is, it would have to be decompressed at every wake.
async fn copy_entry(shipped: &Path, entry: &Path) -> Result<(), Failure> {
    let (from, to) = (shipped.to_owned(), entry.to_owned());
    let copy = move || {
        hibernal_base::file::replace(&to, PARTIAL_PREFIX, |file| io::copy(&mut File::open(from)?, file).map(drop))
    };
    let failed =
        |error| Failure::new(Reason::CompileFailed, format!("cannot copy {shipped:?} into the code cache: {error}"));
    tokio::task::spawn_blocking(copy).await.map_err(Failure::internal)?.map_err(failed)
}

/// Removes what a compiler that was killed left half-written in the code cache.
fn remove_partial_entries(cache: &Path) {
    for entry in cache.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
