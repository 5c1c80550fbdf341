//! Modules and compiled code on a device's disk.
//!
//! ```text
//! <data-dir>/modules/<sha256>.wasm
//! <data-dir>/code/<sha256 of the module>-<engine id>.cwasm
//! <data-dir>/incoming/     files being received; emptied at start
//! ```
//!
//! A file gets its name only after its digest is checked and its bytes are on the disk.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use crate::{Digest, Error, Member, Trust, read};

/// The module store and the code cache of one data directory.
#[derive(Clone, Debug)]
pub struct Store {
    modules: PathBuf,
    code: PathBuf,
    incoming: PathBuf,
}

/// A module or a piece of compiled code in the [`Store`].
#[derive(Clone, Debug)]
pub struct Stored {
    /// The file.
    pub path: PathBuf,
    /// The module that it holds, or that it was compiled from.
    pub module: Digest,
    /// For code, the engine that it was compiled for.
    pub engine: Option<String>,
    /// Its size in bytes.
    pub size: u64,
    /// When it was written.
    pub modified: SystemTime,
}

impl Store {
    /// Opens the store under `data_dir`, and drops whatever was half received. Folders are made when they are
    /// first written to, so a full disk does not keep a device from running what it has.
    pub fn open(data_dir: &Path) -> Self {
        let [modules, code, incoming] = ["modules", "code", "incoming"].map(|name| data_dir.join(name));
        fs::read_dir(&incoming).into_iter().flatten().flatten().for_each(|entry| drop(fs::remove_file(entry.path())));
        Self { modules, code, incoming }
    }

    /// Where this module is, if it is stored.
    pub fn module_path(&self, module: Digest) -> PathBuf {
        self.modules.join(format!("{}.wasm", module.hex()))
    }

    /// Whether a file is stored under this digest.
    pub fn contains(&self, module: Digest) -> bool {
        self.module_path(module).is_file()
    }

    fn member_path(&self, member: &Member) -> Option<PathBuf> {
        match member {
            Member::Manifests(_) => None,
            Member::Module(blob) => Some(self.module_path(blob.digest)),
            Member::Code(code) => Some(self.code.join(format!("{}-{}.cwasm", code.module.hex(), code.engine))),
        }
    }

    /// Whether this part of a bundle belongs in the store, and is absent from it or differs.
    pub fn lacks(&self, member: &Member) -> bool {
        self.member_path(member).is_some_and(|path| Digest::of_file(&path).ok() != Some(member.blob().digest))
    }

    /// A new empty file on the store's disk, which is removed when it is dropped.
    pub fn incoming(&self) -> Result<NamedTempFile, Error> {
        fs::create_dir_all(&self.incoming)
            .and_then(|()| NamedTempFile::new_in(&self.incoming))
            .map_err(Error::file("create a file in", &self.incoming))
    }

    /// Moves a file on the store's disk into the store, if it has the digest `expected`.
    pub fn add_module(&self, file: &Path, expected: Digest) -> Result<(), Error> {
        match Digest::of_file(file)? {
            actual if actual == expected => persist(file, &self.module_path(expected)),
            actual => Err(Error::DigestMismatch { expected, actual }),
        }
    }

    /// Stores the `wanted` modules and code of a bundle that a trusted key signed.
    pub fn import(&self, bundle: impl Read, trust: &Trust, wanted: &[Member]) -> Result<crate::Contents, Error> {
        read::walk(bundle, Some(trust), |member, body| match self.member_path(member) {
            Some(path) if wanted.contains(member) => {
                let mut file = self.incoming()?;
                body.copy_to(file.as_file_mut())?;
                persist(file.path(), &path)
            }
            _ => body.copy_to(io::sink()),
        })
    }

    /// Every module and piece of code. Files with other names are not the store's, and are left out.
    pub fn list(&self) -> Result<Vec<Stored>, Error> {
        let mut stored = Vec::new();
        for folder in [&self.modules, &self.code] {
            match fs::read_dir(folder) {
                Ok(entries) => stored.extend(entries.flatten().filter_map(|entry| describe(&entry))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(Error::file("list", folder)(error)),
            }
        }
        Ok(stored)
    }
}

fn describe(entry: &fs::DirEntry) -> Option<Stored> {
    let name = entry.file_name().into_string().ok()?;
    let (digits, rest) = name.split_at_checked(64)?;
    let engine = match rest {
        ".wasm" => None,
        _ => Some(rest.strip_prefix('-')?.strip_suffix(".cwasm")?.to_owned()),
    };
    let metadata = entry.metadata().ok()?;
    let (size, modified) = (metadata.len(), metadata.modified().ok()?);
    Some(Stored { path: entry.path(), module: Digest::from_hex(digits)?, engine, size, modified })
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Renames a file so that after a power cut `to` is either as it was or whole. Makes the folder if need be.
pub fn persist(from: &Path, to: &Path) -> Result<(), Error> {
    let steps = || {
        File::options().write(true).open(from)?.sync_all()?;
        fs::create_dir_all(folder_of(to))?;
        fs::rename(from, to)?;
        // Windows cannot open a folder, and journals the rename by itself.
        if cfg!(unix) { File::open(folder_of(to))?.sync_all() } else { Ok(()) }
    };
    steps().map_err(Error::file("write", to))
}

/// Replaces `path` with a file that is either whole or not there, and that only its owner can read.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let mut file = NamedTempFile::new_in(folder_of(path)).map_err(Error::file("write", path))?;
    file.as_file_mut().write_all(bytes).map_err(Error::file("write", path))?;
    persist(file.path(), path)
}
