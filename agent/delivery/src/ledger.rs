//! What is installed, and the journal of the change that is under way.
//!
//! ```text
//! <data-dir>/bundles/<name>/record.json         format 1: a `Record`, replaced atomically at each step
//! <data-dir>/bundles/<name>/<content id>.json   the manifests of a release that the record names
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hibernal_bundle::{Digest, Error as FileError, Manifest, check_name, write_atomically};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::Snapshot;
use crate::{Caller, Delivery, Error, Outcome, blocking};

const FORMAT: u32 = 1;
const RECORD: &str = "record.json";
/// How many versions before the installed one can be rolled back to.
const HISTORY: usize = 2;

/// One version of a bundle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Release {
    pub(crate) version: u64,
    pub(crate) content: Digest,
    /// The modules that it brought or that its manifests name.
    pub(crate) modules: BTreeSet<Digest>,
}

/// Who asked for a change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Route {
    Sideload,
    Channel,
    Push(Caller),
    Rollback(Caller),
    Removal(Caller),
}

impl Route {
    pub(crate) fn caller(&self) -> Option<&Caller> {
        match self {
            Self::Sideload | Self::Channel => None,
            Self::Push(caller) | Self::Rollback(caller) | Self::Removal(caller) => Some(caller),
        }
    }
}

/// A change that has begun and not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub(crate) route: Route,
    pub(crate) release: Release,
    pub(crate) step: Step,
    /// How often the daemon has started while this was pending.
    pub(crate) interruptions: u32,
}

/// What is left to do. Each step can be repeated from its beginning.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Step {
    /// Apply the release and see its operators run. `dropped` is what only the version before it has.
    Apply { before: Vec<Snapshot>, dropped: Vec<Manifest> },
    /// The release failed: put everything back.
    Undo { before: Vec<Snapshot>, cause: String },
    /// The change holds: delete what is no longer part of the bundle.
    Prune { dropped: Vec<Manifest> },
}

/// A release from a stick or a channel that was tried and undone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) release: Release,
    pub(crate) reason: String,
}

/// Orders the copies of a record on several nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Revision {
    /// Goes up when another node writes, so that a node which was cut off cannot outdo the one that took over.
    turn: u64,
    step: u64,
    node: String,
}

impl Revision {
    fn next(self, node: &str) -> Self {
        match self.node == node {
            true => Self { step: self.step.saturating_add(1), ..self },
            false => Self { turn: self.turn.saturating_add(1), step: 0, node: node.to_owned() },
        }
    }
}

/// All that a device knows about one bundle name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    format: u32,
    #[serde(default)]
    revision: Revision,
    pub(crate) current: Option<Release>,
    /// Newest first.
    pub(crate) earlier: Vec<Release>,
    /// The highest version that was ever installed. It outlives rollbacks and removal.
    pub(crate) highest: Option<u64>,
    /// The version that was installed when the bundle was removed.
    removed: Option<u64>,
    pub(crate) failed: Option<Failure>,
    pub(crate) pending: Option<Pending>,
    pub(crate) last: Option<Outcome>,
    /// That of the receipt which the datastore should have; 0 if none was ever written.
    #[serde(default)]
    pub(crate) serial: u64,
}

impl Record {
    /// The replay rule.
    pub(crate) fn admit(&self, name: &str, release: &Release, route: &Route) -> Result<(), Error> {
        let (name, version) = (name.to_owned(), release.version);
        let installed = self.current.as_ref().map(|current| current.version);
        match installed.or(self.removed) {
            Some(newer) if version < newer => Err(Error::Older { name, version, newer }),
            _ if self.has(release) => Ok(()),
            _ if installed == Some(version) => Err(Error::SameVersion(name, version)),
            _ if route.caller().is_none() && Some(version) <= self.highest => Err(Error::Withdrawn(name, version)),
            _ => Ok(()),
        }
    }

    /// Whether this is the installed release.
    pub(crate) fn has(&self, release: &Release) -> bool {
        self.current
            .as_ref()
            .is_some_and(|current| (current.version, current.content) == (release.version, release.content))
    }

    pub(crate) fn commit(&mut self, release: Release) {
        self.earlier.splice(..0, self.current.take());
        self.earlier.retain(|earlier| earlier.version < release.version);
        self.earlier.truncate(HISTORY);
        self.highest = self.highest.max(Some(release.version));
        self.failed.take_if(|failed| failed.release.version <= release.version);
        self.current = Some(release);
    }

    pub(crate) fn commit_removal(&mut self) {
        self.removed = self.current.take().map(|current| current.version);
        self.earlier.clear();
    }

    /// The releases whose manifests and modules must stay.
    pub(crate) fn releases(&self) -> impl Iterator<Item = &Release> {
        self.current.iter().chain(&self.earlier).chain(self.pending.iter().map(|pending| &pending.release))
    }
}

