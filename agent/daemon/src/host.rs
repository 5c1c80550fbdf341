//! What all operators share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hibernal_cluster::Nodes;
use hibernal_gateway::Upstream;
use hibernal_sandbox::Runtime;
use hibernal_scheduler::Disk;
use hibernal_swap::{DiskClass, Store};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::clock::Clock;
use crate::governor::Governor;
use crate::network::Networks;
use crate::operator::Registry;
use crate::placement::Placements;
use crate::programs::Programs;
use crate::report::Reports;
use crate::source::Sources;
use crate::trim::Trimmer;

/// What exists before the daemon's parts are started.
pub struct Setup {
    pub node_name: String,
    pub data_dir: PathBuf,
    /// The daemon's own credentials.
    pub config: kube::Config,
    pub client: kube::Client,
    pub runtime: Arc<Runtime>,
    pub nodes: Arc<Nodes>,
}

pub struct Host {
    pub setup: Setup,
    pub upstream: Upstream,
    pub sources: Sources,
    pub programs: Programs,
    pub store: Store,
    pub governor: Governor,
    /// The operators that this node runs.
    pub networks: Networks,
    pub operators: Registry,
    pub placements: Placements,
    pub reports: Reports,
    pub trimmer: Trimmer,
    /// Runs the gateways and everything else that must stay prompt whatever guests do.
    pub control: Handle,
    /// Runs the guests.
    pub guests: Handle,
    /// Limits the operators that ask the API server for what they need to start.
    pub lookups: Semaphore,
    /// Limits the swap-outs in progress.
    pub saves: Semaphore,
    /// Whether the list of operators has been read.
    pub synced: AtomicBool,
    pub clock: Clock,
}

impl Host {
    pub fn disk(&self) -> Disk {
        match self.store.stats().class {
            DiskClass::Ssd => Disk::Ssd,
            DiskClass::Hdd => Disk::Hdd,
            DiskClass::Flash => Disk::Flash,
        }
    }
}
