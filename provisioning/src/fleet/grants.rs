//! Who has been granted a role, and which nodes are revoked. Servers are told in their settings.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use hibernal_config::{Access, AccessRole, Config, Role};
use serde::{Deserialize, Serialize};

use super::folder::{Fleet, read_json, write_json};

const FILE: &str = "access.json";

/// All of a fleet's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Grants {
    /// By the person's name.
    pub people: BTreeMap<String, Grant>,
    /// The names of the nodes whose daemons have no rights.
    pub revoked_nodes: BTreeSet<String>,
}

/// One person's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    /// The user in their certificates. It is new for each grant, so that an old certificate never works again.
    pub user: String,
    /// What they may do.
    pub role: AccessRole,
    /// The first server of each cluster in which they may.
    pub clusters: BTreeSet<String>,
    /// When their certificates end.
    pub expires: jiff::Timestamp,
}

impl Grants {
    /// Reads them.
    pub fn of(fleet: &Fleet) -> Result<Self> {
        read_json(&fleet.top(FILE))
    }

    /// Changes them, while no other run does.
    pub fn edit<T>(fleet: &Fleet, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (_lock, mut grants) = (fleet.lock()?, Self::of(fleet)?);
        let outcome = change(&mut grants)?;
        write_json(&fleet.top(FILE), &grants).map(|()| outcome)
    }

    /// What `device` is to be told. It has its seed, and need not be in the fleet yet.
    pub fn access(&self, fleet: &Fleet, device: &Config) -> Result<Access> {
        if device.role == Role::Agent || (self.people.is_empty() && self.revoked_nodes.is_empty()) {
            return Ok(Access::default());
        }
        let cluster = fleet.founder(device)?.name;
        let people = self.people.values().filter(|grant| grant.clusters.contains(&cluster));
        let mut nodes = BTreeSet::from([device.name.clone()]);
        if !self.revoked_nodes.is_empty() && device.admits_peers() {
            nodes.extend(fleet.members(device)?.into_iter().map(|member| member.name));
        }
        // RBAC cannot deny, so once a node is revoked the others are listed.
        let is_listed = !nodes.is_disjoint(&self.revoked_nodes);
        Ok(Access {
            people: people.map(|grant| (grant.user.clone(), grant.role)).collect(),
            nodes: is_listed.then(|| nodes.difference(&self.revoked_nodes).cloned().collect()),
        })
    }
}
