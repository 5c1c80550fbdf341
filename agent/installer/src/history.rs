//! What is installed, and the journal of the change that is under way.
//!
//! ```text
//! <data-dir>/bundles/<name>/record.json         format 1: a `Record`, replaced atomically at each step
//! <data-dir>/bundles/<name>/<content id>.json   the manifests of a release that the record names
//! <data-dir>/record-copies/<name>.json          the record again, written first, from which a damaged one is mended
//! ```

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hibernal_base::Digest;
use hibernal_bundle::{Manifest, check_name};
use hibernal_modules::Bundled;
use hibernal_modules::disk::{blocking, read_json, write_json};

use crate::Error;
use crate::record::{FORMAT, Record, Release, Revision};

const RECORD: &str = "record.json";

/// The records on disk.
#[derive(Clone)]
pub struct History {
    folder: PathBuf,
    node: String,
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl History {
    /// The records in `data_dir`, as `node` keeps them.
    pub fn new(data_dir: &Path, node: &str) -> Self {
        Self { folder: data_dir.join("bundles"), node: node.into(), writing: Arc::default() }
    }

    pub(crate) fn node(&self) -> &str {
        &self.node
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| check_name(name).is_ok()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// What tells the module store which modules the bundles need.
    pub fn bundled(&self) -> Bundled {
        let this = self.clone();
        Box::new(move || {
            let mut needed = HashSet::new();
            for name in this.names() {
                let record = this.read(&name).map_err(|error| hibernal_modules::Error::Invalid(error.to_string()))?;
                needed.extend(record.releases().flat_map(|release| &release.modules));
            }
            Ok(needed)
        })
    }

    /// A name that was never installed has an empty record. A record of which no copy can be read is an error, never
    /// an empty one, which would let old versions back in.
    pub(crate) fn read(&self, name: &str) -> Result<Record, Error> {
        check_name(name)?;
        let path = self.record_path(name);
        // Deleting a bundle's folder forgets it.
        let copy = if self.folder.join(name).exists() { read_json::<Record>(&self.copy_path(name)) } else { Ok(None) };
        let record = match (read_json::<Record>(&path), copy) {
            (Ok(Some(record)), Ok(Some(copy))) => Some(Record { highest: record.highest.max(copy.highest), ..record }),
            (Ok(Some(record)), _) | (_, Ok(Some(record))) => Some(record),
            (Err(error), _) | (_, Err(error)) => return Err(error.into()),
            (Ok(None), Ok(None)) => None,
        };
        match record {
            Some(record) if record.format != FORMAT => Err(Error::Invalid(format!(
                "{} has format {}, which a later hibernald wrote; run that one",
                path.display(),
                record.format
            ))),
            record => Ok(record.unwrap_or_default()),
        }
    }

    /// Writes the record again unless its two copies agree. The first release wrote only one.
    pub(crate) async fn mend(&self, name: &str) -> Result<(), Error> {
        let _turn = self.writing.lock().await;
        let (record, paths) = (self.load(name).await?, [self.copy_path(name), self.record_path(name)]);
        let [copy, original] = blocking(move || paths.map(|path| fs::read(path).ok())).await;
        if copy == original { Ok(()) } else { self.write_copies(name, &record).await }
    }

    async fn write_copies(&self, name: &str, record: &Record) -> Result<(), Error> {
        for path in [self.copy_path(name), self.record_path(name)] {
            write_json(path, record).await?;
        }
        Ok(())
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
        // The other node may never have heard of a version that was installed here.
        let highest = record.highest.max(self.read(name).ok().and_then(|own| own.highest));
        self.replace(name, &Record { highest, ..record.clone() }).await
    }

    /// Writes the record, and then deletes the manifests that it no longer names.
    async fn replace(&self, name: &str, record: &Record) -> Result<(), Error> {
        let mut keep: Vec<_> = record.releases().map(|release| self.manifests_path(name, release)).collect();
        let folder = self.folder.join(name);
        keep.push(folder.join(RECORD));
        self.write_copies(name, record).await?;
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

    fn copy_path(&self, name: &str) -> PathBuf {
        self.folder.with_file_name("record-copies").join(format!("{name}.json"))
    }

    pub(crate) fn manifests_path(&self, name: &str, release: &Release) -> PathBuf {
        self.folder.join(name).join(format!("{}.json", release.content.hex()))
    }

    pub(crate) async fn manifests(&self, name: &str, release: &Release) -> Result<Vec<Manifest>, Error> {
        let path = self.manifests_path(name, release);
        blocking(move || read_json(&path)?.ok_or_else(|| Error::Invalid(format!("{} is missing", path.display()))))
            .await
    }

    /// Those of the installed release, or none.
    pub(crate) async fn installed(&self, name: &str, record: &Record) -> Result<Vec<Manifest>, Error> {
        let Some(current) = &record.current else { return Ok(Vec::new()) };
        self.manifests(name, current).await
    }

    pub(crate) async fn save_manifests(
        &self,
        name: &str,
        release: &Release,
        manifests: &[Manifest],
    ) -> Result<(), Error> {
        Ok(write_json(self.manifests_path(name, release), &manifests).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Route;
    use crate::record::tests::{after, release};

    #[tokio::test]
    async fn the_node_that_took_over_outdoes_one_that_went_on_alone() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [lost, heir] = [(0, "z"), (1, "a")].map(|(at, node)| History::new(folders[at].path(), node));
        let manifests = (1..=3).map(|version| (release(version).content, Vec::new())).collect();
        let copy = async |from: &History, to: &History| to.adopt("demo", &from.read("demo")?, &manifests).await;
        lost.save("demo", &after(&[1])).await.unwrap();
        copy(&lost, &heir).await.unwrap();
        heir.save("demo", &after(&[1, 3])).await.unwrap();
        for _ in 0..3 {
            lost.save("demo", &after(&[1, 2])).await.unwrap();
        }
        copy(&lost, &heir).await.unwrap();
        copy(&heir, &lost).await.unwrap();
        assert_eq!([lost, heir].map(|history| history.read("demo").unwrap().current), [3, 3].map(|v| Some(release(v))));
    }

    #[tokio::test]
    async fn a_damaged_or_later_record_is_not_mistaken_for_none() {
        let folder = tempfile::tempdir().unwrap();
        let history = History::new(folder.path(), "a");
        history.save("demo", &after(&[3])).await.unwrap();
        assert_eq!(history.read("demo").unwrap().current, Some(release(3)));
        let path = folder.path().join("bundles/demo/record.json");
        let text = fs::read_to_string(&path).unwrap();
        for (changed, cause) in [(text.replace("\"format\":1", "\"format\":2"), "format 2"), (String::new(), "damaged")]
        {
            [&path, &history.copy_path("demo")].iter().for_each(|path| fs::write(path, &changed).unwrap());
            assert!(history.read("demo").unwrap_err().to_string().contains(cause));
        }
    }

    #[tokio::test]
    async fn either_copy_mends_the_other_and_no_replay_is_allowed() {
        let folder = tempfile::tempdir().unwrap();
        let history = History::new(folder.path(), "a");
        history.save("demo", &after(&[2, 5, 2])).await.unwrap();
        for path in [history.record_path("demo"), history.copy_path("demo"), history.record_path("demo")] {
            fs::write(path, [0; 300]).unwrap();
            let admits = |version| history.read("demo").unwrap().admit("demo", &release(version), &Route::Sideload);
            assert!(admits(5).is_err() && admits(6).is_ok());
            history.mend("demo").await.unwrap();
        }
    }

    #[tokio::test]
    async fn adopting_a_record_never_lowers_the_highest_version() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [own, other] = [(0, "a"), (1, "z")].map(|(at, node)| History::new(folders[at].path(), node));
        own.save("demo", &after(&[1, 5])).await.unwrap();
        other.save("demo", &after(&[1])).await.unwrap();
        own.adopt("demo", &other.read("demo").unwrap(), &[(release(1).content, Vec::new())].into()).await.unwrap();
        let record = own.read("demo").unwrap();
        assert_eq!((record.current, record.highest), (Some(release(1)), Some(5)));
    }
}
