//! The rights that the appliance gives `hibernald`, judged by a real API server.

use anyhow::{Result, ensure};
use hibernal_config::DAEMON_GROUP;
use hibernal_device::access::{DAEMON, grant};
use hibernal_hw_tests::{ControlPlane, Guest, Host, Ring, eventually};
use serde_json::json;

#[tokio::test]
async fn the_daemon_runs_operators_with_its_rights_and_has_no_others() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    eventually("the rights to be granted", async || grant(&cluster.client()).await).await?;
    let can = async |request: &str| {
        let arguments = ["auth", "can-i", "--as", DAEMON].into_iter().chain(request.split(' '));
        cluster.kubectl(&arguments.collect::<Vec<_>>()).await.is_ok()
    };
    eventually("the rights to hold", async || {
        ensure!(can("patch services/hibernal-manage -n kube-system").await);
        Ok(())
    })
    .await?;
    for request in [
        "create pods",
        "patch secrets",
        "create clusterrolebindings",
        "impersonate users",
        "create validatingwebhookconfigurations",
        "delete customresourcedefinitions/testresources.ring.hibernal.dev",
    ] {
        ensure!(!can(request).await, "the daemon may {request}");
    }

    let mut host = Host::new(&cluster)?;
    host.kubeconfig = cluster.kubeconfig_for("hibernald:worker", Some(DAEMON_GROUP))?;
    host.restart(&cluster).await?;
    let mut ring = Ring::create(&cluster, "ring", 1).await?;
    ring.deploy(&cluster, &host, &[Guest::Rust(0)], json!({})).await?;
    ring.send().await?;
    ensure!(!host.log().contains("forbidden"), "{}", host.log());

    // An administrator who takes the installer's rights away does not find them back after a restart.
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "hibernal-installer"},
    });
    cluster.delete(&binding).await?;
    grant(&cluster.client()).await?;
    ensure!(cluster.get(&binding).await.is_err());
    Ok(())
}
