//! Installs the CRD, and has the runner run each `WasmOperator` that this node has claimed.

mod orders;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures::TryStreamExt;
use hibernal_api::{WasmOperator, install_definition};
use hibernal_base::Backoff;
use hibernal_cluster::Nodes;
use hibernal_runner::Runner;
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use self::orders::{Order, Orders};
use crate::node::Node;
use crate::placement::{Placements, claims};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Controller {
    client: Client,
    server: http::Uri,
    nodes: Arc<Nodes>,
    runner: Arc<Runner>,
    pub placements: Arc<Placements>,
    /// Whether the list of operators has been read.
    pub synced: Arc<AtomicBool>,
}

impl Controller {
    pub fn new(node: &Node, runner: Arc<Runner>) -> Self {
        let (client, server, nodes) = (node.client.clone(), node.config.cluster_url.clone(), node.nodes.clone());
        Self { client, server, nodes, runner, placements: Arc::default(), synced: Arc::default() }
    }

    /// Runs operators during each of this node's tenures. Each begins with a new list, since the last may be stale.
    pub async fn run(self) {
        loop {
            tokio::select! {
                biased;
                () = async { self.nodes.ended(self.nodes.joined().await.tenure).await } => {}
                () = self.keep_following() => {}
            }
            self.synced.store(false, Relaxed);
            self.runner.operators().iter().for_each(|one| self.runner.stop(one.key(), "this node has lost its Lease"));
        }
    }

    /// Follows the API server for ever. While that is away, operators go on as they are.
    async fn keep_following(&self) {
        let (mut backoff, mut complaint) = (Backoff::new(FIRST_RETRY, LAST_RETRY), String::new());
        loop {
            let mut listed = false;
            let Err(error) = self.follow(&mut listed).await else { continue };
            if listed {
                backoff.reset();
                complaint.clear();
            }
            let cause = hibernal_api::explain(&*error);
            // The first failure may only be a new CRD that is not served yet.
            if backoff.failures() > 0 && cause != complaint {
                match self.nodes.is_starting() {
                    true => tracing::info!("starting, and waiting for the API server at {}: {cause}", self.server),
                    false => tracing::warn!("waiting for the API server at {}: {cause}", self.server),
                }
                complaint = cause;
            }
            tokio::time::sleep(backoff.pause()).await;
        }
    }

    /// Lists and watches until something fails. It starts with the CRD, because the datastore may be a new one.
    async fn follow(&self, listed: &mut bool) -> anyhow::Result<()> {
        Box::pin(install_crd(&self.client)).await?;
        self.nodes.reconnected().await.map_err(anyhow::Error::msg)?;
        self.nodes.joined().await;
        let all_seen = Notify::new();
        let claims = async {
            all_seen.notified().await;
            claims::run(&self.placements, &self.nodes, &self.runner, &self.client).await
        };
        tokio::select! {
            ended = self.watch(listed, &all_seen) => ended,
            Err(error) = claims => Err(error),
        }
    }

    async fn watch(&self, listed: &mut bool, all_seen: &Notify) -> anyhow::Result<()> {
        let events = watcher(Api::<WasmOperator>::all(self.client.clone()), watcher::Config::default().page_size(100));
        let (mut events, mut orders) = (Box::pin(events), Orders::new(&self.placements));
        while let Some(event) = events.try_next().await.context("cannot watch WasmOperators")? {
            if let watcher::Event::Apply(resource) = &event {
                self.nodes.saw_version(&resource.resource_version().unwrap_or_default());
            }
            let view = self.nodes.view().context("this node has lost its Lease")?;
            for order in orders.after(event, &view) {
                match order {
                    Order::Run(id, status, desired) => self.runner.run(id, *status, desired),
                    Order::Stop(key) => self.runner.stop(&key, "it is no longer this node's"),
                    Order::Delete(key) => self.runner.delete(&key),
                    Order::Listed => {
                        self.runner.listed(|key| self.placements.uid_of(key).is_some());
                        self.synced.store(true, Relaxed);
                        *listed = true;
                        all_seen.notify_one();
                    }
                }
            }
        }
        Ok(())
    }
}

async fn install_crd(client: &Client) -> anyhow::Result<()> {
    const FAILED: &str = "cannot install the CRD of WasmOperators";
    match tokio::time::timeout(TIMEOUT, install_definition(client, WasmOperator::crd())).await.context(FAILED)? {
        Err(kube::Error::Api(status)) if status.code == 403 => {
            tracing::warn!("{FAILED}, so it must be there already: {}", status.message);
            Ok(())
        }
        other => other.context(FAILED),
    }
}
