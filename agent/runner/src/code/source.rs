//! Turns `spec.module` into a file on this machine.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use futures::future::BoxFuture;
use hibernal_api::{Failure, OperatorId, Reason};
use hibernal_base::Digest;
use hibernal_modules::{Modules, Requester};
use hibernal_sandbox::CompileError;
use url::Url;

use crate::operator::Desired;

/// A module whose digest has been checked.
pub struct Module {
    pub path: PathBuf,
    pub digest: Digest,
}

/// What every search for a module waits for.
pub type BeforeLookup = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

/// The places that modules may come from.
pub struct Sources {
    /// Absolute paths.
    pub module_dirs: Vec<PathBuf>,
    pub modules: Modules,
    pub before_lookup: BeforeLookup,
}

impl Sources {
    /// Finds an operator's module, and downloads it if need be.
    pub async fn resolve(&self, operator: &OperatorId, desired: &Desired) -> Result<Module, Failure> {
        (self.before_lookup)().await;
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
            self.modules.quota.spare(module.digest, Duration::ZERO);
            return Ok(module);
        }
        let revision = format!("{} {}", operator.uid, desired.restarted_at.as_deref().unwrap_or_default());
        let requester = Requester { namespace: &operator.namespace, name: &operator.name, revision: &revision };
        let found = Box::pin(self.modules.resolver.module(source, requester)).await;
        let (path, digest) = found.map_err(|error| Failure::new(error.reason(), error))?;
        Ok(Module { path, digest })
    }
}

fn local(url: &Url, expected: Option<Digest>, module_dirs: &[PathBuf]) -> Result<Module, Failure> {
    let path = url.to_file_path().map_err(|()| {
        Failure::invalid_spec(format!("spec.module.url {url} names a host; write file:///path, with three slashes"))
    })?;
    let path = inside(&path, module_dirs)?;
    let digest = hibernal_sandbox::module_digest(&path).map_err(|error| failure_of(&error))?;
    match expected {
        Some(expected) if expected != digest => Err(Failure::new(
            Reason::DigestMismatch,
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
        Failure::new(Reason::ModuleNotAllowed, message)
    };
    let plain = !path.components().any(|part| part == Component::ParentDir);
    if !plain || !folders.iter().chain(&real_folders).any(|folder| path.starts_with(folder)) {
        return Err(outside());
    }
    let real = path
        .canonicalize()
        .map_err(|error| Failure::new(Reason::ModuleUnreadable, format!("cannot read the module {path:?}: {error}")))?;
    if real_folders.iter().any(|folder| real.starts_with(folder)) { Ok(real) } else { Err(outside()) }
}

fn failure_of(error: &CompileError) -> Failure {
    let reason = match error {
        CompileError::Read { source, .. } if hibernal_base::is_shortage(source) => return Failure::node_busy(error),
        CompileError::Read { .. } => Reason::ModuleUnreadable,
        CompileError::TooLarge { .. } => Reason::ModuleTooLarge,
        CompileError::NotWasm { .. } | CompileError::Invalid { .. } => Reason::InvalidModule,
        CompileError::WrongDigest { .. } => Reason::DigestMismatch,
        CompileError::OutOfMemory | CompileError::Write { .. } => Reason::CompileFailed,
    };
    Failure::new(reason, error)
}
