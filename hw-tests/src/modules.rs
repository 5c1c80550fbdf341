//! The modules that tests run, and a cache of their compiled code that outlives a test run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use tokio::sync::OnceCell;

use crate::{cache_dir, dist, files_under, output};

/// Compiled code that nothing has used for this long is deleted.
const KEEP_UNUSED: Duration = Duration::from_secs(3 * 24 * 3600);

/// A ring operator. Each number, up to 9999, gives a distinct module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guest {
    /// The component on kube-rs.
    Rust(u16),
    /// The core module on controller-runtime. Each distinct one takes minutes to compile, once.
    Go(u16),
}

impl Guest {
    /// The line that this module logs when it starts.
    pub fn marker(self) -> String {
        let (Self::Rust(id) | Self::Go(id)) = self;
        format!("HIBERNAL-RING-ID-{id:04}")
    }

    /// A file name for this module.
    pub fn file_name(self) -> String {
        match self {
            Self::Rust(id) => format!("ring-rust-{id:04}.wasm"),
            Self::Go(id) => format!("ring-go-{id:04}.wasm"),
        }
    }

    /// The module from `dist/`, with this number written into it.
    pub fn module(self) -> Result<Vec<u8>> {
        let (path, id) = match self {
            Self::Rust(id) => (dist("operators/ring-rust.wasm")?, id),
            Self::Go(id) => (dist("operators/ring-go.wasm")?, id),
        };
        ensure!(id <= 9999, "a ring module's number has four digits, and {id} has more");
        let mut module = fs::read(&path)?;
        if id != 0 {
            let original = Self::Rust(0).marker();
            let at = module.windows(original.len()).position(|window| window == original.as_bytes());
            let at = at.with_context(|| format!("{} does not contain {original}", path.display()))?;
            module[at..at + original.len()].copy_from_slice(self.marker().as_bytes());
        }
        Ok(module)
    }
}

/// The guest in `operators/rust/probe`, which misbehaves as its arguments say.
pub fn probe_module() -> Result<Vec<u8>> {
    let path = cache_dir().join("target-wasm/wasm32-wasip2/wasm/probe.wasm");
    fs::read(&path).with_context(|| format!("cannot read {}; run `make dist`", path.display()))
}

/// The digest of `bytes`, as `sha256:HEX`.
pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(::ring::digest::digest(&::ring::digest::SHA256, bytes)))
}

/// The code cache entry for the file `module`, compiled now unless an earlier test did it.
///
/// The file is shared: copy it, under the same name, into a host's `code` folder.
pub async fn compiled(module: &Path) -> Result<PathBuf> {
    static ENGINE: OnceCell<String> = OnceCell::const_new();
    let engine = ENGINE.get_or_try_init(async || {
        prune();
        let mut command = Command::new(dist("hibernald")?);
        command.arg("engine-id");
        output(command).await
    });
    let engine = engine.await?.trim();

    let dir = cache_dir().join("code");
    fs::create_dir_all(&dir)?;
    let digest = digest(&fs::read(module)?);
    let entry = dir.join(format!("{}-{engine}.cwasm", digest.trim_start_matches("sha256:")));
    let lock = File::create(entry.with_extension("lock"))?;
    let _held = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
    if !entry.exists() {
        let partial = entry.with_extension("partial");
        let mut command = Command::new(dist("hibernald")?);
        command.arg("compile").arg("--module").arg(module).arg("--out").arg(&partial);
        output(command).await?;
        fs::rename(partial, &entry)?;
    }
    File::open(&entry)?.set_modified(SystemTime::now())?;
    Ok(entry)
}

fn prune() {
    for file in files_under(&cache_dir().join("code")) {
        let age = file.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > KEEP_UNUSED) {
            // Another test run may have pruned it first.
            let _ = fs::remove_file(file);
        }
    }
}
