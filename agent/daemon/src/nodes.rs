//! Makes this daemon a member of its cluster, and fences its operators by that.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use hibernal_cluster::{Nodes, Settings};

use crate::options::Options;

/// The flags for several nodes.
#[derive(clap::Args)]
#[command(next_help_heading = "Several nodes")]
pub struct NodesArgs {
    /// Listen here for other nodes, while there are any; 0.0.0.0 follows the node's address [default: any port]
    #[arg(long, value_name = "IP:PORT")]
    peer_addr: Option<SocketAddr>,
    /// Run only the operators whose nodeSelector names this node, and take no other part in the cluster
    #[arg(long, conflicts_with_all = ["peer_addr", "manage_addr"])]
    visitor: bool,
}

pub fn start(
    options: &Options,
    node: &str,
    data_dir: PathBuf,
    config: &kube::Config,
    client: kube::Client,
) -> Arc<Nodes> {
    let spellings = |folder: &PathBuf| [std::path::absolute(folder), folder.canonicalize()];
    let mut module_dirs: Vec<_> = options.module_dir.iter().flat_map(spellings).flatten().collect();
    module_dirs.dedup();
    // No URL in a resource is likely to name any other, and a Lease cannot.
    module_dirs.retain(|folder| folder.to_str().is_some());
    let NodesArgs { peer_addr, visitor } = options.nodes;
    let (node, manages, server) = (node.to_owned(), options.manage.is_on(), config.cluster_url.clone());
    Nodes::start(Settings { node, data_dir, module_dirs, manages, visitor, peer_addr, server }, client)
}

/// The membership, as the gateway asks it.
pub struct Fence(pub Arc<Nodes>);

impl hibernal_gateway::Fence for Fence {
    fn tenure(&self) -> Option<u64> {
        self.0.tenure().map(|tenure| tenure.0)
    }

    fn confirm(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(self.0.confirm())
    }
}
