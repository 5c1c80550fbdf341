//! The rules of membership. Pure: they see Leases and the time, and say what to write.
//!
//! A node holds its Lease for a *term*, and an operator's status names the term of the node that claimed it. Another
//! node may claim the operator only once that term is over, and ends a term only by writing over a Lease that it has
//! seen unchanged for [`LEASE`] and [`IN_FLIGHT`]. The holder stops writing [`LEASE`] after it *sent* its last renewal.
//! Each side measures on its own clock.
//!
//! A lone node renews nothing. It may write for [`LEASE`] after it has *read* that there is no other Lease, and a
//! newcomer starts to count only once its own is written.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::lease::{NodeInfo, NodeLease};
use crate::permit::{Permit, Tenure};

/// For how long a renewal lets a node's operators write.
pub const LEASE: Duration = Duration::from_secs(20);
/// The further wait for requests that were sent in time and have not landed.
pub const IN_FLIGHT: Duration = Duration::from_secs(15);

/// One node's side of the rules.
pub(crate) struct LeaseHolder {
    node: String,
    /// Tells this daemon, across restarts, from another that was given the same name, even on a copy of its disk.
    holder: String,
    term: String,
    /// Whether this process has held the Lease. Until it has, it takes it from whoever had the name before.
    has_held: bool,
    /// For each node, the version of its Lease, if it has one, and since when that has been seen.
    unchanged: BTreeMap<String, (Option<String>, Duration)>,
}

/// What to do about the Leases as they were read.
#[derive(Debug)]
pub(crate) enum Verdict {
    Hold(Box<Hold>),
    /// Another daemon has this node's name. Writing the lease asks whether that one is still there.
    Displaced(Option<Box<NodeLease>>),
}

/// How to keep this node's own Lease.
#[derive(Debug)]
pub(crate) struct Hold {
    pub(crate) lease: NodeLease,
    pub(crate) write: Write,
    pub(crate) alone: bool,
    /// The Lease was absent or void, so the others may not have known of this node.
    arriving: bool,
}

/// Whether to write this node's own Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Write {
    No,
    /// A lone node goes on if this fails, as it does on a full disk.
    Try,
    Must,
}

/// What to do about other nodes' Leases.
#[derive(Debug, Default)]
pub(crate) struct Cleanup {
    /// Void Leases to write, each of which ends a term.
    pub(crate) end: Vec<NodeLease>,
    /// Void Leases that no operator refers to any more.
    pub(crate) delete: Vec<NodeLease>,
    /// When the next term can be ended, unless its Lease is renewed.
    pub(crate) next: Option<Duration>,
}

impl LeaseHolder {
    /// `holder` is what a clone has too, a dot, and what it has not.
    pub(crate) fn new(node: String, holder: String) -> Self {
        Self { node, term: installation(&holder).into(), holder, has_held: false, unchanged: BTreeMap::new() }
    }

    pub(crate) fn holds(&self, lease: &NodeLease) -> bool {
        lease.holder == self.holder
    }

    /// Whether another daemon of what seems the same installation holds `lease`.
    pub(crate) fn is_clone(&self, lease: &NodeLease) -> bool {
        !self.holds(lease) && installation(&lease.holder) == installation(&self.holder)
    }

    /// Ends the tenure, and goes on as a process that has just started: the datastore no longer has what it wrote.
    pub(crate) fn start_over(&mut self, permit: &mut Permit) {
        permit.revoke();
        self.has_held = false;
    }

    /// For how long a node's Lease has been seen unchanged.
    pub(crate) fn silence(&self, node: &str, now: Duration) -> Duration {
        self.unchanged.get(node).map_or(Duration::ZERO, |(_, since)| now.saturating_sub(*since))
    }

