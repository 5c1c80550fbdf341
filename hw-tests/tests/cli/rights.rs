//! RBAC decides everything, and pushing is no way round it.

use anyhow::{Context, Result};
use hibernal_hw_tests::{digest, eventually};
use http::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::device::{Device, GROUP, User, isolated};
use crate::guests::{running, saying};
use crate::uploads::Protocol;

#[tokio::test]
async fn rights_are_the_users_own() -> Result<()> {
    isolated(async || {
        let device = Device::start(&[]).await?;
        for namespace in ["mine", "theirs"] {
            device.cluster.namespace(namespace).await?;
        }
        let tenant = device.pusher("tenant", "mine").await?;
        pushing_needs_both_rights(&device, &tenant).await?;
        a_bundle_grants_nothing(&device, &tenant).await?;
        anothers_bundle_keeps_its_version(&device, &tenant).await?;
        logs_stay_in_their_namespace(&device, &tenant).await
    })
    .await
}

async fn pushing_needs_both_rights(device: &Device, tenant: &User) -> Result<()> {
    let module = device.file("own.wasm", saying("own"))?;
    device.user("nobody")?.run(&["push", "-n=mine", "--upload-only", &module]).await?.fails("forbidden")?;
    device.cluster.grant("writer", Some("mine"), "hibernal.dev", "wasmoperators", &["create", "get", "patch"]).await?;
    device.user("writer")?.run(&["push", "-n=mine", &module]).await?.fails("cannot create resource \"uploads\"")?;
    device.admin.run(&["push", "-n=mine", "--as=writer", &module]).await?.fails("User \"writer\" cannot")?;
    tenant.run(&["push", "-n=theirs", &module]).await?.fails("forbidden")?;
    assert_eq!(device.admin.run(&["ls", "-A", "-o=json"]).await?.json()?, json!([]));
    tenant.run(&["push", "-n=mine", &module]).await?.says("created")
}

/// Uploads a bundle and claims to have applied it, as a client that skips the CLI's checks could.
async fn push_without_applying(device: &Device, bundle: &str) -> Result<Value> {
    let api = Protocol::new(device.cluster.client_for("tenant", None).await?, "mine");
    let name = api.send("Bundle", &std::fs::read(bundle)?).await?;
    api.settled(&name).await?;
    api.call(Method::POST, &format!("/{name}/finish"), Vec::new()).await?;
    api.settled(&name).await
}

async fn a_bundle_grants_nothing(device: &Device, tenant: &User) -> Result<()> {
    const RBAC: &str = "rbac.authorization.k8s.io";
    // The tenant may write RoleBindings, so only the API server's check against escalation stands in the way.
    device.cluster.grant("tenant", Some("mine"), RBAC, "rolebindings", &["create", "get", "patch", "delete"]).await?;
    let module = saying("greedy");
    let operator = running("mine", "greedy", &module).manifest();
    let binding = json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": "RoleBinding",
        "metadata": {"name": "greedy", "namespace": "mine"},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": "tenant"}],
    });
    let bundle = device.bundle("fleet", "greedy", 1, &module, &[operator.clone(), binding.clone()]).await?;
    tenant.run(&["push", "-n=mine", &bundle]).await?.fails("forbidden")?;
    assert_eq!(push_without_applying(device, &bundle).await?["phase"], "Failed");
    assert!(device.cluster.get(&binding).await.is_err() && device.cluster.get(&operator).await.is_err());
    assert_eq!(device.installed("greedy").await?, None);

    let modest = device.bundle("fleet", "modest", 1, &module, &[operator]).await?;
    tenant.run(&["push", "-n=mine", &modest]).await?.says("version 1 installed")
}

async fn anothers_bundle_keeps_its_version(device: &Device, tenant: &User) -> Result<()> {
    let release = async |version: u32, namespace: &str, line: &str| {
        let module = saying(line);
        device.bundle("fleet", "shared", version, &module, &[running(namespace, "shared", &module).manifest()]).await
    };
    for (version, line) in [(1, "old"), (2, "confidential")] {
        device.admin.run(&["push", &release(version, "theirs", line).await?]).await?.ok()?;
    }
    // A version whose objects are in place already, and one that moves the bundle to the tenant's namespace.
    for bundle in [release(8, "theirs", "confidential").await?, release(9, "mine", "moved").await?] {
        tenant.run(&["push", "-n=mine", &bundle]).await?.fails("forbidden")?;
        assert_eq!(push_without_applying(device, &bundle).await?["phase"], "Failed");
    }
    tenant.run(&["rollback", "bundle/shared"]).await?.fails("forbidden")?;
    // Rights over bundles are not enough: the objects are changed as the caller.
    device.cluster.grant("tenant", None, GROUP, "bundles", &["get", "delete"]).await?;
    device.cluster.grant("tenant", None, GROUP, "bundles/rollback", &["create"]).await?;
    for command in ["rollback", "rm"] {
        tenant.run(&[command, "bundle/shared"]).await?.fails("in the namespace \"theirs\"")?;
    }
    assert_eq!(device.installed("shared").await?, Some(2));
    assert_eq!(device.module_of("theirs", "shared").await?, digest(&saying("confidential")));
    Ok(())
}

async fn logs_stay_in_their_namespace(device: &Device, tenant: &User) -> Result<()> {
    device.cluster.grant("tenant", Some("mine"), GROUP, "instances", &["get", "list"]).await?;
    tenant.run(&["logs", "-n=mine", "own"]).await?.fails("forbidden")?;
    let right = device.cluster.grant("tenant", Some("mine"), GROUP, "instances/log", &["get"]).await?;
    tenant.run(&["logs", "-n=theirs", "shared"]).await?.fails("forbidden")?;
    tenant.run(&["logs", "-n=mine", "shared"]).await?.fails("no operator")?;
    tenant.run(&["top", "-A"]).await?.fails("forbidden")?;
    assert!(!tenant.run(&["top", "-n=mine"]).await?.ok()?.contains("shared"));

    let mut following = tenant.command(&["logs", "-f", "-n=mine", "own"])?.spawn()?;
    let mut lines = BufReader::new(following.stdout.take().context("a pipe")?).lines();
    assert_eq!(lines.next_line().await?.as_deref(), Some("own"));
    device.cluster.delete(&right).await?;
    assert_eq!(eventually("the log to break off", async || Ok(following.wait().await?)).await?.code(), Some(1));
    Ok(())
}
