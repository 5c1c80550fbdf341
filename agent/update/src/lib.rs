//! When a node switches to a staged operating system, and what it tells the cluster.
//!
//! `hibernal-installer` brings an update in, and the appliance's privileged steps write, switch and judge it. This
//! crate gets code for the operators, waits for the node's turn, and keeps the node's Device up to date. All that it
//! must remember over a restart is in the Lease and in those steps' report.

mod cluster;
mod code;
pub mod rollout;
mod status;
mod updater;

pub use updater::{Settings, Updater};
