//! Everything that happens before a change begins. A refusal here leaves the cluster and the record as they were.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hibernal_apply::{in_order, needs_pods};
use hibernal_bundle::{Blob, Contents, Manifest, read_documents, values};
use hibernal_modules::Modules;
use hibernal_modules::disk::blocking;

use crate::images::Images;
use crate::record::{Pending, Record, Release, Route, Step};
use crate::{Caller, Clients, Error, History};

/// How often a dry run is tried when the API server answers with an error of its own.
const ATTEMPTS: u32 = 3;
const LARGEST_VALUES: u64 = 1 << 20;

/// Whether a bundle that was tried and undone is tried again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retry {
    Yes,
    No,
}

pub(crate) struct Admission {
    pub(crate) history: History,
    pub(crate) clients: Clients,
    pub(crate) modules: Modules,
    pub(crate) images: Images,
    pub(crate) runs_pods: bool,
    pub(crate) values: Option<PathBuf>,
}

impl Admission {
    pub(crate) async fn verify(&self, path: &Path) -> Result<Contents, Error> {
        let (path, trust) = (path.to_owned(), self.modules.trust().clone());
        Ok(blocking(move || hibernal_bundle::verify(hibernal_bundle::open_file(&path)?, &trust)).await?)
    }

    /// The bundle with this device's values in it, if it uses any. The file is read each time, so it can change.
    async fn fill(&self, mut bundle: Contents) -> Result<Contents, Error> {
        if !bundle.index.values.is_empty() {
            let file = self.values.clone();
            let known = blocking(move || file.as_deref().map(read_values).transpose()).await?;
            bundle.manifests = values::fill(&bundle.manifests, &known.unwrap_or_default())?;
        }
        Ok(bundle)
    }

    /// Checks a verified bundle against the record and the cluster, stores its files, and journals its install.
    /// Gives `None` if it is installed already.
    pub(crate) async fn install(
        &self,
        path: &Path,
        bundle: Contents,
        route: Route,
        retry: Retry,
    ) -> Result<Option<Record>, Error> {
        let bundle = self.fill(bundle).await?;
        let (name, release) = (&bundle.index.name, Release::of(&bundle));
        let mut record = self.history.load(name).await?;
        record.admit(name, &release, &route)?;
        if let Some(failed) = record.failed.as_ref().filter(|failed| failed.release == release && retry == Retry::No) {
            return Err(Error::Invalid(failed.reason.clone()));
        }
        let _pin = self.modules.quota.pin(release.modules.iter().copied());
        self.require_modules(&bundle.manifests, &bundle.index.modules).await?;
        // A cluster that was restored from a backup may lack what the record says that it has.
        let in_place = || async {
            let mut objects = self.clients.objects(name, route.caller()).await?;
            // The values may have changed since, and with them the objects' names.
            let installed = self.history.installed(name, &record).await.ok().filter(|_| release.filled);
            let manifests = installed.as_ref().unwrap_or(&bundle.manifests);
            Ok(objects.first_unapplied(&in_order(manifests), release.version).await?.is_none())
        };
        if record.has(&release) && self.clients.retry(ATTEMPTS, in_place).await? {
            self.modules.import(path, &bundle.index).await?;
            self.images.import(&self.modules, path, &bundle.index).await?;
            self.modules.peers().share().await;
            return Ok(None);
        }
        let step = self.plan(name, &record, &bundle.manifests, release.version, &route).await?;
        self.modules.import(path, &bundle.index).await?;
        let _imported = self.images.import(&self.modules, path, &bundle.index).await?;
        self.history.save_manifests(name, &release, &bundle.manifests).await?;
        record.pending = Some(Pending::new(route, release, step));
        self.history.save(name, &record).await?;
        Ok(Some(record))
    }

    /// The record with a rollback pending, and the version that it goes to. It is not journalled yet.
    pub(crate) async fn rollback(&self, name: &str, to: Option<u64>, caller: Caller) -> Result<(Record, u64), Error> {
        let mut record = self.history.load(name).await?;
        record.current.as_ref().ok_or_else(|| Error::NotInstalled(name.to_owned()))?;
        let Some(release) = record.earlier.iter().find(|earlier| to.is_none_or(|to| to == earlier.version)).cloned()
        else {
            let kept: Vec<_> = record.earlier.iter().map(|earlier| earlier.version).collect();
            return Err(Error::Invalid(format!(
                "cannot roll {name} back: the earlier versions that are kept are {kept:?}"
            )));
        };
        let manifests = self.history.manifests(name, &release).await?;
        self.require_modules(&manifests, &[]).await?;
        let (route, version) = (Route::Rollback(caller), release.version);
        let step = self.plan(name, &record, &manifests, version, &route).await?;
        record.pending = Some(Pending::new(route, release, step));
        Ok((record, version))
    }

    /// The record with a removal pending. It is not journalled yet.
    pub(crate) async fn removal(&self, name: &str, caller: Caller) -> Result<Record, Error> {
        let (mut record, route) = (self.history.load(name).await?, Route::Removal(caller));
        let release = record.current.clone().ok_or_else(|| Error::NotInstalled(name.to_owned()))?;
        let Step::Apply { dropped, .. } = self.plan(name, &record, &[], release.version, &route).await? else {
            unreachable!("a plan begins with applying")
        };
        record.pending = Some(Pending::new(route, release, Step::Prune { dropped }));
        Ok(record)
    }

    async fn require_modules(&self, manifests: &[Manifest], bundled: &[Blob]) -> Result<(), Error> {
        let missing =
            |module: &_| bundled.iter().all(|blob| blob.digest != *module) && !self.modules.store.contains(*module);
        for manifest in manifests {
            if let Some(module) = manifest.stored_module()?.filter(missing)
                && !self.modules.replicas.has_or_copies(module).await
            {
                return Err(hibernal_modules::Error::Missing(module).into());
            }
        }
        Ok(())
    }

    /// Dry-runs the change from the installed version to `manifests`, and notes what it would overwrite.
    async fn plan(
        &self,
        name: &str,
        record: &Record,
        manifests: &[Manifest],
        version: u64,
        route: &Route,
    ) -> Result<Step, Error> {
        if let Some(workload) = manifests.iter().find(|manifest| !self.runs_pods && needs_pods(manifest)) {
            return Err(Error::Invalid(format!(
                "{workload} needs Pods, and this device runs only operators; convert it or leave it out, or flash the \
                 device with the profile full"
            )));
        }
        let installed = self.history.installed(name, record).await?;
        let dry_run = || async {
            let (mut objects, mut before) = (self.clients.objects(name, route.caller()).await?, Vec::new());
            objects.try_all(manifests, version).await?;
            let dropped = objects.dropped(&installed, manifests).await?;
            for manifest in in_order(manifests).into_iter().chain(&dropped) {
                before.push(objects.snapshot(manifest).await?);
            }
            for manifest in &dropped {
                objects.delete(manifest, true).await?;
            }
            Ok(Step::Apply { before, dropped })
        };
        self.clients.retry(ATTEMPTS, dry_run).await
    }
}

fn read_values(path: &Path) -> Result<BTreeMap<String, String>, Error> {
    let document = read_documents(path, LARGEST_VALUES)?.pop().unwrap_or_else(|| serde_json::json!({}));
    let advice = "write lines such as `site: north`, with quotes around numbers";
    serde_json::from_value(document).map_err(|_| Error::Invalid(format!("{}: {advice}", path.display())))
}
