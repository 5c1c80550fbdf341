//! A change takes effect, or is undone whole.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Operator, eventually};
use serde_json::{Value, json};

use crate::support::{DEMO, Site, assert_has, config, object};

const RBAC: &str = "rbac.authorization.k8s.io/v1";

async fn site() -> Result<Site> {
    let site = Site::start().await?;
    site.cluster.namespace("default").await?;
    Ok(site)
}

async fn install(site: &Site, version: u64, module: Option<&[u8]>, files: &[&str], ok: bool) -> Result<String> {
    site.sideload(&site.workstation.case(version, module, files).await?, ok).await
}

#[tokio::test]
async fn a_stray_namespace_names_nothing_and_a_dropped_key_goes() -> Result<()> {
    let site = site().await?;
    install(&site, 1, None, &["stray-namespace/v1.yaml", "secret-key-removed/v1.yaml"], true).await?;
    let uid = async || site.kubectl("get clusterrole meter-reader -o=jsonpath={.metadata.uid}").await;
    let before = uid().await?;
    site.kubectl(r#"patch secret uplink -p={"stringData":{"foreign":"x"}}"#).await?;
    install(&site, 2, None, &["stray-namespace/v2.yaml", "secret-key-removed/v2.yaml"], true).await?;
    assert_eq!(uid().await?, before);
    let data = site.kubectl("get secret uplink -o=jsonpath={.data}").await?;
    assert!(data.contains("current") && data.contains("foreign") && !data.contains("retired"), "{data}");
    Ok(())
}

#[tokio::test]
async fn a_dropped_key_goes_whoever_first_applied_it_and_after_an_undo() -> Result<()> {
    let site = site().await?;
    let secret = |name, keys: &[&str]| {
        object("v1", "Secret", name, json!({"stringData": Value::from_iter(keys.iter().map(|it| (*it, "x")))}))
    };
    // One as the first release applied it, and one as a person did.
    for (name, flags) in [("released", "--server-side --field-manager=hibernal-bundle-demo"), ("by-hand", "")] {
        let file = site.workstation.write("secret.json", secret(name, &["a", "b"]).to_string())?;
        site.kubectl(&format!("apply {flags} -f {}", file.display())).await?;
    }
    let all = |keys| ["released", "by-hand", "undone"].map(|name| secret(name, keys)).to_vec();
    site.install(
        1,
        &[],
        &[secret("released", &["a"]), secret("by-hand", &["a", "b"]), secret("undone", &["a", "b"])],
        true,
    )
    .await?;
    assert_eq!(site.cluster.get(&secret("released", &[])).await?["data"], json!({"a": "eA=="}));

    // Its namespace is new, so the dry run cannot find the fault.
    let mut late = config("Not_A_Name", 2);
    late["metadata"]["namespace"] = "new".into();
    let failing =
        [all(&["a"]), vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "new"}}), late]];
    assert_has(site.install(2, &[], &failing.concat(), false).await?, "was undone, and version 1 stays");
    assert_eq!(site.cluster.get(&secret("undone", &[])).await?["data"], json!({"a": "eA==", "b": "eA=="}));
    site.install(3, &[], &all(&["a"]), true).await?;
    for secret in all(&[]) {
        assert_eq!(site.cluster.get(&secret).await?["data"], json!({"a": "eA=="}), "{secret}");
    }
    Ok(())
}

#[tokio::test]
async fn a_version_that_changes_only_configuration_takes_effect_or_is_undone() -> Result<()> {
    let site = site().await?;
    let ring = site.ring_module(Guest::Rust(0)).await?;
    for (version, ok, target) in [(1, true, "east"), (2, true, "west"), (3, false, "west")] {
        let files = ["config-only-update/operator.yaml", &format!("config-only-update/v{version}.yaml")];
        let reason = install(&site, version, Some(&ring), &files, ok).await?;
        assert!(ok || reason.contains("was undone, and version 2 stays") && reason.contains("HEAP_MIB"), "{reason}");
        let mut token =
            object("ring.hibernal.dev/v1", "TestResource", &format!("t{version}"), json!({"spec": {"nonce": 1}}));
        token["metadata"]["namespace"] = "inbox".into();
        site.cluster.apply(&token).await?;
        token["metadata"]["namespace"] = target.into();
        eventually("the copy", async || site.cluster.get(&token).await).await?;
    }
    assert_eq!(site.kubectl("get configmap copier -o=jsonpath={.data.heap}").await?, "0");
    assert_eq!(site.kubectl("get testresources -n=east -o=jsonpath={.items[*].metadata.name}").await?, "t1");
    Ok(())
}

