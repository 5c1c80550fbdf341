//! Turns `spec.module` into a file on this machine.

use std::path::{Component, Path, PathBuf};

use hibernal_delivery::{Asker, Error};
use hibernal_sandbox::ModuleDigest;
use url::Url;

use crate::compiler::failure_of;
use crate::delivery::Delivery;
use crate::failure::Failure;
use crate::operator::Desired;

/// A module whose digest has been checked.
pub struct Module {
    pub path: PathBuf,
    pub digest: ModuleDigest,
}

/// The operator that a module is for, on whichever node it runs.
#[derive(Clone, Copy)]
pub struct Wanter<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

/// The places that modules may come from.
pub struct Sources {
    module_dirs: Vec<PathBuf>,
    delivery: Delivery,
}

impl Sources {
    pub fn new(module_dirs: &[PathBuf], delivery: Delivery) -> anyhow::Result<Self> {
        Ok(Self { module_dirs: module_dirs.iter().map(std::path::absolute).collect::<Result<_, _>>()?, delivery })
    }

    /// Finds an operator's module, and downloads it if need be.
    pub async fn resolve(&self, operator: Wanter<'_>, desired: &Desired) -> Result<Module, Failure> {
        self.delivery.unmixed().await;
        let source = &desired.spec.module;
        let expected = source.digest.as_deref().map(str::parse).transpose().map_err(Failure::invalid_spec)?;
        if let Some(text) = source.url.as_deref().filter(|text| text.to_ascii_lowercase().starts_with("file:")) {
            let url = Url::parse(text).map_err(|error| {
                Failure::invalid_spec(format!("spec.module.url {text:?} is not a URL ({error}); write file:///path"))
            })?;
            let module_dirs = self.module_dirs.clone();
            let found = tokio::task::spawn_blocking(move || local(&url, expected, &module_dirs));
            let module = found.await.map_err(Failure::internal)??;
            // Its code is compiled before the operator's status names it.
            self.delivery.spare(module.digest.to_string().parse().map_err(Failure::internal)?);
            return Ok(module);
        }
        let revision = format!("{} {}", operator.uid, desired.restarted_at.as_deref().unwrap_or_default());
        let asker = Asker { namespace: operator.namespace, name: operator.name, revision: &revision };
        let found = Box::pin(self.delivery.module(source, asker)).await;
        let (path, digest) = found.map_err(|error| Failure::new(reason(&error), error))?;
        Ok(Module { path, digest: digest.to_string().parse().map_err(Failure::internal)? })
    }
}

fn reason(error: &Error) -> &'static str {
    match error {
        Error::Invalid(_) => "InvalidSpec",
        Error::MissingModule(_) => "ModuleMissing",
        Error::WrongDigest { .. } => "DigestMismatch",
        Error::Destination { .. } => "ModuleNotAllowed",
        Error::Bundle(hibernal_bundle::Error::TooLarge { .. }) => "ModuleTooLarge",
        Error::NoRoom { .. } => "StoreFull",
        _ => "DownloadFailed",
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
