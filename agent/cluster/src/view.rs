//! The cluster as one node has read it.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{NodeInfo, Tenure, placement};

/// A node whose term has not been ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// What the status of its operators says under `lease`.
    pub term: String,
    /// False once it has said that it stops, or has been silent for [`LEASE`].
    pub available: bool,
    /// What it says of itself.
    pub info: NodeInfo,
}

impl Member {
    /// What placement needs of it.
    pub fn for_placement(&self) -> placement::Node<'_> {
        let NodeInfo { labels, module_dirs, visitor, .. } = &self.info;
        placement::Node { labels, module_dirs, available: self.available, visitor: *visitor }
    }
}

/// The cluster as this node last read it.
#[derive(Clone, Debug)]
pub struct View {
    /// This node's present tenure.
    pub tenure: Tenure,
    /// Every member, in the order of their names.
    pub members: Vec<Member>,
    /// This node's place among them.
    pub own: usize,
    /// The nodes whose last term has been ended.
    pub departed: BTreeSet<String>,
    /// By [`now`], a moment before the Leases were read.
    pub as_of: Duration,
}

impl View {
    /// This node.
    pub fn me(&self) -> &Member {
        &self.members[self.own]
    }

    /// The other members that this node works with, which leaves out visitors.
    pub fn peers(&self) -> impl Iterator<Item = &Member> {
        let me = self.me();
        self.members.iter().filter(|member| member.name != me.name && !member.info.visitor && !me.info.visitor)
    }

    /// The member of this name.
    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }
}
