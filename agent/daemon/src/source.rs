//! Turns `spec.module` into a file on this machine.

use std::path::{Component, Path, PathBuf};

use hibernal_api::ModuleSource;
use hibernal_sandbox::ModuleDigest;
use url::Url;

use crate::compiler::failure_of;
use crate::delivery::Delivery;
use crate::failure::Failure;

/// A module whose digest has been checked.
pub struct Module {
    pub path: PathBuf,
    pub digest: ModuleDigest,
}

/// The places that modules may come from.
pub struct Sources {
    module_dirs: Vec<PathBuf>,
}

impl Sources {
    pub fn new(module_dirs: &[PathBuf], _delivery: Delivery) -> anyhow::Result<Self> {
        Ok(Self { module_dirs: module_dirs.iter().map(std::path::absolute).collect::<Result<_, _>>()? })
    }

    /// Finds the module of an operator in `namespace`.
    pub async fn resolve(&self, _namespace: &str, source: &ModuleSource) -> Result<Module, Failure> {
        let expected = source.digest.as_deref().map(str::parse).transpose().map_err(Failure::invalid_spec)?;
        let text = source.url.as_deref().ok_or_else(|| Failure::invalid_spec("spec.module has no url"))?;
        let url = Url::parse(text).map_err(|error| {
            Failure::invalid_spec(format!("spec.module.url {text:?} is not a URL ({error}); write file:///path"))
        })?;
        match url.scheme() {
            "file" => {
                let module_dirs = self.module_dirs.clone();
                let found = tokio::task::spawn_blocking(move || local(&url, expected, &module_dirs));
                found.await.map_err(Failure::internal)?
            }
            other => Err(Failure::invalid_spec(format!("spec.module.url has the unsupported scheme {other:?}"))),
        }
    }
}

fn local(url: &Url, expected: Option<ModuleDigest>, module_dirs: &[PathBuf]) -> Result<Module, Failure> {
    let path = url.to_file_path().map_err(|()| {
        Failure::invalid_spec(format!("spec.module.url {url} names a host; write file:///path, with three slashes"))
    })?;
    let path = inside(&path, module_dirs)?;
    let digest = ModuleDigest::of_file(&path).map_err(|error| failure_of(&error))?;
    match expected {
        Some(expected) if expected != digest => Err(Failure::new(
            "DigestMismatch",
            format!("the module {path:?} has the digest {digest}, but spec.module.digest is {expected}"),
        )),
        _ => Ok(Module { path, digest }),
    }
}

/// Where `path` leads, if that is inside one of `folders`. The answer says nothing about files elsewhere.
fn inside(path: &Path, folders: &[PathBuf]) -> Result<PathBuf, Failure> {
    let real_folders: Vec<_> = folders.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
    let outside = || {
        let message = format!("the module {path:?} is outside every --module-dir of hibernald, which are {folders:?}");
        Failure::new("ModuleNotAllowed", message)
    };
    let plain = !path.components().any(|part| part == Component::ParentDir);
    if !plain || !folders.iter().chain(&real_folders).any(|folder| path.starts_with(folder)) {
        return Err(outside());
    }
    let real = path
        .canonicalize()
        .map_err(|error| Failure::new("ModuleUnreadable", format!("cannot read the module {path:?}: {error}")))?;
    if real_folders.iter().any(|folder| real.starts_with(folder)) { Ok(real) } else { Err(outside()) }
}
