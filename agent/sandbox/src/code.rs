//! Compiling a module into a code cache entry, and checking an entry before it runs.
//!
//! ```text
//! | wasmtime's ELF image | SHA-256 of the module: 32 | XXH3-128 of all before it: 16 | "HIBCODE1" |
//! ```
//!
//! The checksum finds damage. It is no defence against whoever can write to the cache.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, str::FromStr};

use ring::digest::{Context, SHA256};
use xxhash_rust::xxh3::Xxh3;

use crate::engine::{Kind, Target, engine};
use crate::go;

/// The largest module that is accepted.
pub const MAX_MODULE_BYTES: u64 = 512 << 20;

/// How the name of an entry starts while it is being written.
pub const PARTIAL_PREFIX: &str = ".compiling-";

const MAGIC: [u8; 8] = *b"HIBCODE1";
const TRAILER_BYTES: u64 = 32 + 16 + 8;

/// The SHA-256 of a module, written `sha256:` and 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleDigest([u8; 32]);

impl ModuleDigest {
    /// Checks that the file can be a module, and hashes it without holding it in memory.
    pub fn of_file(path: &Path) -> Result<Self, CompileError> {
        let (file, _) = open_module(path)?;
        let mut hash = Context::new(&SHA256);
        scan(file, |bytes| hash.update(bytes)).map_err(|source| CompileError::Read { path: path.into(), source })?;
        Ok(Self::finish(hash))
    }

    fn finish(hash: Context) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(hash.finish().as_ref());
        Self(bytes)
    }

    /// The 64 digits alone.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl fmt::Display for ModuleDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl FromStr for ModuleDigest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        match text.strip_prefix("sha256:").map(|digits| hex::decode_to_slice(digits, &mut bytes)) {
            Some(Ok(())) => Ok(Self(bytes)),
            _ => Err(format!("the digest {text:?} is not \"sha256:\" and 64 hexadecimal digits")),
        }
    }
}

/// Why a file did not become compiled code.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CompileError {
    #[error("cannot read the module {path:?}: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error("the module {path:?} is too large: its size is {bytes} bytes, and the limit is {} MiB", MAX_MODULE_BYTES >> 20)]
    TooLarge { path: PathBuf, bytes: u64 },
    #[error("{path:?} is not a WebAssembly module: it does not start with the magic number \\0asm")]
    NotWasm { path: PathBuf },
    #[error("the module {path:?} is truncated or invalid WebAssembly: {detail}")]
    Invalid { path: PathBuf, detail: String },
    #[error("the module {path:?} has the digest {actual}, not {expected}")]
    WrongDigest { path: PathBuf, expected: ModuleDigest, actual: ModuleDigest },
    #[error("the compiler ran out of memory")]
    OutOfMemory,
    #[error("cannot write the compiled code {path:?}: {source}")]
    Write { path: PathBuf, source: io::Error },
}

/// Opens a regular file of an acceptable size that starts as WebAssembly does.
fn open_module(path: &Path) -> Result<(File, Kind), CompileError> {
    use rustix::fs::{Mode, OFlags};
    use std::os::unix::fs::FileExt;

    let failed = |source| CompileError::Read { path: path.into(), source };
    // Without NONBLOCK, opening a FIFO would wait for a writer.
    let opened = rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    let file = File::from(opened.map_err(|errno| failed(errno.into()))?);
    let metadata = file.metadata().map_err(failed)?;
    if !metadata.is_file() {
        return Err(failed(io::Error::other("it is not a regular file")));
    }
    if metadata.len() > MAX_MODULE_BYTES {
        return Err(CompileError::TooLarge { path: path.into(), bytes: metadata.len() });
    }
    let mut header = [0; 8];
    file.read_at(&mut header, 0).map_err(failed)?;
    match header {
        [0, b'a', b's', b'm', _, _, 1, 0] => Ok((file, Kind::Component)),
        [0, b'a', b's', b'm', ..] => Ok((file, Kind::Module)),
        _ => Err(CompileError::NotWasm { path: path.into() }),
    }
}

fn scan(mut reader: impl Read, mut sink: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => sink(&buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Compiles `module` and puts the entry at `out`, whole or not at all.
///
/// This takes many times the module's size in memory, so the daemon calls it only in a child process.
pub fn compile(module: &Path, expected: Option<ModuleDigest>, target: Target, out: &Path) -> Result<(), CompileError> {
    let (file, kind) = open_module(module)?;
    let mut wasm = Vec::new();
    file.take(MAX_MODULE_BYTES)
        .read_to_end(&mut wasm)
        .map_err(|source| CompileError::Read { path: module.into(), source })?;
    let mut hash = Context::new(&SHA256);
    hash.update(&wasm);
    let actual = ModuleDigest::finish(hash);
    if let Some(expected) = expected.filter(|expected| *expected != actual) {
        return Err(CompileError::WrongDigest { path: module.into(), expected, actual });
    }

    let image = engine(kind, target).and_then(|engine| match kind {
        Kind::Module => {
            // The original is freed first: compiling needs the room.
            wasm = go::rewrite(&wasm).unwrap_or(std::mem::take(&mut wasm));
            engine.precompile_module(&wasm)
        }
        Kind::Component => engine.precompile_component(&wasm),
    });
    let image = image.map_err(|error| match error.downcast_ref::<wasmtime::OutOfMemory>() {
        Some(_) => CompileError::OutOfMemory,
        None => CompileError::Invalid { path: module.into(), detail: format!("{error:#}") },
    })?;
    write_entry(&image, actual, out).map_err(|source| CompileError::Write { path: out.into(), source })
}

fn write_entry(image: &[u8], module: ModuleDigest, out: &Path) -> io::Result<()> {
    let mut checksum = Xxh3::new();
    checksum.update(image);
    checksum.update(&module.0);

    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(folder)?;
    for part in [image, &module.0, &checksum.digest128().to_le_bytes(), &MAGIC] {
        file.as_file_mut().write_all(part)?;
    }
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(out)?;
    Ok(())
}

/// Whether `file` is an undamaged entry for `module`.
pub(crate) fn is_sound(mut file: &File, module: ModuleDigest) -> io::Result<bool> {
    let Some(image_bytes) = file.metadata()?.len().checked_sub(TRAILER_BYTES) else { return Ok(false) };
    let mut checksum = Xxh3::new();
    scan(file.take(image_bytes), |bytes| checksum.update(bytes))?;
    checksum.update(&module.0);
    let mut trailer = [0; TRAILER_BYTES as usize];
    file.read_exact(&mut trailer)?;
    Ok(trailer[..] == [&module.0[..], &checksum.digest128().to_le_bytes(), &MAGIC].concat())
}
