//! Everything that happens before a change begins. A refusal here leaves the cluster and the record as they were.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hibernal_bundle::{Blob, Contents, Error as BundleError, Index, Manifest, Member, limits};
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, Snapshot, in_order, reference};
use crate::ledger::{Pending, Record, Release, Route, Step};
use crate::transaction::Claim;
use crate::{Caller, Delivery, Error, Outcome, blocking, joined};

/// How often a dry run is tried when the API server answers with an error of its own.
const ATTEMPTS: u32 = 3;

/// A push that the device has accepted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Begun {
    /// The bundle's name.
    pub name: String,
    /// The bundle's version.
    pub version: u64,
    /// If so, there is nothing to apply or to finish.
    pub already_installed: bool,
}

/// Whether a bundle that was tried and undone is tried again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retry {
    Yes,
    No,
}

impl Delivery {
    /// Installs a bundle file as the installer, waiting for the API server if need be, and reports the outcome.
    /// `label` names the file in the Event.
    pub(crate) async fn install(self: &Arc<Self>, path: &Path, label: &str, route: Route, retry: Retry) -> Outcome {
        let refuse = |error: Error, index: Option<&Index>| {
            let outcome = Outcome::new(false, &error, index.map(|index| (index.name.as_str(), index.version)));
            self.report("BundleRefused", &Outcome::new(false, format!("{label}: {error}"), None));
            outcome
        };
        let bundle = match self.verify(path).await {
            Ok(bundle) => bundle,
            Err(error) => return refuse(error, None),
        };
        let index = bundle.index.clone();
        let claim = match self.wait_for_claim(&index.name).await {
            Ok(claim) => claim,
            Err(error) => return refuse(error, Some(&index)),
        };
        match self.admit(path, bundle, route, retry).await {
            Ok(Some(record)) => self.run(claim, record).await,
            Ok(None) => self.unchanged(&index),
            Err(error) => refuse(error, Some(&index)),
        }
    }

    /// Verifies an uploaded bundle, checks that `caller` may make its changes, stores its modules, and starts to
    /// wait for the caller to [`apply`](crate::apply) its objects and to call [`Self::finish_push`].
    /// The work goes on if this future is dropped.
    pub async fn begin_push(self: &Arc<Self>, path: impl AsRef<Path>, caller: Caller) -> Result<Begun, Error> {
        let (this, path) = (self.clone(), path.as_ref().to_owned());
        joined(tokio::spawn(async move {
            let label = format!("push by {}", caller.user);
            let begun = this.accept_push(&path, caller).await;
            begun.inspect_err(|error| {
                this.report("BundleRefused", &Outcome::new(false, format!("{label}: {error}"), None))
            })
        }))
        .await
    }

    async fn accept_push(self: &Arc<Self>, path: &Path, caller: Caller) -> Result<Begun, Error> {
        let bundle = self.verify(path).await?;
        let index = bundle.index.clone();
        let mut begun = Begun { name: index.name.clone(), version: index.version, already_installed: false };
        if self.claims.renew_push(&index.name, &caller, &release_of(&bundle)) {
            return Ok(begun);
        }
        let claim = self.claim(&index.name).await?;
        match self.admit(path, bundle, Route::Push(caller), Retry::Yes).await? {
            Some(record) => self.spawn(claim, record),
            None => begun.already_installed = self.unchanged(&index).ok,
        }
        Ok(begun)
    }

    /// Begins to go back to version `to`, or to the version before the installed one, with the rights of `caller`.
    /// Returns the version that it is going to; [`Self::bundle`] tells how that ends.
    pub async fn rollback(self: &Arc<Self>, name: &str, to: Option<u64>, caller: Caller) -> Result<u64, Error> {
        let claim = self.claim(name).await?;
        let mut record = self.ledger.load(name).await?;
        record.current.as_ref().ok_or_else(|| Error::NotInstalled(name.to_owned()))?;
        let Some(release) = record.earlier.iter().find(|earlier| to.is_none_or(|to| to == earlier.version)).cloned()
        else {
            let kept: Vec<_> = record.earlier.iter().map(|earlier| earlier.version).collect();
            return Err(Error::Invalid(format!(
                "cannot roll {name} back: the earlier versions that are kept are {kept:?}"
            )));
        };
        let manifests = self.ledger.manifests(name, &release).await?;
        self.require_modules(&manifests, &[]).await?;
        let (route, version) = (Route::Rollback(caller), release.version);
        let step = self.plan(name, &record, &manifests, version, &route).await?;
        record.pending = Some(Pending { route, release, step, interruptions: 0 });
        joined(self.journal_and_run(claim, record)).await?;
        Ok(version)
    }

