//! The bundle writer. The same input and key always give the same bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use hibernal_base::{Digest, Hashing};

use crate::index::{INDEX_ENTRY, SIGNATURE_ENTRY};
use crate::{Blob, Code, Error, Image, Index, Manifest, SigningKey, image, limits, manifest, values};

/// Collects a bundle's parts.
#[derive(Default)]
pub struct Builder {
    modules: Vec<(Blob, PathBuf)>,
    code: Vec<(Code, PathBuf)>,
    images: Vec<(Image, PathBuf)>,
    manifests: Vec<Manifest>,
    values: BTreeSet<String>,
}

impl Builder {
    /// Adds a module, unless it is there already, and returns its digest.
    pub fn module(&mut self, path: &Path) -> Result<Digest, Error> {
        let blob = Blob::of_module(path)?;
        if self.modules.iter().all(|(known, _)| *known != blob) {
            self.modules.push((blob, path.to_owned()));
        }
        Ok(blob.digest)
    }

    /// Adds the code cache entry that `hibernald compile` made of `module` for `engine`.
    pub fn code(&mut self, module: Digest, engine: &str, path: &Path) -> Result<(), Error> {
        let file = Blob::of_file(path, limits::CODE)?;
        self.code.push((Code { module, engine: engine.to_owned(), file }, path.to_owned()));
        Ok(())
    }

    /// Adds Kubernetes objects.
    pub fn manifests(&mut self, manifests: impl IntoIterator<Item = Manifest>) {
        self.manifests.extend(manifests);
    }

    /// Has each device fill its [`values`] into the objects that have been added.
    pub fn use_values(&mut self) -> Result<(), Error> {
        self.values = values::keys(&self.manifests)?;
        if self.values.is_empty() {
            // Such a bundle stays in format 1, where no device would resolve its escapes.
            self.manifests = values::fill(&self.manifests, &BTreeMap::new())?;
        }
        Ok(())
    }

    /// Adds an archive of container images, unless it is there already.
    pub fn image(&mut self, path: &Path) -> Result<(), Error> {
        let image = Image { file: Blob::of_file(path, limits::IMAGE)?, names: image::names(path)? };
        if self.images.iter().all(|(known, _)| *known != image) {
            self.images.push((image, path.to_owned()));
        }
        Ok(())
    }

    /// Writes the signed bundle, and returns its index.
    pub fn write(&self, name: &str, version: u64, key: &SigningKey, out: impl Write) -> Result<Index, Error> {
        manifest::check_set(&self.manifests)?;
        let manifests = serde_json::to_vec(&self.manifests).expect("JSON values serialize");
        let mut index = Index {
            format: 0,
            name: name.to_owned(),
            version,
            manifests: Blob { digest: Digest::of(&manifests), size: manifests.len() as u64 },
            modules: self.modules.iter().map(|(blob, _)| *blob).collect(),
            code: self.code.iter().map(|(code, _)| code.clone()).collect(),
            images: self.images.iter().map(|(image, _)| image.clone()).collect(),
            values: self.values.clone(),
        };
        index.format = index.least_format();
        index.check()?;
        let json = serde_json::to_vec_pretty(&index).expect("an index serializes");
        Error::check_size(INDEX_ENTRY, json.len() as u64, limits::INDEX)?;

        let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::default()));
        let mut members = index.members();
        let manifests_entry = members.next().expect("the manifests come first").entry_name();
        for (name, bytes) in
            [(INDEX_ENTRY, &json), (SIGNATURE_ENTRY, &key.sign_index(&json)), (&manifests_entry, &manifests)]
        {
            append(&mut archive, name, bytes.len() as u64, bytes.as_slice()).map_err(Error::Write)?;
        }
        let paths = self.modules.iter().map(|(_, path)| path).chain(self.code.iter().map(|(_, path)| path));
        for (member, path) in members.zip(paths.chain(self.images.iter().map(|(_, path)| path))) {
            let Blob { digest, size } = member.blob();
            let mut file = Hashing::new(File::open(path).map_err(Error::file("read", path))?.take(size));
            append(&mut archive, &member.entry_name(), size, &mut file).map_err(Error::file("bundle", path))?;
            if file.finish() != digest {
                return Err(Error::bad_file(path, "the file changed while it was being bundled"));
            }
        }
        archive.into_inner().and_then(GzEncoder::finish).and_then(|mut out| out.flush()).map_err(Error::Write)?;
        Ok(index)
    }
}

fn append(archive: &mut tar::Builder<impl Write>, name: &str, size: u64, bytes: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, name, bytes)
}

impl Blob {
    /// Measures a file of at most `limit` bytes.
    pub fn of_file(path: &Path, limit: u64) -> Result<Self, Error> {
        let metadata = fs::metadata(path).map_err(Error::file("read", path))?;
        if !metadata.is_file() {
            return Err(Error::bad_file(path, "not a plain file"));
        }
        Error::check_size(path.display(), metadata.len(), limit)?;
        Ok(Self { digest: Digest::of_file(path)?, size: metadata.len() })
    }

    /// Measures a file that must be WebAssembly.
    pub fn of_module(path: &Path) -> Result<Self, Error> {
        let blob = Self::of_file(path, limits::MODULE)?;
        let mut magic = Vec::new();
        File::open(path).and_then(|file| file.take(4).read_to_end(&mut magic)).map_err(Error::file("read", path))?;
        if magic != b"\0asm" {
            return Err(Error::bad_file(path, "not a WebAssembly module or component"));
        }
        Ok(blob)
    }
}