    /// Takes in `leases`, which have just arrived. `named` are the nodes that operators' status names.
    pub(crate) fn judge(
        &mut self,
        leases: &[NodeLease],
        named: &BTreeSet<String>,
        info: NodeInfo,
        permit: &mut Permit,
        now: Duration,
    ) -> Verdict {
        let mut versions: BTreeMap<_, _> = named.iter().map(|node| (node, None)).collect();
        versions.extend(leases.iter().map(|lease| (&lease.node, lease.version.clone())));
        self.unchanged.retain(|node, (seen, _)| versions.get(node) == Some(seen));
        for (node, version) in versions {
            self.unchanged.entry(node.clone()).or_insert((version, now));
        }

        let own = leases.iter().find(|lease| lease.node == self.node);
        let alone = !leases.iter().any(|lease| lease.accompanies(&self.node, info.visitor));
        let abandoned = self.silence(&self.node, now) >= LEASE + IN_FLIGHT;
        let term = match own {
            // Someone deleted it, or the datastore is new. No node can have ended the term.
            None if alone || permit.may_write(now) => self.term.clone(),
            None | Some(NodeLease { term: None, .. }) => format!("{:016x}", fastrand::u64(..)),
            Some(NodeLease { term: Some(term), holder, contested, .. })
                if *holder == self.holder || !self.has_held || (*contested && abandoned) =>
            {
                term.clone()
            }
            Some(lease) => {
                permit.revoke();
                return Verdict::Displaced(abandoned.then(|| Box::new(NodeLease { contested: true, ..lease.clone() })));
            }
        };
        if term != self.term {
            permit.revoke();
        }
        if !alone {
            permit.accompany(now + LEASE);
        }
        let lease = NodeLease {
            node: self.node.clone(),
            version: own.and_then(|own| own.version.clone()),
            term: Some(term),
            holder: self.holder.clone(),
            duration: LEASE,
            contested: false,
            info,
        };
        let write = match own {
            _ if !alone => Write::Must,
            Some(own) if own.term.is_none() => Write::Must,
            Some(own) if *own == lease => Write::No,
            _ => Write::Try,
        };
        let arriving = own.is_none_or(|own| own.term.is_none());
        Verdict::Hold(Box::new(Hold { lease, write, alone, arriving }))
    }

    /// Extends the permit, once `hold` has been acted on. The round `began` before the Leases were read, and `stored`
    /// says whether the datastore now has the lease.
    pub(crate) fn confirm(
        &mut self,
        hold: &Hold,
        stored: bool,
        permit: &mut Permit,
        began: Duration,
        now: Duration,
    ) -> Tenure {
        // Silence counts only while the others could see this node, and it could see them. So nobody is dropped for
        // an outage of the API server.
        if hold.arriving || !permit.may_write(now) {
            self.unchanged.values_mut().for_each(|(_, since)| *since = now);
        }
        self.has_held |= stored;
        self.term = hold.lease.term.clone().unwrap_or_default();
        permit.extend(now, began + LEASE, hold.alone)
    }

    /// What to do after [`Self::confirm`]. `named` is absent until the operators have been read.
    pub(crate) fn cleanup(&self, leases: &[NodeLease], named: Option<&BTreeSet<String>>, now: Duration) -> Cleanup {
        let mut cleanup = Cleanup::default();
        let overdue = |node: &str, lease| node != self.node && self.silence(node, now) >= lease + IN_FLIGHT;
        for lease in leases {
            match lease.term {
                Some(_) if overdue(&lease.node, lease.duration) => {
                    cleanup.end.push(NodeLease::void(&lease.node, lease.version.clone()));
                }
                Some(_) if lease.node != self.node => {
                    let due = now + lease.duration + IN_FLIGHT - self.silence(&lease.node, now);
                    cleanup.next = Some(cleanup.next.map_or(due, |next| next.min(due)));
                }
                None if overdue(&lease.node, LEASE) && named.is_some_and(|named| !named.contains(&lease.node)) => {
                    cleanup.delete.push(lease.clone());
                }
                _ => {}
            }
        }
        let leaseless = named.into_iter().flatten().filter(|node| leases.iter().all(|lease| lease.node != **node));
        cleanup.end.extend(leaseless.filter(|node| overdue(node, LEASE)).map(|node| NodeLease::void(node, None)));
        cleanup
    }
}

fn installation(holder: &str) -> &str {
    holder.split_once('.').map_or(holder, |(installation, _)| installation)
}

#[cfg(test)]
mod tests;
