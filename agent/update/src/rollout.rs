//! Whose turn it is. Pure: each node decides alone, from the Lease and the Devices, read in that order.
//!
//! The Lease never expires. A node that restarts into an update and does not come back has failed, and a failure
//! halts the rollout.

use std::fmt;

use hibernal_bundle::os::Version;

/// Where a node's update stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Nothing is ready to be switched to.
    Unready,
    /// A system is staged, and the operators have code for it.
    Ready {
        /// Its version.
        version: Version,
        /// Its Kubernetes.
        kubernetes: Version,
        /// Whether the time of day allows a restart.
        in_window: bool,
    },
    /// From the switch until its verdict.
    Switching,
}

/// What a Device says.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Whether it runs an API server.
    pub server: bool,
    /// The Kubernetes that it runs, once it has reported.
    pub kubernetes: Option<Version>,
    /// The version that it has rolled back, unless an administrator has said to go on.
    pub failed: Option<Version>,
}

/// What a node does next. It must first have published its status: whoever takes the Lease next reads that.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Nothing.
    Rest,
    /// Nothing, until this has changed.
    Wait(Obstacle),
    /// Take the Lease, if it is still as it was read, and then look again.
    Acquire,
    /// Give the Lease up.
    Release,
    /// Restart into the staged system.
    Switch,
}

/// Why a node that is ready does not switch.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// The version has failed on this node.
    FailedOn(String),
    /// The maintenance window is closed.
    Window,
    /// This server's Kubernetes would be too far behind.
    Server(String),
    /// This node has the Lease.
    TurnOf(String),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FailedOn(node) => write!(f, "it failed on {node}; `hibernal os resume` goes on all the same"),
            Self::Window => write!(f, "waiting for the maintenance window"),
            Self::Server(node) => write!(f, "waiting for the server {node} to get a newer Kubernetes"),
            Self::TurnOf(node) => write!(f, "waiting for {node} to finish its update"),
        }
    }
}

