//! A node's Lease, and reading and writing them.
//!
//! ```text
//! hibernal-system/hibernald-<node>, labelled hibernal.dev/member
//!   spec.holderIdentity            the term; absent once another node has ended it
//!   spec.leaseDurationSeconds      20, or 1 after a clean stop
//!   spec.renewTime                 for people; no node reads it
//!   hibernal.dev/node              the node's name
//!   hibernal.dev/daemon            which daemon of that name holds it: its installation, a dot, and its boot and disk
//!   hibernal.dev/contested         another daemon of that name asks whether the holder is alive
//!   hibernal.dev/card              a `NodeInfo`, as JSON
//! ```

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use hibernal_api::NAMESPACE;
use hibernal_base::Digest;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use crate::placement::Labels;

const MEMBER: &str = "hibernal.dev/member";
const NODE: &str = "hibernal.dev/node";
const DAEMON: &str = "hibernal.dev/daemon";
const CONTESTED: &str = "hibernal.dev/contested";
const INFO: &str = "hibernal.dev/card";

/// What a node tells the others about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    /// What `spec.nodeSelector` is matched against.
    pub labels: Labels,
    /// The folders that its `file://` URLs may point into.
    pub module_dirs: Vec<PathBuf>,
    /// Whether it can serve the management API.
    pub manages: bool,
    /// Whether it is only a [visitor](crate::Settings::visitor).
    pub visitor: bool,
    /// How to reach it. A lone node does not listen.
    #[serde(rename = "door")]
    pub endpoint: Option<Endpoint>,
}

/// Where a node listens for the others, and how they know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// Its address and port.
    pub address: SocketAddr,
    /// The digest of the certificate that it shows, as a server and as a client.
    pub certificate: Digest,
}

/// One Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeLease {
    pub(crate) node: String,
    /// The resource version that a write replaces. With none, the write creates the Lease.
    pub(crate) version: Option<String>,
    /// A Lease without one is void.
    pub(crate) term: Option<String>,
    pub(crate) holder: String,
    pub(crate) duration: Duration,
    pub(crate) contested: bool,
    pub(crate) info: NodeInfo,
}

impl NodeLease {
    pub(crate) fn void(node: &str, version: Option<String>) -> Self {
        Self { node: node.to_owned(), version, ..Self::default() }
    }

    /// Whether this is the Lease of another node that could end the term of `node`, or be made to wait for it.
    pub(crate) fn accompanies(&self, node: &str, visitor: bool) -> bool {
        self.node != node && self.term.is_some() && (visitor || !self.info.visitor)
    }

    fn read(lease: Lease) -> Option<Self> {
        let (mut notes, spec) = (lease.metadata.annotations?, lease.spec.unwrap_or_default());
        let node = notes.remove(NODE).filter(|node| lease.metadata.name == Some(lease_name(node)))?;
        Some(Self {
            node,
            version: lease.metadata.resource_version,
            term: spec.holder_identity.filter(|term| !term.is_empty()),
            holder: notes.remove(DAEMON).unwrap_or_default(),
            duration: Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into()),
            contested: notes.contains_key(CONTESTED),
            info: notes.get(INFO).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
        })
    }

    fn object(&self) -> Lease {
        let held = self.term.is_some();
        let notes = [
            (NODE, Some(self.node.clone())),
            (DAEMON, held.then(|| self.holder.clone())),
            (CONTESTED, self.contested.then(String::new)),
            (INFO, serde_json::to_string(&self.info).ok().filter(|_| held)),
        ];
        Lease {
            metadata: ObjectMeta {
                name: Some(lease_name(&self.node)),
                resource_version: self.version.clone(),
                labels: Some([(MEMBER.to_owned(), String::new())].into()),
                annotations: Some(notes.into_iter().filter_map(|(key, note)| Some((key.to_owned(), note?))).collect()),
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: self.term.clone(),
                lease_duration_seconds: held.then_some(self.duration.as_secs() as i32),
                renew_time: Some(MicroTime(jiff::Timestamp::now())),
                ..LeaseSpec::default()
            }),
        }
    }
}

