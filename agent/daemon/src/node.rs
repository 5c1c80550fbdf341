//! Who this daemon is to its cluster.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use futures::future::BoxFuture;
use hibernal_cluster::{Nodes, Settings};

use crate::options::{NodesArgs, Options, Required};

pub struct Node {
    pub name: String,
    /// An absolute path.
    pub data_dir: PathBuf,
    /// The daemon's own credentials.
    pub config: kube::Config,
    pub client: kube::Client,
    pub nodes: Arc<Nodes>,
}

impl Node {
    pub async fn new(
        Required { kubeconfig, data_dir, node_name }: Required,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use the kubeconfig {kubeconfig:?}");
        let file = hibernal_client::read(&kubeconfig).context("cannot use --kubeconfig")?;
        let (config, data_dir) =
            (hibernal_client::config(&file, None).with_context(unusable)?, std::path::absolute(data_dir)?);
        let client = hibernal_client::connect_pinging(&config).with_context(unusable)?;
        // A renewal cannot wait for a ping.
        let for_leases = hibernal_client::connect(&config).with_context(unusable)?;

        let spellings = |folder: &PathBuf| [std::path::absolute(folder), folder.canonicalize()];
        let mut module_dirs: Vec<_> = options.module_dir.iter().flat_map(spellings).flatten().collect();
        module_dirs.dedup();
        // No URL in a resource is likely to name any other, and a Lease cannot.
        module_dirs.retain(|folder| folder.to_str().is_some());
        let NodesArgs { peer_addr, visitor } = options.nodes;
        let (node, manages, server) =
            (node_name.clone(), options.manage.manage_addr.is_some(), config.cluster_url.clone());
        let settings = Settings { node, data_dir: data_dir.clone(), module_dirs, manages, visitor, peer_addr, server };
        Ok(Self { name: node_name, data_dir, config, nodes: Nodes::new(settings, for_leases), client })
    }
}

/// The membership, as the gateway asks it.
pub struct Membership(pub Arc<Nodes>);

impl hibernal_gateway::Fence for Membership {
    fn tenure(&self) -> Option<u64> {
        self.0.tenure().map(|tenure| tenure.0)
    }

    fn confirm(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(self.0.confirm())
    }

    fn saw_version(&self, version: &str) {
        self.0.saw_version(version);
    }
}