/// The next step of the node `me`. `nodes` may include it.
pub fn decide(me: &Node, stage: Stage, holder: Option<&str>, nodes: &[Node]) -> Step {
    let holding = holder == Some(&me.name);
    let (version, kubernetes, in_window) = match stage {
        Stage::Ready { version, kubernetes, in_window } => (version, kubernetes, in_window),
        Stage::Unready if holding => return Step::Release,
        Stage::Unready | Stage::Switching => return Step::Rest,
    };
    // A node's own failure does not stop it: somebody has sent it that version again.
    let others = || nodes.iter().filter(|node| node.name != me.name);
    // Kubernetes lets servers differ by one minor version, and no agent be newer than a server.
    let lead = u32::from(me.server);
    let lags = |theirs: Version| (theirs.0, theirs.1.saturating_add(lead)) < kubernetes.minor();
    let obstacle = if let Some(node) = others().find(|node| node.failed == Some(version)) {
        Some(Obstacle::FailedOn(node.name.clone()))
    } else if !in_window {
        Some(Obstacle::Window)
    } else if let Some(node) = others().find(|node| node.server && node.kubernetes.is_some_and(lags)) {
        Some(Obstacle::Server(node.name.clone()))
    } else {
        // Deleting a lost node's Device frees its Lease.
        others().find(|node| holder == Some(&node.name)).map(|node| Obstacle::TurnOf(node.name.clone()))
    };
    match (obstacle, holding) {
        (None, true) => Step::Switch,
        (None, false) => Step::Acquire,
        (Some(_), true) => Step::Release,
        (Some(obstacle), false) => Step::Wait(obstacle),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW: Version = Version(2, 0, 0);
    const KUBERNETES: [Version; 2] = [Version(1, 34, 3), Version(1, 35, 0)];

    /// How far a node has come in one round of its loop. Others act between any two of these.
    #[derive(Clone)]
    enum Round {
        Begun,
        Published(Stage),
        HasLease(Stage, (Option<String>, u32)),
        Decided(Step, u32),
    }

    struct Simulated {
        truth: Node,
        staged: bool,
        switching: bool,
        doomed: bool,
        window: bool,
        round: Round,
    }

    fn node(name: &str, server: bool) -> Node {
        Node { name: name.into(), server, kubernetes: Some(KUBERNETES[0]), failed: None }
    }

    #[test]
    fn in_any_interleaving_one_node_switches_at_a_time_and_none_after_a_failure() {
        let (mut finished, mut halted) = (0, 0);
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (count, servers, kubernetes) = (rng.usize(1..6), rng.usize(1..4), KUBERNETES[rng.usize(..2)]);
            let mut devices: Vec<_> = (0..count).map(|n| node(&format!("n{n}"), n < servers)).collect();
            let simulate = |truth: &Node| {
                let (truth, doomed) = (truth.clone(), rng.u8(..6) == 0);
                Simulated { truth, staged: true, switching: false, doomed, window: true, round: Round::Begun }
            };
            let mut nodes: Vec<_> = devices.iter().map(simulate).collect();
            let mut lease: (Option<String>, u32) = (None, 0);
            for tick in 0..3000 {
                let (n, troubled) = (rng.usize(..count), tick < 1000);
                let busy = nodes.iter().any(|node| node.switching || node.truth.failed.is_some());
                let behind = nodes.iter().any(|node| node.truth.server && node.truth.kubernetes < Some(kubernetes));
                let me = &mut nodes[n];
                me.window = !troubled || rng.bool();
                if troubled && rng.u8(..10) == 0 {
                    // The daemon restarts.
                    me.round = Round::Begun;
                }
                if me.switching && rng.u8(..10) == 0 {
                    (me.switching, me.staged) = (false, false);
                    if me.doomed { me.truth.failed = Some(NEW) } else { me.truth.kubernetes = Some(kubernetes) }
                }
                me.round = match me.round.clone() {
                    Round::Begun => {
                        devices[n] = me.truth.clone();
                        Round::Published(match (me.switching, me.staged) {
                            (true, _) => Stage::Switching,
                            (_, true) => Stage::Ready { version: NEW, kubernetes, in_window: me.window },
                            _ => Stage::Unready,
                        })
                    }
                    Round::Published(stage) => Round::HasLease(stage, lease.clone()),
                    Round::HasLease(stage, (holder, revision)) => {
                        let step = decide(&me.truth, stage, holder.as_deref(), &devices);
                        assert!(step != Step::Switch || matches!(stage, Stage::Ready { in_window: true, .. }));
                        Round::Decided(step, revision)
                    }
                    Round::Decided(step, revision) => {
                        match step {
                            Step::Acquire if revision == lease.1 => lease = (Some(me.truth.name.clone()), revision + 1),
                            Step::Release if revision == lease.1 => lease = (None, revision + 1),
                            Step::Switch => {
                                assert!(!busy, "seed {seed}: a second switch, or one after a failure");
                                assert!(me.truth.server || !behind, "seed {seed}: an agent is ahead of a server");
                                me.switching = true;
                            }
                            _ => {}
                        }
                        Round::Begun
                    }
                };
            }
            assert_eq!(lease.0, None, "seed {seed}");
            if nodes.iter().any(|node| node.doomed) {
                assert_eq!(devices.iter().filter(|device| device.failed.is_some()).count(), 1, "seed {seed}");
                halted += 1;
            } else {
                assert!(nodes.iter().all(|node| !node.staged), "seed {seed}: the rollout is stuck");
                finished += 1;
            }
        }
        assert!(finished > 100 && halted > 100);
    }

    #[test]
    fn a_lost_node_holds_the_others_up_until_its_device_is_deleted() {
        let ready = Stage::Ready { version: NEW, kubernetes: KUBERNETES[0], in_window: true };
        let (me, lost) = (node("me", true), node("lost", false));
        assert_eq!(decide(&me, ready, Some("lost"), &[lost]), Step::Wait(Obstacle::TurnOf("lost".into())));
        assert_eq!(decide(&me, ready, Some("lost"), &[]), Step::Acquire);
    }

    #[test]
    fn a_failure_halts_only_that_version_and_only_elsewhere() {
        let failed = [Node { failed: Some(NEW), ..node("first", true) }];
        let ready = |version| Stage::Ready { version, kubernetes: KUBERNETES[0], in_window: true };
        let me = node("me", true);
        assert_eq!(decide(&me, ready(NEW), None, &failed), Step::Wait(Obstacle::FailedOn("first".into())));
        assert_eq!(decide(&me, ready(Version(2, 0, 1)), None, &failed), Step::Acquire);
        assert_eq!(decide(&failed[0], ready(NEW), None, &failed), Step::Acquire);
    }
}
