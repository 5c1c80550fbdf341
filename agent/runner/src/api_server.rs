//! The daemon's own way to the API server.

use tokio::sync::Semaphore;

const CONCURRENT_LOOKUPS: usize = 4;

pub struct ApiServer {
    pub config: kube::Config,
    pub client: kube::Client,
    /// The name under which this node reports.
    pub node: String,
    /// Limits the operators that ask for what they need to start.
    pub lookups: Semaphore,
}

impl ApiServer {
    pub fn new(config: kube::Config, client: kube::Client, node: String) -> Self {
        Self { config, client, node, lookups: Semaphore::new(CONCURRENT_LOOKUPS) }
    }
}
