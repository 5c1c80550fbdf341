//! The signed index, which lists everything else in a bundle.

use std::collections::BTreeSet;

use hibernal_base::{Digest, name};
use serde::{Deserialize, Serialize};

use crate::{Error, limits};

pub(crate) const INDEX_ENTRY: &str = "bundle.json";
pub(crate) const SIGNATURE_ENTRY: &str = "bundle.sig";

/// The `bundle.json` entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Index {
    /// The version of the format: 2 if it has `values` or `images`, and else 1.
    pub format: u64,
    /// The name that versions are compared under.
    pub name: String,
    /// The bundle's version. Higher is newer.
    pub version: u64,
    /// The `manifests.json` entry.
    pub manifests: Blob,
    /// The modules, in the archive's order.
    pub modules: Vec<Blob>,
    /// The precompiled code, in the archive's order.
    pub code: Vec<Code>,
    /// The container images, in the archive's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    /// The keys of the device's [values](crate::values) that the manifests use.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub values: BTreeSet<String>,
}

/// An archive of container images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// Their names, in full.
    pub names: Vec<String>,
    /// The archive.
    pub file: Blob,
}

/// The bytes of one entry.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blob {
    /// Their digest.
    pub digest: Digest,
    /// Their number.
    pub size: u64,
}

/// A module compiled for one engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Code {
    /// The module that was compiled.
    pub module: Digest,
    /// What `hibernald engine-id` prints where this code can run.
    pub engine: String,
    /// The code cache entry.
    pub file: Blob,
}

/// An entry that the index lists.
#[derive(Clone, Debug, PartialEq)]
pub enum Member {
    /// The Kubernetes objects.
    Manifests(Blob),
    /// A module.
    Module(Blob),
    /// Precompiled code.
    Code(Code),
    /// Container images.
    Image(Blob),
}

impl Member {
    /// Its digest and size.
    pub fn blob(&self) -> Blob {
        match self {
            Self::Manifests(blob) | Self::Module(blob) | Self::Image(blob) => *blob,
            Self::Code(code) => code.file,
        }
    }

    /// Its name in the archive.
    pub fn entry_name(&self) -> String {
        match self {
            Self::Manifests(_) => "manifests.json".into(),
            Self::Module(blob) => format!("modules/{}.wasm", blob.digest.hex()),
            Self::Code(code) => format!("code/{}.cwasm", code.file.digest.hex()),
            Self::Image(blob) => format!("images/{}.tar", blob.digest.hex()),
        }
    }

    fn limit(&self) -> u64 {
        match self {
            Self::Manifests(_) => limits::MANIFESTS,
            Self::Module(_) => limits::MODULE,
            Self::Code(_) => limits::CODE,
            Self::Image(_) => limits::IMAGE,
        }
    }
}

impl Index {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct AnyFormat {
            format: u64,
        }
        let invalid = |error: serde_json::Error| Error::Invalid(format!("{INDEX_ENTRY}: {:?}", error.to_string()));
        match serde_json::from_slice(bytes).map_err(invalid)? {
            AnyFormat { format: 1 | 2 } => {}
            AnyFormat { format } => return Err(Error::Format(format)),
        }
        let index: Self = serde_json::from_slice(bytes).map_err(invalid)?;
        index.check()?;
        Ok(index)
    }

    /// The oldest format that can hold it, so that as many devices as possible take it.
    pub(crate) fn least_format(&self) -> u64 {
        if self.images.is_empty() && self.values.is_empty() { 1 } else { 2 }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_name(&self.name)?;
        if self.format < self.least_format() {
            return Err(Error::Invalid("an index of format 1 has neither images nor values".into()));
        }
        if self.version > limits::VERSION {
            return Err(Error::Invalid(format!("version {} is above the limit, {}", self.version, limits::VERSION)));
        }
        let mut total = 0;
        for member in self.members() {
            Error::check_size(member.entry_name(), member.blob().size, member.limit())?;
            total += member.blob().size;
        }
        Error::check_size("the unpacked bundle", total, limits::UNPACKED)?;

        let modules: BTreeSet<_> = self.modules.iter().map(|module| module.digest).collect();
        let code: BTreeSet<_> = self.code.iter().map(|code| (code.module, &code.engine)).collect();
        if modules.len() < self.modules.len() || code.len() < self.code.len() {
            return Err(Error::Invalid("the index lists a module, or its code for one engine, twice".into()));
        }
        for (module, engine) in code {
            if !modules.contains(&module) {
                return Err(Error::Invalid(format!("the index lists code for {module}, but not that module")));
            }
            // The engine id becomes part of a file name.
            if engine.len() > 128 || !name::is_made_of(engine, "-_.") {
                return Err(Error::Invalid(format!("{engine:?} is not an engine id")));
            }
        }
        Ok(())
    }

    /// The entries after the signature, in the archive's order.
    pub fn members(&self) -> impl Iterator<Item = Member> + '_ {
        let modules = self.modules.iter().copied().map(Member::Module);
        let code = self.code.iter().cloned().map(Member::Code);
        let images = self.images.iter().map(|image| Member::Image(image.file));
        [Member::Manifests(self.manifests)].into_iter().chain(modules).chain(code).chain(images)
    }

    /// Identifies what gets installed. Signing again, or precompiling for another engine, does not change it.
    pub fn content_id(&self) -> Digest {
        let modules: BTreeSet<_> = self.modules.iter().map(|module| module.digest).collect();
        let images: BTreeSet<_> = self.images.iter().map(|image| image.file.digest).collect();
        let values = self.values.iter().map(|key| Digest::of(key.as_bytes()));
        let digests = [self.manifests.digest].into_iter().chain(modules).chain(images).chain(values);
        Digest::of(digests.map(|digest| digest.hex()).collect::<String>().as_bytes())
    }
}

/// Fails unless `name` can be a bundle's name, which also serves as a file name and in annotation keys.
pub fn check_name(name: &str) -> Result<(), Error> {
    if name.len() <= 63 && name::is_lower_case(name, "-.") {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} is not a bundle name; use at most 63 of a-z, 0-9, '-' and '.', with a letter or digit at each end"
    )))
}
