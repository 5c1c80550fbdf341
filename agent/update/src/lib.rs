//! When a node switches to a staged operating system, and what it tells the cluster.
//!
//! `hibernal-delivery` brings an update in, and the appliance's privileged steps write, switch and judge it. This
//! crate gets code for the operators, waits for the node's turn, and keeps the node's Device up to date. All that it
//! must remember over a restart is in the Lease and in those steps' report.

mod cluster;
mod code;
pub mod rollout;
mod status;
mod updater;

use std::path::PathBuf;
use std::sync::Arc;

use hibernal_delivery::Delivery;
use hibernal_errand::Errands;

/// What the daemon knows and the updater needs.
pub struct Settings {
    /// The node's name.
    pub node: String,
    /// Holds the module store and the code cache.
    pub data_dir: PathBuf,
    /// The running engine's id.
    pub engine: String,
    /// How many bytes of memory a compiler may use just now.
    pub compile_memory: Box<dyn Fn() -> u64 + Send + Sync>,
}

/// Starts the updater's task, if this node is an appliance.
pub fn start(settings: Settings, client: kube::Client, delivery: Arc<Delivery>) {
    if let Some(errands) = Errands::of_this_node() {
        tokio::spawn(updater::Updater::new(settings, client, delivery, errands).run());
    }
}