#[tokio::test]
async fn a_new_storage_version_is_undone_whole() -> Result<()> {
    let site = site().await?;
    let ring = site.ring_module(Guest::Rust(0)).await?;
    install(&site, 1, Some(&ring), &["undo-crd-version/v1.yaml"], true).await?;
    let valve =
        |version, name| object(&format!("example.com/{version}"), "Valve", name, json!({"spec": {"open": true}}));
    site.cluster.apply(&valve("v1", "early")).await?;
    site.plug("2.hib", &site.workstation.case(2, Some(&ring), &["undo-crd-version/v2.yaml"]).await?)?;
    eventually("the new version", async || site.cluster.apply(&valve("v2", "meanwhile")).await).await?;
    assert_has(site.result("2.hib", false).await?, "version 2 of case was undone, and version 1 stays");

    let is_whole = async || {
        let versions = site
            .kubectl("get crd valves.example.com -o=jsonpath={.spec.versions[*]['name','served','storage']}")
            .await?;
        ensure!(versions == "v1 v2 true false true false", "{versions}");
        for name in ["early", "meanwhile"] {
            ensure!(site.cluster.get(&valve("v1", name)).await?["spec"]["open"] == true);
        }
        Ok(())
    };
    is_whole().await?;
    Operator::new("default", "valves", "").ready(&site.cluster).await?;
    install(&site, 3, Some(&ring), &["undo-crd-version/v1.yaml"], true).await?;
    is_whole().await
}

#[tokio::test]
async fn exported_objects_outlast_the_garbage_collector_and_controllers_keep_their_fields() -> Result<()> {
    let site = site().await?;
    let _controllers = site.cluster.start_controllers().await?;
    let owner = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "00000000-0000-4000-8000-000000000000"}]);
    let metadata = json!({"uid": "1", "resourceVersion": "9", "ownerReferences": owner, "finalizers": ["a.test/hold"],
                          "annotations": {"bundle.hibernal.dev/elsewhere": "4"}});
    let labels = json!({"batch.kubernetes.io/controller-uid": "1", "controller-uid": "1"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}});
    let service = json!({"clusterIP": "10.96.0.7", "clusterIPs": ["10.96.0.7"], "ports": [{"port": 80}]});
    let exported = [
        object("v1", "ConfigMap", "owned", json!({"metadata": metadata})),
        object("v1", "Service", "addressed", json!({"metadata": metadata, "spec": service})),
        object(
            "batch/v1",
            "Job",
            "selected",
            json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": pod}}),
        ),
    ];
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]);
    let selector = json!({"clusterRoleSelectors": [{"matchLabels": {"part": "yes"}}]});
    let roles = [
        object(RBAC, "ClusterRole", "part", json!({"metadata": {"labels": {"part": "yes"}}, "rules": rules})),
        object(RBAC, "ClusterRole", "a whole", json!({"aggregationRule": selector, "rules": []})),
    ];
    assert_has(
        site.install(1, &[], &[&exported[..], &roles].concat(), true).await?,
        "Job demo/selected were not waited for",
    );

    let control = object("v1", "ConfigMap", "control", json!({"metadata": {"ownerReferences": owner}}));
    site.cluster.apply(&control).await?;
    let aggregated = async || site.cluster.kubectl(&["get", "clusterrole", "a whole", "-o=jsonpath={.rules}"]).await;
    eventually("the controllers to act", async || {
        ensure!(site.cluster.get(&control).await.is_err() && aggregated().await?.contains("pods"));
        Ok(())
    })
    .await?;
    for object in &exported {
        site.cluster.get(object).await?;
    }
    drop(_controllers);
    assert_eq!(site.install(2, &[], &roles, true).await?, "installed version 2 of demo");
    assert_has(aggregated().await?, "pods");
    assert_eq!(site.kubectl(&format!("get configmaps,services,jobs -n={DEMO} -o=name")).await?, "");
    Ok(())
}
