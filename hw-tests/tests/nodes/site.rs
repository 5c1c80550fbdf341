//! Nodes that each reach the API server through a relay with an address of its own, and a ring that keeps writing.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{
    ControlPlane, ControlPlaneOptions, Guest, Host, Operator, Relay, Ring, eventually, eventually_within,
};
use serde_json::json;
use tempfile::TempDir;

use crate::audit::Audit;

/// Within this time a lost node's operators must write from another.
const TAKEOVER: Duration = Duration::from_secs(60);

pub struct Node {
    pub host: Host,
    pub relay: Relay,
    /// What the audit log shows as the source of its requests.
    pub source: String,
}

pub struct Site {
    pub nodes: Vec<Node>,
    pub ring: Ring,
    pub operators: Vec<Operator>,
    pub cluster: ControlPlane,
    pub audit: Audit,
    /// The `--module-dir` of every node.
    modules: TempDir,
}

impl Site {
    /// Nodes of these names that are not running yet, and a ring whose operators are not applied yet.
    pub async fn new(names: &[&str], hops: usize) -> Result<Self> {
        let (audit, modules) = (Audit::new()?, TempDir::with_prefix("hibernal-modules-")?);
        let options = ControlPlaneOptions { apiserver_flags: audit.flags(), ..Default::default() };
        let cluster = ControlPlane::start_with(options).await?;
        let ring = Ring::create(&cluster, "ring", hops).await?;
        let module = modules.path().join("ring.wasm");
        std::fs::write(&module, Guest::Rust(0).module()?)?;
        let every_second = json!({"env": [{"name": "REQUEUE_SECS", "value": "1"}]});
        let operator = |hop| ring.operator(hop, &format!("file://{}", module.display())).with(every_second.clone());
        let operators = (0..hops).map(operator).collect();

        let mut site = Self { nodes: Vec::new(), ring, operators, cluster, audit, modules };
        for (name, number) in names.iter().zip(11..) {
            let source = Ipv4Addr::new(127, 0, 0, number);
            let (mut host, relay) = (Host::new(&site.cluster)?, Relay::start_from(&site.cluster, source).await?);
            (host.node_name, host.kubeconfig) = (name.to_string(), relay.kubeconfig(site.cluster.kubeconfig())?);
            host.args = vec!["--module-dir".into(), site.modules.path().into()];
            host.seed_code(&module).await?;
            site.nodes.push(Node { host, relay, source: source.to_string() });
        }
        Ok(site)
    }

    pub async fn start(&mut self, node: usize) -> Result<()> {
        self.nodes[node].host.restart(&self.cluster).await
    }

    /// Applies the operators, and sends a change round so that each has something to keep writing.
    pub async fn deploy(&mut self) -> Result<()> {
        for operator in &self.operators {
            self.cluster.apply(&operator.manifest()).await?;
        }
        self.ring.send().await.map(drop)
    }

    /// Waits until the Leases that are not void are those of exactly these nodes.
    pub async fn members(&self, names: &[&str]) -> Result<()> {
        let held = r"-o=jsonpath={.items[?(@.spec.holderIdentity)].metadata.annotations.hibernal\.dev/node}";
        eventually(&format!("the members to be {names:?}"), async || {
            let found = self.cluster.kubectl(&["get", "leases", "-n=hibernal-system", held]).await?;
            ensure!(found == names.join(" "), "they are {found:?}");
            Ok(())
        })
        .await
    }

    /// The node of each operator. Fails unless each is Ready, and has last written from the node in its status.
    pub async fn places(&self) -> Result<Vec<usize>> {
        let (writes, mut places) = (self.audit.by_operator()?, Vec::new());
        for (hop, operator) in self.operators.iter().enumerate() {
            let status = operator.status(&self.cluster).await?;
            let place = self.nodes.iter().position(|node| node.host.node_name == status.node);
            let place = place.filter(|_| status.ready == Some(true)).with_context(|| format!("{hop}: {status:?}"))?;
            let last = writes.get(&self.ring.namespace(hop + 1)).and_then(|writes| writes.last());
            ensure!(last.is_some_and(|last| last.source == self.nodes[place].source), "{hop}: {status:?}, {last:?}");
            places.push(place);
        }
        Ok(places)
    }

    /// Waits until `wanted` accepts the [`places`](Self::places).
    pub async fn placed(&self, what: &str, wanted: impl Fn(&[usize]) -> bool) -> Result<Vec<usize>> {
        self.placed_within(hibernal_hw_tests::PATIENCE, what, wanted).await
    }

    async fn placed_within(
        &self,
        limit: Duration,
        what: &str,
        wanted: impl Fn(&[usize]) -> bool,
    ) -> Result<Vec<usize>> {
        eventually_within(limit, what, async || {
            // Most of the waits are long, and a look is not cheap.
            tokio::time::sleep(Duration::from_millis(500)).await;
            let places = self.places().await?;
            ensure!(wanted(&places), "they are on {places:?}");
            Ok(places)
        })
        .await
    }

    /// Does `harm` to a node that runs operators, and checks that they work elsewhere in time.
    pub async fn lose(
        &mut self,
        node: usize,
        how: &str,
        harm: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.placed("the node to run operators", |places| places.contains(&node)).await?;
        harm(self).await?;
        let began = Instant::now();
        self.placed_within(TAKEOVER, &format!("a {how} node's operators to move"), |places| !places.contains(&node))
            .await?;
        println!("a {how} node's operators were Ready elsewhere, and had written, after {:.1?}", began.elapsed());
        self.ring.send().await?;
        self.audit.moves().map(drop)
    }
}
