//! Modules and compiled code on a device's disk, in the [`layout`]'s folders.
//!
//! Files that are being received are in `incoming/`, which is emptied at start.
//! A file gets its name only after its digest is checked and its bytes are on the disk.

use std::fs::{self};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hibernal_base::file::persist;
use hibernal_base::{Digest, layout};
use tempfile::NamedTempFile;

use crate::{Error, Index, Member, Trust, read};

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
        let [modules, code, incoming] = [layout::MODULES, layout::CODE, "incoming"].map(|name| data_dir.join(name));
        fs::read_dir(&incoming).into_iter().flatten().flatten().for_each(|entry| drop(fs::remove_file(entry.path())));
        Self { modules, code, incoming }
    }

    /// Where this module is, if it is stored.
    pub fn module_path(&self, module: Digest) -> PathBuf {
        self.modules.join(layout::module_file(module))
    }

    /// Where this module's code for `engine` is, if there is any.
    pub fn code_path(&self, module: Digest, engine: &str) -> PathBuf {
        self.code.join(layout::code_file(module, engine))
    }

    /// Whether a file is stored under this digest.
    pub fn contains(&self, module: Digest) -> bool {
        self.module_path(module).is_file()
    }

    fn member_path(&self, member: &Member) -> Option<PathBuf> {
        match member {
            Member::Manifests(_) | Member::Image(_) => None,
            Member::Module(blob) => Some(self.module_path(blob.digest)),
            Member::Code(code) => Some(self.code_path(code.module, &code.engine)),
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
            actual if actual == expected => Ok(persist(file, &self.module_path(expected))?),
            actual => Err(Error::DigestMismatch { expected, actual }),
        }
    }

    /// Stores the `wanted` modules and code of a bundle that a trusted key signed.
    pub fn import(&self, bundle: impl Read, trust: &Trust, wanted: &[Member]) -> Result<crate::Contents, Error> {
        read::walk(bundle, Some(trust), |member, body| match self.member_path(member) {
            Some(path) if wanted.contains(member) => {
                let mut file = self.incoming()?;
                body.copy_to(file.as_file_mut())?;
                Ok(persist(file.path(), &path)?)
            }
            _ => body.copy_to(io::sink()),
        })
    }

    /// Unpacks the archives of container images, in the index's order, from a bundle that a trusted key signed.
    pub fn unpack_images(&self, bundle: impl Read, trust: &Trust) -> Result<(Index, Vec<NamedTempFile>), Error> {
        let mut files = Vec::new();
        let contents = read::walk(bundle, Some(trust), |member, body| match member {
            Member::Image(_) => {
                let mut file = self.incoming()?;
                body.copy_to(file.as_file_mut()).map(|()| files.push(file))
            }
            _ => body.copy_to(io::sink()),
        })?;
        Ok((contents.index, files))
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
    let (module, engine) = layout::parse(&name)?;
    let metadata = entry.metadata().ok()?;
    let (size, modified) = (metadata.len(), metadata.modified().ok()?);
    Some(Stored { path: entry.path(), module, engine: engine.map(str::to_owned), size, modified })
}
