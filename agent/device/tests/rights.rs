//! The rights that the appliance gives `hibernald`, judged by a real API server.

use anyhow::{Result, ensure};
use hibernal_config::{Access, DAEMON_GROUP};
use hibernal_device::access::{DAEMON, grant};
use hibernal_hw_tests::{ControlPlane, Guest, Host, Ring, eventually};
use serde_json::json;

#[tokio::test]
async fn the_daemon_runs_operators_with_its_rights_and_has_no_others() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    eventually("the rights to be granted", async || grant(&cluster.client(), &Access::default(), 0).await).await?;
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
    grant(&cluster.client(), &Access::default(), 0).await?;
    ensure!(cluster.get(&binding).await.is_err());
    Ok(())
}

#[tokio::test]
async fn people_have_their_roles_until_they_or_a_node_are_revoked() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let give = async |access, serial| grant(&cluster.client(), &serde_json::from_value(access)?, serial).await;
    let holds = async |rights: &[(&str, &str, bool)]| {
        for (user, request, expected) in rights {
            let group = if user.starts_with(DAEMON) { DAEMON_GROUP } else { "people" };
            let arguments = ["auth", "can-i", "--as", user, "--as-group", group].into_iter().chain(request.split(' '));
            ensure!(
                cluster.kubectl(&arguments.clone().collect::<Vec<_>>()).await.is_ok() == *expected,
                "{arguments:?}"
            );
        }
        Ok(())
    };
    let people = json!({"people": {"vi": "viewer", "op": "operator", "ad": "admin"}});
    eventually("the rights to be granted", async || give(people.clone(), 1).await).await?;
    let granted = [
        ("ad", "get secrets", true),
        ("op", "delete pods", true),
        ("op", "list pods", true),
        ("op", "get secrets", false),
        ("vi", "list pods", true),
        ("vi", "delete pods", false),
        ("vi", "get secrets", false),
        ("hibernald:barn", "get secrets", true),
    ];
    eventually("the roles to hold", async || holds(&granted).await).await?;

    give(json!({"people": {"op": "operator"}, "nodes": ["shed"]}), 3).await?;
    // Another server of the cluster was away, and comes back with the settings that it had.
    give(people, 2).await?;
    let revoked = [
        ("ad", "get secrets", false),
        ("vi", "list pods", false),
        ("op", "list pods", true),
        ("hibernald:barn", "get secrets", false),
        ("hibernald:barn", "update leases -n hibernal-system", false),
        ("hibernald:shed", "update leases -n hibernal-system", true),
    ];
    eventually("the revocations to hold", async || holds(&revoked).await).await
}