/// A node's name need not be fit for a Lease's.
fn lease_name(node: &str) -> String {
    if node.split('.').all(hibernal_base::name::is_label) && node.len() <= 200 {
        format!("hibernald-{node}")
    } else {
        format!("hibernald.{}", Digest::of(node.as_bytes()).hex())
    }
}

/// The members' Leases in the API server.
pub(crate) struct Leases {
    client: Client,
    api: Api<Lease>,
}

impl Leases {
    pub(crate) fn new(client: Client) -> Self {
        Self { api: Api::namespaced(client.clone(), NAMESPACE), client }
    }

    /// Reads the newest state, never a cache's, in the order of the nodes' names. Also gives the datastore's version.
    pub(crate) async fn list(&self) -> kube::Result<(Vec<NodeLease>, Option<u64>)> {
        let leases = self.api.list(&ListParams::default().labels(MEMBER)).await?;
        let version = leases.metadata.resource_version.as_ref().and_then(|version| version.parse().ok());
        let mut leases: Vec<_> = leases.into_iter().filter_map(NodeLease::read).collect();
        leases.sort_by(|a, b| a.node.cmp(&b.node));
        Ok((leases, version))
    }

    /// Writes `lease` unless the Lease has changed since it was read.
    pub(crate) async fn write(&self, lease: &NodeLease) -> kube::Result<()> {
        let (object, params) = (lease.object(), PostParams::default());
        if lease.version.is_some() {
            return self.api.replace(&lease_name(&lease.node), &params, &object).await.map(drop);
        }
        match self.api.create(&params, &object).await {
            Err(error) if code(&error) == Some(404) => {
                let metadata = ObjectMeta { name: Some(NAMESPACE.into()), ..ObjectMeta::default() };
                let namespace = Namespace { metadata, ..Namespace::default() };
                match Api::all(self.client.clone()).create(&params, &namespace).await {
                    Err(error) if code(&error) != Some(409) => Err(error),
                    _ => self.api.create(&params, &object).await.map(drop),
                }
            }
            created => created.map(drop),
        }
    }

    /// Deletes `lease` unless the Lease has changed since it was read.
    pub(crate) async fn delete(&self, lease: &NodeLease) -> kube::Result<()> {
        let unchanged = Preconditions { resource_version: lease.version.clone(), uid: None };
        self.api.delete(&lease_name(&lease.node), &DeleteParams::default().preconditions(unchanged)).await.map(drop)
    }
}

/// The HTTP status with which the API server refused.
pub(crate) fn code(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_reads_as_it_was_written_whatever_the_node_is_called() {
        let endpoint = Endpoint { address: "[fd00::1]:9481".parse().unwrap(), certificate: Digest::of(b"") };
        let info = NodeInfo { endpoint: Some(endpoint), module_dirs: vec!["/a b".into()], ..NodeInfo::default() };
        let mut names = std::collections::BTreeSet::new();
        for node in ["shed", "Shed", "a.b", "a..b", "../x", "", &"a.".repeat(126)] {
            let void = NodeLease::void(node, Some("7".into()));
            let (term, holder, duration) = (Some("t".into()), "h".into(), Duration::from_secs(20));
            let held = NodeLease { term, holder, duration, contested: true, info: info.clone(), ..void.clone() };
            for lease in [void, held] {
                assert_eq!(NodeLease::read(lease.object()), Some(lease));
            }
            let name = lease_name(node);
            assert!(name.len() <= 253 && !name.contains(['/', 'S']) && !name.contains("..") && names.insert(name));
        }
    }

    #[test]
    fn a_node_of_the_first_release_is_understood() {
        let json =
            format!(r#"{{"manages":true,"door":{{"address":"192.0.2.1:9481","certificate":"{}"}}}}"#, Digest::of(b""));
        let info: NodeInfo = serde_json::from_str(&json).unwrap();
        assert!(info.manages && info.endpoint.is_some_and(|endpoint| endpoint.address.port() == 9481));
    }
}
