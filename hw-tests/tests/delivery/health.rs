//! A version is kept only if its programs work.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Ring, eventually, probe_module};
use serde_json::{Value, json};

use crate::support::{DEMO, Site, assert_has, config, object, stored};

const RBAC: &str = "rbac.authorization.k8s.io";

/// A Role and its binding to the `default` ServiceAccount.
fn right(name: &str, group: &str, resource: &str, verbs: &[&str]) -> Vec<Value> {
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": DEMO}],
    });
    let role = json!({"rules": [{"apiGroups": [group], "resources": [resource], "verbs": verbs}]});
    [("Role", role), ("RoleBinding", binding)]
        .map(|(kind, fields)| object(&format!("{RBAC}/v1"), kind, name, fields))
        .into()
}

#[tokio::test]
async fn a_version_that_lacks_or_prunes_a_needed_right_is_undone_and_names_it() -> Result<()> {
    let site = Site::start().await?;
    let (_definition, ring) = (Ring::create(&site.cluster, "ring", 1).await?, site.ring_module(Guest::Rust(0)).await?);
    site.cluster.apply(&object("ring.hibernal.dev/v1", "TestResource", "t", json!({"spec": {"nonce": 1}}))).await?;
    let env = json!([{"name": "IN_NAMESPACE", "value": DEMO}, {"name": "OUT_NAMESPACE", "value": DEMO}]);
    let operator = stored("a", &ring).with(json!({"env": env}));
    let [read, write] = [("read", &["list", "watch"][..]), ("write", &["patch"])]
        .map(|(name, verbs)| right(name, "ring.hibernal.dev", "testresources", verbs));
    let install = async |version, rights: &[&[Value]], ok| {
        site.install(version, &[&ring], &[rights.concat(), vec![operator.manifest()]].concat(), ok).await
    };

    let reason = install(1, &[&read], false).await?;
    assert_has(
        &reason,
        r#"Forbidden: the ServiceAccount demo/default may not patch testresources in the namespace "demo""#,
    );
    assert_has(&reason, r#"{apiGroups: ["ring.hibernal.dev"], resources: [testresources], verbs: [patch]}"#);
    install(2, &[&read, &write], true).await?;
    // Its watch is open, so nothing would show until that is renewed.
    let reason = install(3, &[&write], false).await?;
    assert!(reason.contains("was undone, and version 2 stays") && reason.contains("verbs: [list, watch]"), "{reason}");
    site.cluster.get(&read[1]).await?;
    operator.ready(&site.cluster).await.map(drop)
}

#[tokio::test]
async fn one_refusal_among_successes_is_a_note_and_a_new_right_mends_the_rest() -> Result<()> {
    let site = Site::start().await?;
    let url = site.host.add_module("probe.wasm", &probe_module()?).await?;
    let user = site.cluster.service_account(DEMO, "default").await?;
    site.cluster.grant(&user, Some(DEMO), "", "configmaps", &["list", "patch"]).await?;
    let get = |resource| format!("request GET /api/v1/namespaces/{DEMO}/{resource}");
    let apply = format!(
        "request PATCH /api/v1/namespaces/{DEMO}/configmaps/new?fieldManager=a\nContent-Type: application/apply-patch+yaml\n\n{}",
        config("new", 1)
    );
    let start = async |name, steps: &[&String]| {
        hibernal_hw_tests::Operator::new(DEMO, name, &url).with(json!({"args": steps})).apply(&site.cluster).await
    };
    let curious = start("curious", &[&get("configmaps"), &get("pods")]).await?;
    let refused = start("refused", &[&get("secrets/a")]).await?;
    let maker = start("maker", &[&get("configmaps"), &apply, &apply, &apply]).await?;
    curious
        .reaches(&site.cluster, "a note", |it| it.ready == Some(true) && it.message.contains("may not list pods"))
        .await?;
    assert_eq!(refused.not_ready(&site.cluster, "may not get secrets").await?.reason, "Forbidden");
    maker.not_ready(&site.cluster, "may not create configmaps").await?;
    let metrics = site.host.metrics().await?;
    assert_eq!(
        [metrics.of("hibernal_operator_ready", &curious)?, metrics.of("hibernal_operator_ready", &refused)?],
        [1.0, 0.0]
    );

    site.cluster.grant(&user, Some(DEMO), "", "secrets", &["get"]).await?;
    assert_eq!(refused.ready(&site.cluster).await?.message, "the operator is running");
    Ok(())
}

#[tokio::test]
async fn a_deployment_is_waited_for_where_a_kubelet_has_reported() -> Result<()> {
    let site = Site::start().await?;
    let _controllers = site.cluster.start_controllers().await?;
    site.cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "pods"}})).await?;
    site.kubectl(
        r#"patch node pods --subresource=status -p={"status":{"conditions":[{"type":"Ready","status":"True"}]}}"#,
    )
    .await?;
    let deployment = |deadline: u32| {
        let container = json!({"name": "a", "image": "a", "envFrom": [{"configMapRef": {"name": "settings"}}]});
        let pod = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}});
        let spec =
            json!({"progressDeadlineSeconds": deadline, "selector": {"matchLabels": {"a": "b"}}, "template": pod});
        object("apps/v1", "Deployment", "a", json!({"spec": spec}))
    };
    site.plug("1.hib", &site.workstation.bundle("demo", 1, &[], &[config("settings", 1), deployment(600)]).await?)?;
    // In the kubelet's place.
    let running = r#"{"status":{"phase":"Running","conditions":[{"type":"Ready","status":"True"}]}}"#;
    eventually("a Pod", async || {
        let pod = site.kubectl("get pods -n=demo -o=name").await?;
        ensure!(!pod.is_empty() && !site.stick.join("1.hib.result").exists());
        site.kubectl(&format!("patch -n=demo {pod} --subresource=status -p={running}")).await
    })
    .await?;
    assert_eq!(site.result("1.hib", true).await?, "installed version 1 of demo");

    // Its new settings need a new Pod, which never runs.
    let reason = site.install(2, &[], &[config("settings", 2), deployment(2)], false).await?;
    assert_has(reason, "version 1 stays: Deployment demo/a did not become Ready: ProgressDeadlineExceeded");
    assert_eq!(site.configured("settings").await?, Some(1));
    Ok(())
}
