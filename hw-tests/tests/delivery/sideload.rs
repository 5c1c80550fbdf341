//! Bundles on a stick.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use hibernal_hw_tests::{ControlPlane, Guest, Host, NODE_NAME, Ring, files_under};
use serde_json::{Value, json};

use crate::support::{DEMO, Site, Workstation, assert_has, config, from_store, module_path, sleeper, stored, trapping};

/// All that an install could change: the store's and the record's files, and the versions of the objects.
async fn state(site: &Site) -> Result<(Vec<(PathBuf, SystemTime)>, Vec<Value>)> {
    let folders = ["modules", "code", "bundles", "incoming"].map(|name| site.host.data_dir().join(name));
    let mut files: Vec<_> = folders.iter().flat_map(|folder| files_under(folder)).collect();
    files.sort();
    let files =
        files.into_iter().map(|file| Ok((file.clone(), file.metadata()?.modified()?))).collect::<Result<_>>()?;
    let mut versions = Vec::new();
    for object in [stored("a", b"").manifest(), config("settings", 0)] {
        versions.push(site.cluster.get(&object).await?["metadata"]["resourceVersion"].clone());
    }
    Ok((files, versions))
}

#[tokio::test]
async fn a_stick_waits_for_the_api_server_and_brings_all_that_an_operator_needs() -> Result<()> {
    let mut site = Site::new().await?;
    let module = site.ring_module(Guest::Rust(0)).await?;
    let object = |api: &str, kind: &str, name: &str, namespace: Option<&str>, mut rest: Value| {
        (rest["apiVersion"], rest["kind"]) = (api.into(), kind.into());
        rest["metadata"] = json!({"name": name, "namespace": namespace});
        rest
    };
    let rbac = "rbac.authorization.k8s.io";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({"spec": {
        "group": "ring.hibernal.dev",
        "scope": "Namespaced",
        "names": {"kind": "TestResource", "plural": "testresources"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    }});
    let token =
        |namespace| object("ring.hibernal.dev/v1", "TestResource", "t", Some(namespace), json!({"spec": {"nonce": 7}}));
    let env = json!([{"name": "IN_NAMESPACE", "value": "in"}, {"name": "OUT_NAMESPACE", "value": DEMO}]);
    let mut operator = stored("ring", &module).with(json!({"serviceAccountName": "ring", "env": env}));
    operator.namespace = "in".into();
    // Each comes before what it needs.
    let objects = [
        operator.manifest(),
        token("in"),
        object(
            &format!("{rbac}/v1"),
            "ClusterRoleBinding",
            "ring",
            None,
            json!({
                "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "ring"},
                "subjects": [{"kind": "ServiceAccount", "name": "ring", "namespace": "in"}],
            }),
        ),
        object(
            &format!("{rbac}/v1"),
            "ClusterRole",
            "ring",
            None,
            json!({
                "rules": [{"apiGroups": ["ring.hibernal.dev"], "resources": ["testresources"], "verbs": ["*"]}],
            }),
        ),
        object("v1", "ServiceAccount", "ring", Some("in"), json!({})),
        object(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            "testresources.ring.hibernal.dev",
            None,
            definition,
        ),
        object("v1", "Namespace", "in", None, json!({})),
    ];
    site.plug("RING.HIB", &site.workstation.bundle("ring", 1, &[&module], &objects).await?)?;
    site.plug("A-note.hib", b"not a bundle")?;

    site.cluster.stop();
    site.host.launch()?;
    assert_has(site.result("A-note.hib", false).await?, "not a signed bundle");
    assert!(!site.stick.join("RING.HIB.result").exists());
    site.cluster.resume().await?;
    assert_eq!(site.result("RING.HIB", true).await?, "installed version 1 of ring");
    let copied = hibernal_hw_tests::eventually("the copy", async || site.cluster.get(&token(DEMO)).await).await?;
    assert_eq!(copied["spec"]["nonce"], 7);
    site.event("BundleInstalled", "version 1 of ring").await?;
    site.event("BundleRefused", "A-note.hib").await
}

#[tokio::test]
async fn a_sideloaded_operator_runs_again_after_a_reboot_without_the_stick() -> Result<()> {
    let mut site = Site::start().await?;
    let mut ring = Ring::create(&site.cluster, "ring", 1).await?;
    let module = site.ring_module(Guest::Rust(0)).await?;
    let operator = from_store(ring.operator(0, ""), &module);
    let bundle = site.workstation.bundle("ring", 1, &[&module], &[operator.manifest()]).await?;
    site.sideload(&bundle, true).await?;
    ring.send().await?;

    fs::remove_dir_all(&site.stick)?;
    site.restart().await?;
    ring.send().await?;

    // The same stick mends a module that the disk has damaged, and an operator that the cluster has lost.
    site.host.kill();
    fs::write(module_path(&site.host.data_dir(), &module), b"rot")?;
    site.restart().await?;
    operator.not_ready(&site.cluster, "not in the store").await?;
    site.cluster.delete(&operator.manifest()).await?;
    fs::create_dir(&site.stick)?;
    site.sideload(&bundle, true).await?;
    ring.send().await.map(drop)
}

#[tokio::test]
async fn bad_bundles_and_repeats_change_nothing() -> Result<()> {
    let site = Site::start().await?;
    site.sideload(&site.workstation.demo(2).await?, true).await?;
    let before = state(&site).await?;

    let (next, module) = (site.workstation.demo(3).await?, sleeper("v3"));
    let mut altered = next.clone();
    altered[next.len() - 60] ^= 1;
    let named = |name, objects: Vec<Value>| {
        let (workstation, module) = (&site.workstation, &module);
        async move { workstation.bundle(name, 3, &[module], &[vec![config("settings", 3)], objects].concat()).await }
    };
    let mut elsewhere = config("other", 3);
    elsewhere["metadata"]["namespace"] = "nowhere".into();
    let unknown_kind = json!({"apiVersion": "a.test/v1", "kind": "Pump", "metadata": {"name": "p"}});
    let unknown_field = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "l"}, "spek": {}});
    let refused = [
        ("stranger", Workstation::new().await?.demo(3).await?, "not trusted"),
        ("altered", altered, "altered"),
        ("truncated", next[..next.len() - 9].to_vec(), "truncated"),
        ("empty", Vec::new(), "truncated"),
        ("replayed", site.workstation.demo(1).await?, "older than version 2"),
        ("reused", site.workstation.bundle("demo", 2, &[], &[config("settings", 3)]).await?, "other contents"),
        ("moduleless", named("demo", vec![stored("a", b"absent").manifest()]).await?, "not in the store"),
        ("homeless", named("demo", vec![elsewhere]).await?, r#"namespaces "nowhere" not found"#),
        ("kind", named("demo", vec![unknown_kind]).await?, "Pump p: the cluster does not serve this kind"),
        ("field", named("other", vec![unknown_field]).await?, "spek"),
        ("invalid", named("demo", vec![config("Not_A_Name", 3)]).await?, "Not_A_Name"),
    ];
    site.plug("again.hib", &site.workstation.demo(2).await?)?;
    for (name, bundle, _) in &refused {
        site.plug(&format!("{name}.hib"), bundle)?;
    }
    fs::File::create(site.stick.join("huge.hib"))?.set_len(hibernal_bundle::limits::BUNDLE + 1)?;

    for (name, _, cause) in &refused {
        assert_has(site.result(&format!("{name}.hib"), false).await?, cause);
        site.event("BundleRefused", &format!("{name}.hib")).await?;
    }
    assert_has(site.result("huge.hib", false).await?, "too large");
    assert_has(site.result("again.hib", true).await?, "already installed");
    assert_eq!(state(&site).await?, before);
    assert_eq!(site.host.log().matches("guest v2 started").count(), 1);

    // A copy that was cut short is taken up once it is whole.
    fs::remove_file(site.stick.join("truncated.hib.result"))?;
    site.plug("truncated.hib", &next)?;
    site.result("truncated.hib", true).await?;
    site.runs("a", &module).await
}