    /// Deletes a bundle's objects with the rights of `caller`, and returns when that is done.
    pub async fn remove(self: &Arc<Self>, name: &str, caller: Caller) -> Result<(), Error> {
        let claim = self.claim(name).await?;
        let mut record = self.ledger.load(name).await?;
        let release = record.current.clone().ok_or_else(|| Error::NotInstalled(name.to_owned()))?;
        let route = Route::Removal(caller);
        let Step::Apply { dropped, .. } = self.plan(name, &record, &[], release.version, &route).await? else {
            unreachable!("a plan begins with applying")
        };
        record.commit_removal();
        record.pending = Some(Pending { route, release, step: Step::Prune { dropped }, interruptions: 0 });
        let outcome = joined(joined(self.journal_and_run(claim, record)).await?).await;
        if outcome.ok { Ok(()) } else { Err(Error::Invalid(outcome.reason)) }
    }

    /// In a task, so that a caller who hangs up cannot leave a journalled change that nothing runs.
    fn journal_and_run(self: &Arc<Self>, claim: Claim, record: Record) -> Task<Result<Task<Outcome>, Error>> {
        let this = self.clone();
        tokio::spawn(async move {
            this.ledger.save(claim.name(), &record).await?;
            Ok(tokio::spawn(async move { this.run(claim, record).await }))
        })
    }

    fn unchanged(self: &Arc<Self>, Index { name, version, .. }: &Index) -> Outcome {
        let outcome =
            Outcome::new(true, format!("version {version} of {name} is already installed"), Some((name, *version)));
        self.report("BundleUnchanged", &outcome);
        outcome
    }

    async fn verify(&self, path: &Path) -> Result<Contents, Error> {
        let (path, trust) = (path.to_owned(), self.settings.trust.clone());
        Ok(blocking(move || hibernal_bundle::verify(open(&path)?, &trust)).await?)
    }

    /// Checks a verified bundle against the record and the cluster, stores its files, and journals its install.
    /// Gives `None` if it is installed already.
    async fn admit(
        self: &Arc<Self>,
        path: &Path,
        bundle: Contents,
        route: Route,
        retry: Retry,
    ) -> Result<Option<Record>, Error> {
        let (name, release) = (&bundle.index.name, release_of(&bundle));
        let mut record = self.ledger.load(name).await?;
        record.admit(name, &release, &route)?;
        if let Some(failed) = record.failed.as_ref().filter(|failed| failed.release == release && retry == Retry::No) {
            return Err(Error::Invalid(failed.reason.clone()));
        }
        let _pin = self.space.pin(release.modules.iter().copied());
        self.require_modules(&bundle.manifests, &bundle.index.modules).await?;

        // A cluster that was restored from a backup may lack what the record says that it has.
        let in_place = || async {
            let mut cluster = Cluster::new(self.identities.acting_for(route.caller()).await?, name);
            Ok(cluster.first_unapplied(&bundle.manifests, release.version).await?.is_none())
        };
        if record.has(&release) && self.identities.persevere(ATTEMPTS, in_place).await? {
            self.import(path, &bundle.index).await?;
            self.share().await;
            return Ok(None);
        }

        let step = self.plan(name, &record, &bundle.manifests, release.version, &route).await?;
        self.import(path, &bundle.index).await?;
        self.ledger.save_manifests(name, &release, &bundle.manifests).await?;
        record.pending = Some(Pending { route, release, step, interruptions: 0 });
        self.ledger.save(name, &record).await?;
        Ok(Some(record))
    }

