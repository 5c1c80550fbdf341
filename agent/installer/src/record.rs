//! All that a device knows about one bundle name, as `record.json` has it in format 1.

use std::collections::BTreeSet;

use hibernal_api::manage::Outcome;
use hibernal_apply::Snapshot;
use hibernal_base::Digest;
use hibernal_bundle::{Contents, Manifest};
use serde::{Deserialize, Serialize};

use crate::{Caller, Error};

pub(crate) const FORMAT: u32 = 1;

/// How many versions before the installed one can be rolled back to.
const HISTORY: usize = 2;

/// One version of a bundle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Release {
    pub(crate) version: u64,
    pub(crate) content: Digest,
    /// The modules that it brought or that its manifests name.
    pub(crate) modules: BTreeSet<Digest>,
    /// The names of the container images that it brought.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) images: BTreeSet<String>,
    /// Whether the device has filled its values into the manifests, so that it alone can apply them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) filled: bool,
}

impl Release {
    pub(crate) fn of(Contents { index, manifests, .. }: &Contents) -> Self {
        let operators = manifests.iter().filter(|manifest| manifest.is_operator());
        let named =
            operators.filter_map(|operator| operator.value()["spec"]["module"]["digest"].as_str()?.parse().ok());
        let modules = index.modules.iter().map(|module| module.digest).chain(named).collect();
        let images = index.images.iter().flat_map(|image| image.names.clone()).collect();
        Self { version: index.version, content: index.content_id(), modules, images, filled: !index.values.is_empty() }
    }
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
    /// What the outcome adds if the change holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) note: Option<String>,
}

impl Pending {
    pub(crate) fn new(route: Route, release: Release, step: Step) -> Self {
        Self { route, release, step, interruptions: 0, note: None }
    }

    /// The caller who applies the objects, unless the device does.
    pub(crate) fn pusher(&self) -> Option<&Caller> {
        self.route.caller().filter(|_| matches!(self.route, Route::Push(_)) && !self.release.filled)
    }
}

/// What is left to do. Each step can be repeated from its beginning.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Step {
    /// Apply the release and see its programs work. `dropped` is what only the version before it has.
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
    pub(crate) fn next(self, node: &str) -> Self {
        match self.node == node {
            true => Self { step: self.step.saturating_add(1), ..self },
            false => Self { turn: self.turn.saturating_add(1), step: 0, node: node.to_owned() },
        }
    }
}

/// All that a device knows about one bundle name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) format: u32,
    #[serde(default)]
    pub(crate) revision: Revision,
    pub(crate) current: Option<Release>,
    /// Newest first.
    pub(crate) earlier: Vec<Release>,
    /// The highest version that was ever installed. It outlives rollbacks and removal.
    pub(crate) highest: Option<u64>,
    /// The version that was installed when the bundle was removed.
    pub(crate) removed: Option<u64>,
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
        self.removed = self.current.take().map(|current| current.version).or(self.removed);
        self.earlier.clear();
    }

    /// The releases whose manifests and modules must stay.
    pub(crate) fn releases(&self) -> impl Iterator<Item = &Release> {
        self.current.iter().chain(&self.earlier).chain(self.pending.iter().map(|pending| &pending.release))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn release(version: u64) -> Release {
        let (modules, images, filled) = Default::default();
        Release { version, content: Digest::of(&version.to_le_bytes()), modules, images, filled }
    }

    pub(crate) fn after(versions: &[u64]) -> Record {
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
}