/// The records on disk.
#[derive(Clone)]
pub(crate) struct Ledger {
    folder: PathBuf,
    node: String,
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl Ledger {
    pub(crate) fn new(data_dir: &Path) -> Self {
        Self { folder: data_dir.join("bundles"), node: String::new(), writing: Arc::default() }
    }

    pub(crate) fn kept_by(self, node: &str) -> Self {
        Self { node: node.to_owned(), ..self }
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| check_name(name).is_ok()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// A name that was never installed has an empty record. An unreadable record is an error, never an empty one,
    /// which would let old versions back in.
    pub(crate) fn read(&self, name: &str) -> Result<Record, Error> {
        check_name(name)?;
        let path = self.record_path(name);
        match read_json::<Record>(&path)? {
            Some(record) if record.format != FORMAT => Err(Error::Invalid(format!(
                "{} has format {}, which a later hibernald wrote; run that one",
                path.display(),
                record.format
            ))),
            record => Ok(record.unwrap_or_default()),
        }
    }

    pub(crate) async fn load(&self, name: &str) -> Result<Record, Error> {
        let (this, name) = (self.clone(), name.to_owned());
        blocking(move || this.read(&name)).await
    }

    /// The revision of the record, if there is one that can be read.
    pub(crate) fn revision(&self, name: &str) -> Option<Revision> {
        self.read(name).ok().filter(|record| record.format == FORMAT).map(|record| record.revision)
    }

    /// Replaces the record with its next revision.
    pub(crate) async fn save(&self, name: &str, record: &Record) -> Result<(), Error> {
        let _turn = self.writing.lock().await;
        let revision = self.revision(name).unwrap_or_default().next(&self.node);
        self.replace(name, &Record { format: FORMAT, revision, ..record.clone() }).await
    }

    /// Replaces the record with another node's, if that is newer. `manifests` are its releases', by their content.
    pub(crate) async fn adopt(
        &self,
        name: &str,
        record: &Record,
        manifests: &BTreeMap<Digest, Vec<Manifest>>,
    ) -> Result<(), Error> {
        check_name(name)?;
        let _turn = self.writing.lock().await;
        if record.format != FORMAT {
            return Err(Error::Invalid(format!("a later hibernald keeps the record of {name}; update this node")));
        }
        if self.revision(name).as_ref() >= Some(&record.revision) {
            return Ok(());
        }
        for release in record.releases().filter(|release| !self.manifests_path(name, release).exists()) {
            let lacking = || Error::Invalid(format!("version {} of {name} came without manifests", release.version));
            self.save_manifests(name, release, manifests.get(&release.content).ok_or_else(lacking)?).await?;
        }
        self.replace(name, record).await
    }

    /// Writes the record, and then deletes the manifests that it no longer names.
    async fn replace(&self, name: &str, record: &Record) -> Result<(), Error> {
        let mut keep: Vec<_> = record.releases().map(|release| self.manifests_path(name, release)).collect();
        let folder = self.folder.join(name);
        keep.push(folder.join(RECORD));
        write_json(folder.join(RECORD), record).await?;
        blocking(move || {
            let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
            files.filter(|path| !keep.contains(path)).for_each(|path| drop(fs::remove_file(path)));
        })
        .await;
        Ok(())
    }

    pub(crate) fn record_path(&self, name: &str) -> PathBuf {
        self.folder.join(name).join(RECORD)
    }

    pub(crate) fn manifests_path(&self, name: &str, release: &Release) -> PathBuf {
        self.folder.join(name).join(format!("{}.json", release.content.hex()))
    }

    pub(crate) async fn manifests(&self, name: &str, release: &Release) -> Result<Vec<Manifest>, Error> {
        let path = self.manifests_path(name, release);
        blocking(move || read_json(&path)?.ok_or_else(|| Error::Invalid(format!("{} is missing", path.display()))))
            .await
    }

    pub(crate) async fn save_manifests(
        &self,
        name: &str,
        release: &Release,
        manifests: &[Manifest],
    ) -> Result<(), Error> {
        write_json(self.manifests_path(name, release), &manifests).await
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    match fs::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
            Error::Invalid(format!("{} is damaged ({error}); restore it, or delete its folder", path.display()))
        }),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(FileError::file("read", path)(error).into()),
    }
}

pub(crate) async fn write_json(path: PathBuf, value: &(impl Serialize + Sync)) -> Result<(), Error> {
    let bytes = serde_json::to_vec(value).expect("records serialize");
    blocking(move || {
        let folder = path.parent().expect("the path is under the data directory");
        fs::create_dir_all(folder).map_err(FileError::file("create", folder))?;
        Ok(write_atomically(&path, &bytes)?)
    })
    .await
}