#[tokio::test]
async fn keys_are_trusted_by_flag_alone_and_can_be_rotated() -> Result<()> {
    let (mut site, successor) = (Site::new().await?, Workstation::new().await?);
    let settings = async |workstation: &Workstation, version| {
        workstation.bundle("demo", version, &[], &[config("settings", version)]).await
    };
    let trusting = std::mem::replace(&mut site.host.args, vec!["--sideload-dir".into(), site.stick.clone().into()]);
    site.restart().await?;
    assert_has(site.sideload(&settings(&site.workstation, 1).await?, false).await?, "no signing key is trusted");

    site.host.args = trusting;
    site.flag("--trust", successor.path("site.pub"));
    // By name, version 10 would come first and make version 9 a replay.
    site.plug("10.hib", &settings(&successor, 10).await?)?;
    site.plug("9.hib", &settings(&site.workstation, 9).await?)?;
    site.restart().await?;
    site.result("9.hib", true).await?;
    site.result("10.hib", true).await?;
    assert_eq!(site.configured("settings").await?, Some(10));
    Ok(())
}

#[tokio::test]
async fn the_previous_version_returns_when_the_new_module_does_not_run() -> Result<()> {
    let mut site = Site::start().await?;
    let (good, bad) = (sleeper("good"), trapping());
    let first = [stored("a", &good).manifest(), stored("dropped", &good).manifest(), config("settings", 1)];
    site.sideload(&site.workstation.bundle("demo", 1, &[&good], &first).await?, true).await?;
    site.cluster.apply(&config("by-hand", 0)).await?;

    let second = [stored("a", &bad).manifest(), config("settings", 2), config("by-hand", 2), config("new", 2)];
    site.plug("bad.hib", &site.workstation.bundle("demo", 2, &[&bad], &second).await?)?;
    let reason = site.result("bad.hib", false).await?;
    assert_has(&reason, "version 2 of demo was undone, and version 1 stays: WasmOperator demo/a did not become Ready");
    site.runs("a", &good).await?;
    site.runs("dropped", &good).await?;
    for (name, version) in [("settings", Some(1)), ("by-hand", Some(0)), ("new", None)] {
        assert_eq!(site.configured(name).await?, version, "{name}");
    }
    site.event("BundleUndone", "version 2 of demo").await?;

    // The stick stays in over a reboot, and the failed version is not tried again.
    let before = state(&site).await?.0;
    fs::remove_file(site.stick.join("bad.hib.result"))?;
    site.restart().await?;
    assert_eq!(site.result("bad.hib", false).await?, reason);
    assert_eq!(state(&site).await?.0, before);

    // Its number is free for a corrected bundle, which also takes away what it no longer has.
    site.sideload(&site.workstation.demo(2).await?, true).await?;
    site.runs("a", &sleeper("v2")).await?;
    assert!(site.cluster.get(&first[1]).await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_stick_keeps_the_result_of_each_device_that_it_visits() -> Result<()> {
    let (mut site, began) = (Site::start().await?, jiff::Timestamp::now() - jiff::SignedDuration::from_secs(1));
    site.plug("a.hib", &site.workstation.bundle("demo", 1, &[], &[config("settings", 1)]).await?)?;
    site.result("a.hib", true).await?;
    let (mut other, cluster) = (Host::new(&site.cluster)?, ControlPlane::start().await?);
    (other.kubeconfig, other.node_name) = (cluster.kubeconfig().into(), "shed".into());
    other.args = vec!["--sideload-dir".into(), site.stick.clone().into()];
    site.host.kill();
    other.launch()?;
    site.result("a.hib.shed", false).await?;
    for (device, ok) in [(NODE_NAME, true), ("shed", false)] {
        let result: Value = serde_json::from_slice(&fs::read(site.stick.join(format!("a.hib.{device}.result")))?)?;
        assert_eq!((&result["device"], &result["ok"]), (&json!(device), &json!(ok)));
        assert!(serde_json::from_value::<jiff::Timestamp>(result["time"].clone())? >= began);
    }
    site.result("a.hib", false).await.map(drop)
}
