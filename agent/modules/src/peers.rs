//! The other nodes, as far as copying from them goes.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use hibernal_cluster::{Member, Nodes, PeerError, View, empty};
use http::Request;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

/// Where a node says which bundles and files it has.
pub const INVENTORY_PATH: &str = "/delivery/stock";
/// Where a node is told to copy what the others have.
pub const COMPARE_PATH: &str = "/delivery/compare";
/// How long a change waits for the other nodes to copy it. They go on with that afterwards.
const COPY_LIMIT: Duration = Duration::from_secs(45);

/// This node's cluster, if it is a member of one.
#[derive(Clone, Default)]
pub struct Peers(pub Option<Arc<Nodes>>);

impl Peers {
    /// The cluster, if it has other nodes.
    pub fn present(&self) -> Option<(&Arc<Nodes>, Arc<View>)> {
        let nodes = self.0.as_ref()?;
        nodes.view().filter(|view| view.peers().next().is_some()).map(|view| (nodes, view))
    }

    /// Waits, for a while, until the other nodes have copied what this one has.
    pub async fn share(&self) {
        let Some((nodes, view)) = self.present() else { return };
        let tell = async |peer| {
            let request = Request::post(COMPARE_PATH).body(empty()).expect("the path is valid");
            drop(timeout(COPY_LIMIT, nodes.send(peer, request)).await);
        };
        join_all(view.peers().filter(|peer| peer.available).map(tell)).await;
    }

    /// The JSON at `path` on each available node that has any, and the failure of one that does not answer.
    pub async fn ask<T: DeserializeOwned>(&self, path: &str) -> (Vec<(Member, T)>, Result<(), PeerError>) {
        let (mut answers, mut outcome) = (Vec::new(), Ok(()));
        if let Some((nodes, view)) = self.present() {
            let peers: Vec<_> = view.peers().filter(|peer| peer.available).collect();
            for (peer, answer) in peers.iter().zip(join_all(peers.iter().map(|peer| nodes.get(peer, path))).await) {
                outcome = outcome.and(answer.map(|it| answers.extend(it.map(|it| ((*peer).clone(), it)))));
            }
        }
        (answers, outcome)
    }
}