/// One bundle on a device, as its administrator sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BundleStatus {
    /// The bundle's name.
    pub name: String,
    /// The installed version, unless it was removed or never installed successfully.
    pub version: Option<u64>,
    /// The versions that it can be rolled back to, newest first.
    pub earlier: Vec<u64>,
    /// Whether a change is under way.
    pub busy: bool,
    /// How the last change that began has ended.
    pub last: Option<Outcome>,
}

impl Delivery {
    /// Every bundle that the device has, or has had.
    pub fn bundles(&self) -> Result<Vec<BundleStatus>, Error> {
        self.ledger.names().iter().map(|name| self.bundle(name)).collect()
    }

    /// One bundle. A name that the device does not know has no version.
    pub fn bundle(&self, name: &str) -> Result<BundleStatus, Error> {
        // Before the record: a change writes its outcome first, and then stops being busy.
        let busy = self.claims.is_claimed(name);
        let record = self.ledger.read(name)?;
        Ok(BundleStatus {
            name: name.to_owned(),
            version: record.current.map(|current| current.version),
            earlier: record.earlier.iter().map(|earlier| earlier.version).collect(),
            busy: busy || record.pending.is_some(),
            last: record.last,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(version: u64) -> Release {
        Release { version, content: Digest::of(&version.to_le_bytes()), modules: BTreeSet::new() }
    }

    fn after(versions: &[u64]) -> Record {
        let mut record = Record::default();
        versions.iter().for_each(|version| record.commit(release(*version)));
        record
    }

    /// The versions from 0 to 6 that a route may install.
    fn admitted(record: &Record, route: Route) -> Vec<u64> {
        (0..=6).filter(|version| record.admit("demo", &release(*version), &route).is_ok()).collect()
    }

    #[test]
    fn versions_only_go_up() {
        assert_eq!(admitted(&after(&[]), Route::Sideload), [0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(admitted(&after(&[1, 4]), Route::Sideload), [4, 5, 6]);
        assert_eq!(admitted(&after(&[1, 4]), Route::Push(Caller::default())), [4, 5, 6]);
        let other = Release { content: Digest::of(b"other"), ..release(4) };
        assert!(matches!(after(&[4]).admit("demo", &other, &Route::Channel), Err(Error::SameVersion(..))));
    }

    #[test]
    fn only_an_administrator_brings_back_what_an_administrator_took_away() {
        let mut record = after(&[2, 5, 2]);
        assert_eq!(admitted(&record, Route::Channel), [2, 6]);
        assert_eq!(admitted(&record, Route::Push(Caller::default())), [2, 3, 4, 5, 6]);
        record.commit_removal();
        assert_eq!(admitted(&record, Route::Sideload), [6]);
        assert_eq!(admitted(&record, Route::Push(Caller::default())), [2, 3, 4, 5, 6]);
    }

    #[test]
    fn history_holds_the_two_versions_before() {
        let earlier = |versions| after(versions).earlier.iter().map(|earlier| earlier.version).collect::<Vec<_>>();
        assert_eq!(earlier(&[1, 2, 3, 4]), [3, 2]);
        assert_eq!(earlier(&[1, 2, 3, 3]), [2, 1]);
        assert_eq!(earlier(&[1, 2, 3, 2]), [1]);
    }

    #[tokio::test]
    async fn the_node_that_took_over_outdoes_one_that_went_on_alone() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [lost, heir] = [(0, "z"), (1, "a")].map(|(at, node)| Ledger::new(folders[at].path()).kept_by(node));
        let manifests = (1..=3).map(|version| (release(version).content, Vec::new())).collect();
        let copy = async |from: &Ledger, to: &Ledger| to.adopt("demo", &from.read("demo")?, &manifests).await;
        lost.save("demo", &after(&[1])).await.unwrap();
        copy(&lost, &heir).await.unwrap();
        heir.save("demo", &after(&[1, 3])).await.unwrap();
        for _ in 0..3 {
            lost.save("demo", &after(&[1, 2])).await.unwrap();
        }
        copy(&lost, &heir).await.unwrap();
        copy(&heir, &lost).await.unwrap();
        assert_eq!([lost, heir].map(|ledger| ledger.read("demo").unwrap().current), [3, 3].map(|v| Some(release(v))));
    }

    #[tokio::test]
    async fn a_damaged_or_later_record_is_not_mistaken_for_none() {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Ledger::new(folder.path());
        ledger.save("demo", &after(&[3])).await.unwrap();
        assert_eq!(ledger.read("demo").unwrap().current, Some(release(3)));
        let path = folder.path().join("bundles/demo/record.json");
        let text = fs::read_to_string(&path).unwrap();
        for (changed, cause) in [(text.replace("\"format\":1", "\"format\":2"), "format 2"), (String::new(), "damaged")]
        {
            fs::write(&path, changed).unwrap();
            assert!(ledger.read("demo").unwrap_err().to_string().contains(cause));
        }
    }
}
