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

use hibernal_base::Digest;
use xxhash_rust::xxh3::Xxh3;

use crate::engine::{Kind, Target, engine};
use crate::{MAX_MODULE_BYTES, checksums, go};

/// How the name of an entry starts while it is being written.
pub const PARTIAL_PREFIX: &str = ".compiling-";

const MAGIC: [u8; 8] = *b"HIBCODE1";
const TRAILER_BYTES: u64 = 32 + 16 + 8;

/// Checks that the file can be a module, and hashes it without holding it in memory.
pub fn module_digest(path: &Path) -> Result<Digest, CompileError> {
    Digest::of_reader(open_module(path)?.0).map_err(|source| CompileError::Read { path: path.into(), source })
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
    WrongDigest { path: PathBuf, expected: Digest, actual: Digest },
    #[error("the compiler ran out of memory")]
    OutOfMemory,
    #[error("cannot write the compiled code {path:?}: {source}")]
    Write { path: PathBuf, source: io::Error },
}

/// Opens a regular file of an acceptable size that starts as WebAssembly does.
fn open_module(path: &Path) -> Result<(File, Kind), CompileError> {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{Mode, OFlags};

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

/// Compiles `module` and puts the entry at `out`, whole or not at all.
///
/// This takes many times the module's size in memory, so the daemon calls it only in a child process.
pub fn compile(module: &Path, expected: Option<Digest>, target: Target, out: &Path) -> Result<(), CompileError> {
    let (file, kind) = open_module(module)?;
    let mut wasm = Vec::new();
    file.take(MAX_MODULE_BYTES)
        .read_to_end(&mut wasm)
        .map_err(|source| CompileError::Read { path: module.into(), source })?;
    let actual = Digest::of(&wasm);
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

fn write_entry(image: &[u8], module: Digest, out: &Path) -> io::Result<()> {
    let mut checksum = Xxh3::new();
    checksum.update(image);
    checksum.update(module.as_bytes());

    let write = |file: &mut File| {
        let parts = [image, module.as_bytes(), &checksum.digest128().to_le_bytes(), &MAGIC];
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.set_permissions(Permissions::from_mode(0o644))
    };
    hibernal_base::file::replace(out, PARTIAL_PREFIX, write).map_err(|error| error.cause)
}

/// The checksums of the whole pages of `file`, if it is an undamaged entry for `module`.
pub(crate) fn check(mut file: &File, module: Digest) -> io::Result<Vec<u32>> {
    const READ_BYTES: usize = 256 << 10;
    let (damaged, page) = (|| io::Error::other("it is damaged"), rustix::param::page_size());
    let image_bytes = file.metadata()?.len().checked_sub(TRAILER_BYTES).ok_or_else(damaged)? as usize;
    let (mut checksum, mut pages, mut buffer) = (Xxh3::new(), Vec::new(), vec![0; READ_BYTES]);
    for start in (0..image_bytes).step_by(READ_BYTES) {
        let part = &mut buffer[..READ_BYTES.min(image_bytes - start)];
        file.read_exact(part)?;
        checksum.update(part);
        pages.extend((start / page..).zip(part.chunks_exact(page)).map(|(at, page)| checksums::of_page(at, page)));
    }
    checksum.update(module.as_bytes());
    let mut trailer = [0; TRAILER_BYTES as usize];
    file.read_exact(&mut trailer)?;
    let is_sound = trailer[..] == [module.as_bytes(), &checksum.digest128().to_le_bytes(), &MAGIC].concat();
    if is_sound { Ok(pages) } else { Err(damaged()) }
}
