//! A bundle's container images, which the appliance gives to containerd on the node that installs it.

use std::collections::BTreeSet;
use std::path::Path;

use hibernal_bundle::Index;
use hibernal_modules::Modules;
use hibernal_modules::disk::blocking;
use hibernal_privileged::{Client as Privileged, Request};
use tokio::sync::{Mutex, MutexGuard};

use crate::{Error, History};

pub(crate) struct Images {
    /// Only if this node is an appliance that runs Pods.
    privileged: Option<Privileged>,
    /// The names that the appliance was last told to keep, unless some were imported since.
    kept: Mutex<Option<BTreeSet<String>>>,
}

/// No image is deleted while this is held, which must be until the record names the new ones.
pub(crate) type Imported<'a> = Option<MutexGuard<'a, Option<BTreeSet<String>>>>;

impl Images {
    pub(crate) fn new(privileged: Option<Privileged>) -> Self {
        Self { privileged, kept: Mutex::default() }
    }

    /// Imports those of a verified bundle.
    pub(crate) async fn import(&self, modules: &Modules, bundle: &Path, index: &Index) -> Result<Imported<'_>, Error> {
        if index.images.is_empty() {
            return Ok(None);
        }
        let refusal = "the bundle has container images, which only an appliance with the profile full takes";
        let privileged = self.privileged.as_ref().ok_or_else(|| Error::Invalid(refusal.into()))?;
        let _room = modules.quota.reserve(index.images.iter().map(|image| image.file.size).sum()).await?;
        let (store, trust, bundle) = (modules.store.clone(), modules.trust().clone(), bundle.to_owned());
        let (read, files) = blocking(move || store.unpack_images(hibernal_bundle::open_file(&bundle)?, &trust)).await?;
        if read != *index {
            return Err(Error::Invalid("the bundle was replaced while it was being installed".into()));
        }
        let mut kept = self.kept.lock().await;
        *kept = None;
        for (image, file) in index.images.iter().zip(files) {
            let request = Request::ImportImages { file: file.path().into(), names: image.names.clone() };
            let failed = |error| Error::Invalid(format!("cannot import {}: {error}", image.names.join(", ")));
            privileged.fetch(&request).await.map_err(failed)?;
        }
        Ok(Some(kept))
    }

    /// Has those deleted that no installed or earlier version needs.
    pub(crate) async fn collect(&self, history: &History) -> Result<(), Error> {
        let Some(privileged) = &self.privileged else { return Ok(()) };
        let (mut kept, mut names) = (self.kept.lock().await, BTreeSet::new());
        for name in history.names() {
            names.extend(history.load(&name).await?.releases().flat_map(|release| release.images.clone()));
        }
        if kept.as_ref() != Some(&names) {
            let asked = privileged.fetch(&Request::KeepImages { names: names.clone() }).await;
            asked.map_err(|error| Error::Invalid(format!("cannot delete old container images: {error}")))?;
            *kept = Some(names);
        }
        Ok(())
    }
}