    async fn require_modules(self: &Arc<Self>, manifests: &[Manifest], bundled: &[Blob]) -> Result<(), Error> {
        for manifest in manifests {
            let missing =
                |module: &_| bundled.iter().all(|blob| blob.digest != *module) && !self.store.contains(*module);
            if let Some(module) = manifest.stored_module()?.filter(missing)
                && !self.has_or_copies(module).await
            {
                return Err(Error::MissingModule(module));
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
        let installed = match &record.current {
            Some(current) => self.ledger.manifests(name, current).await?,
            None => Vec::new(),
        };
        let kept: BTreeSet<_> = manifests.iter().map(Manifest::key).collect();
        let dropped = in_order(&installed).into_iter().rev().filter(|old| !kept.contains(&old.key()));
        let dropped: Vec<_> = dropped.map(reference).collect();
        let installed: BTreeMap<_, _> = installed.into_iter().map(|old| (old.key(), reference(&old))).collect();

        let rehearse = || async {
            let mut cluster = Cluster::new(self.identities.acting_for(route.caller()).await?, name);
            cluster.try_all(manifests, version).await?;
            let mut before: Vec<Snapshot> = Vec::new();
            for manifest in in_order(manifests) {
                // Under an API version that this release adds it would look absent, and an undo would delete it.
                let known_as =
                    installed.get(&manifest.key()).filter(|_| manifests.iter().any(|crd| crd.defines(manifest)));
                before.push(cluster.snapshot(known_as.unwrap_or(manifest)).await?);
            }
            for manifest in &dropped {
                cluster.delete(manifest, true).await?;
                if manifest.is_operator() {
                    before.push(cluster.snapshot(manifest).await?);
                }
            }
            Ok(before)
        };
        Ok(Step::Apply { before: self.identities.persevere(ATTEMPTS, rehearse).await?, dropped })
    }

    /// Stores the bundle's modules and code, unless the store has them undamaged. An OS update needs the code for
    /// this processor's next engine, and other nodes may have other processors.
    async fn import(self: &Arc<Self>, path: &Path, index: &Index) -> Result<(), Error> {
        let alone = self.company().is_none();
        let useful = |member: &Member| !matches!(member, Member::Code(code) if alone && !self.suits_processor(code));
        let (store, mut wanted) = (self.store.clone(), index.members().filter(useful).collect::<Vec<_>>());
        if !index.code.is_empty() && index.code.iter().all(|code| code.engine != self.settings.engine_id) {
            let engine = &self.settings.engine_id;
            tracing::warn!("bundle {} has no code for this engine, {engine}, so the device compiles it", index.name);
        }
        wanted = blocking(move || wanted.into_iter().filter(|member| store.lacks(member)).collect()).await;
        if !wanted.is_empty() {
            let _room = self.reserve(wanted.iter().map(|member| member.blob().size).sum()).await?;
            let (this, path): (_, PathBuf) = (self.clone(), path.to_owned());
            let imported = blocking(move || this.store.import(open(&path)?, &this.settings.trust, &wanted)).await?;
            if imported.index != *index {
                return Err(Error::Invalid("the bundle was replaced while it was being installed".into()));
            }
        }
        let (this, path) = (self.clone(), path.to_owned());
        if !index.code.is_empty()
            && let Err(error) = blocking(move || this.keep_proof(&path)).await
        {
            tracing::warn!("other nodes will have to compile the modules of bundle {}: {error}", index.name);
        }
        Ok(())
    }
}

type Task<T> = tokio::task::JoinHandle<T>;

/// Opens a bundle file, unless its size alone rules it out.
pub(crate) fn open(path: &Path) -> Result<File, BundleError> {
    let file = File::open(path).map_err(BundleError::Read)?;
    BundleError::check_size("the bundle", file.metadata().map_err(BundleError::Read)?.len(), limits::BUNDLE)?;
    Ok(file)
}

fn release_of(Contents { index, manifests, .. }: &Contents) -> Release {
    let operators = manifests.iter().filter(|manifest| manifest.is_operator());
    let named = operators.filter_map(|operator| operator.value()["spec"]["module"]["digest"].as_str()?.parse().ok());
    let modules = index.modules.iter().map(|module| module.digest).chain(named).collect();
    Release { version: index.version, content: index.content_id(), modules }
}
