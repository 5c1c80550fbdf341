//! Every operator in the cluster, and which node has it.
//!
//! A node runs an operator only while the operator's status names the node and its present term. `claims.rs` gets it
//! there, and `standby.rs` has the code ready for those that other nodes run.

pub mod claims;
pub mod standby;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::{OperatorId, Reason, WasmOperatorStatus};
use hibernal_cluster::placement::{self, Holder};
use hibernal_cluster::{View, now};
use hibernal_runner::Desired;
use parking_lot::Mutex;
use tokio::sync::Notify;
use url::Url;

/// One `WasmOperator` as the watch last showed it.
struct Entry {
    id: OperatorId,
    version: String,
    desired: Arc<Desired>,
    /// Its module's path, if that is a `file://` URL.
    file: Option<PathBuf>,
    node: Option<String>,
    term: Option<String>,
    /// When the watch first showed this node and term.
    owned_since: Duration,
    nominee: Option<String>,
    /// The digest of its module, if its present spec runs.
    running: Option<String>,
    /// Whether its status says that its present spec fits no node.
    unschedulable: bool,
    /// When this node stopped it in order to give it up. It does not start here again until that is done.
    stopped_at: Option<Duration>,
    attempt: Attempt,
}

/// This node's last try to change the present version of an entry's status.
#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    None,
    Failed(Duration),
    /// So there is a newer version, which the watch must bring.
    Answered(Duration),
}

impl Entry {
    fn is_held_here(&self, view: &View) -> bool {
        self.node.as_ref() == Some(&view.me().name) && self.term.as_ref() == Some(&view.me().term)
    }

    fn for_placement(&self, view: &View) -> placement::Operator<'_> {
        let place = |name: &String| view.members.iter().position(|member| member.name == *name);
        let mut nominee = self.nominee.as_ref().and_then(place);
        let holder = match self.node.as_ref().map(|node| (node, place(node))) {
            None => Holder::Nobody,
            Some((_, Some(at))) if self.term.as_ref() == Some(&view.members[at].term) => Holder::Node(at),
            // An earlier version of the daemon wrote no term. The node keeps the operator, and claims it anew.
            Some((_, Some(at))) if self.term.is_none() && at != view.own => Holder::Node(at),
            Some((_, Some(at))) if at == view.own => {
                nominee = nominee.or(self.term.is_none().then_some(at));
                Holder::Nobody
            }
            // A term that began after the Leases were read is not among them either.
            Some((node, at)) if (at.is_some() || view.departed.contains(node)) && view.as_of > self.owned_since => {
                Holder::Nobody
            }
            Some(_) => Holder::Stranger,
        };
        let (spec, file) = (&self.desired.spec, self.file.as_deref());
        placement::Operator { selector: &spec.node_selector, file, suspended: spec.suspend, holder, nominee }
    }
}

/// The entries, by `namespace/name`.
#[derive(Default)]
pub struct Placements {
    entries: Mutex<BTreeMap<String, Entry>>,
    /// The [`standby::need`]s that this node has met.
    prepared: Mutex<HashSet<String>>,
    /// Wakes `claims`.
    changed: Notify,
    /// Wakes `standby`.
    started: Notify,
}

impl Placements {
    /// Notes a resource, and returns whether this node is to run it.
    pub fn observe(
        &self,
        id: &OperatorId,
        version: String,
        desired: Arc<Desired>,
        status: &WasmOperatorStatus,
        view: &View,
    ) -> bool {
        let (mut entries, key) = (self.entries.lock(), id.to_string());
        let old = entries.remove(&key).filter(|old| old.id == *id);
        let same_owner = old.as_ref().filter(|old| (&old.node, &old.term) == (&status.node, &status.lease));
        let ready = status.ready().filter(|ready| ready.observed_generation == desired.generation);
        let url = desired.spec.module.url.as_deref().and_then(|url| Url::parse(url).ok());
        let mut entry = Entry {
            id: id.clone(),
            file: url.filter(|url| url.scheme() == "file").and_then(|url| url.to_file_path().ok()),
            node: status.node.clone(),
            term: status.lease.clone(),
            owned_since: same_owner.map_or_else(now, |old| old.owned_since),
            nominee: status.nominated_node.clone(),
            running: status.module_digest.clone().filter(|_| ready.is_some_and(|ready| ready.status == "True")),
            unschedulable: ready.is_some_and(|ready| Reason::Unschedulable.is(&ready.reason)),
            stopped_at: same_owner.and_then(|old| old.stopped_at),
            attempt: Attempt::None,
            version,
            desired,
        };
        let held = entry.is_held_here(view);
        if held && !view.me().for_placement().matches(&entry.desired.spec.node_selector) {
            entry.stopped_at.get_or_insert_with(now);
        }
        let runs = held && entry.stopped_at.is_none();
        if !held && entry.running.is_some() {
            self.started.notify_one();
        }
        entries.insert(key, entry);
        self.changed.notify_one();
        runs
    }

    /// Forgets a resource that is gone.
    pub fn remove(&self, key: &str) {
        self.entries.lock().remove(key);
        self.changed.notify_one();
    }

    /// The keys of the resources whose uids are not among these.
    pub fn absent_from(&self, uids: &HashSet<String>) -> Vec<String> {
        self.entries
            .lock()
            .iter()
            .filter(|(_, entry)| !uids.contains(&entry.id.uid))
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub fn uid_of(&self, key: &str) -> Option<String> {
        Some(self.entries.lock().get(key)?.id.uid.clone())
    }

    /// The node that an operator's status names.
    pub fn node_of(&self, key: &str) -> Option<String> {
        self.entries.lock().get(key)?.node.clone()
    }
}
