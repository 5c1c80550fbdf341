//! One node, the step to two and back, and selectors.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::site::Site;

/// Longer than a Lease lasts.
const OUTAGE: Duration = Duration::from_secs(22);

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_node_needs_no_lease_until_another_joins() -> Result<()> {
    let mut site = Site::new(&["a", "b", "workstation"], 4).await?;
    let rights = give_own_rights(&mut site, 1).await?;
    site.start(0).await?;
    site.deploy().await?;
    site.placed("all to run on the one node", |places| places == [0; 4]).await?;
    it_writes_nothing_and_outlasts_an_outage(&mut site).await?;
    a_visitor_runs_what_names_it(&mut site).await?;

    site.start(1).await?;
    selectors_follow_a_nodes_labels(&mut site).await?;
    site.placed("the newcomer to take its share", |places| places.iter().sum::<usize>() == 2).await?;

    // Its operators can still reach the API server, so only the node itself can stop them in time.
    site.lose(1, "leaseless", async |site| site.cluster.delete(&rights).await).await?;
    site.members(&["a"]).await
}

/// Gives a node a user of its own, and returns the binding that lets it renew its Lease.
async fn give_own_rights(site: &mut Site, node: usize) -> Result<Value> {
    let (cluster, node) = (&site.cluster, &mut site.nodes[node]);
    node.host.kubeconfig = node.relay.kubeconfig(&cluster.kubeconfig_for("node", None)?)?;
    for group in ["", "hibernal.dev", "apiextensions.k8s.io"] {
        cluster.grant("node", None, group, "*", &["*"]).await?;
    }
    cluster.grant("node", None, "coordination.k8s.io", "leases", &["list", "create"]).await?;
    cluster.grant("node", None, "coordination.k8s.io", "leases", &["update"]).await
}

async fn select(site: &mut Site, hop: usize, selector: Value) -> Result<()> {
    site.operators[hop].spec["nodeSelector"] = selector;
    site.operators[hop].spec.as_object_mut().context("a spec")?.retain(|_, value| !value.is_null());
    site.cluster.apply(&site.operators[hop].manifest()).await.map(drop)
}

async fn a_visitor_runs_what_names_it(site: &mut Site) -> Result<()> {
    site.nodes[2].host.args.push("--visitor".into());
    site.start(2).await?;
    select(site, 3, json!({"kubernetes.io/hostname": "workstation"})).await?;
    site.placed("the visitor to run its operator", |places| places == [0, 0, 0, 2]).await?;
    assert!(site.nodes[2].host.terminate().await?.success());
    site.operators[3].not_ready(&site.cluster, "kubernetes.io/hostname=workstation").await?;
    select(site, 3, Value::Null).await?;
    site.placed("it to come back", |places| places == [0; 4]).await?;
    site.members(&["a"]).await
}

async fn it_writes_nothing_and_outlasts_an_outage(site: &mut Site) -> Result<()> {
    let writes = |site: &Site, resource: &str| {
        let all = site.audit.writes()?.into_iter();
        anyhow::Ok(all.filter(|write| write.source == site.nodes[0].source && write.resource == resource).count())
    };
    let (leases, statuses, log) = (writes(site, "leases")?, writes(site, "wasmoperators")?, site.nodes[0].host.log());
    assert_eq!(leases, 2, "one that found no namespace, and one that made its Lease");
    site.nodes[0].relay.go_down();
    tokio::time::sleep(OUTAGE).await;
    site.nodes[0].relay.restore();
    site.ring.send().await?;
    ensure!(!site.nodes[0].host.log()[log.len()..].contains("HIBERNAL-RING-ID"), "a guest started again");
    assert_eq!(writes(site, "wasmoperators")?, statuses);
    site.start(0).await?;
    site.ring.send().await?;
    assert_eq!(writes(site, "leases")?, leases);
    Ok(())
}

async fn selectors_follow_a_nodes_labels(site: &mut Site) -> Result<()> {
    select(site, 0, json!({"room": "cellar"})).await?;
    let status = site.operators[0].not_ready(&site.cluster, "has the labels in spec.nodeSelector: room=cellar").await?;
    assert_eq!((status.reason.as_str(), status.node.as_str()), ("Unschedulable", ""));
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "b", "labels": {"room": "cellar"}}});
    site.cluster.apply(&node).await?;
    site.placed("the labelled node to run it", |places| places[0] == 1).await?;
    select(site, 0, Value::Null).await
}
