//! The operators that come with the image, turned on as a user does it, with only the rights that they ask for.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{ControlPlane, Host, Operator, Process, cache_dir, eventually, output, repository};
use serde_json::{Value, json};

use crate::device::{User, text, until};

/// A host whose root file system is a scratch folder with the operators `installed`, and on which `name` is turned on.
async fn turn_on(cluster: &ControlPlane, name: &str, installed: &[&str]) -> Result<(Host, Operator)> {
    let mut host = Host::new(cluster)?;
    let mut install = Command::new(repository().join("operators/shipped/install"));
    install.arg(env::consts::ARCH).arg(host.dir()).args(installed);
    output(install).await?;
    let share = host.dir().join("usr/share/hibernal");
    host.args =
        vec!["--module-dir".into(), share.join("operators").into(), "--code-dir".into(), share.join("code").into()];
    host.restart(cluster).await?;

    let manifests = User(cluster.kubeconfig().into()).run(&["shipped", name]).await?.ok()?;
    let file = host.dir().join("manifests.yaml");
    fs::write(&file, manifests.replace("/usr/share/hibernal", text(&share)))?;
    cluster.kubectl(&["apply", "--validate=false", "-f", text(&file)]).await?;
    Ok((host, Operator::new(&format!("hibernal-{name}"), name, "")))
}

async fn patch(cluster: &ControlPlane, operator: &Operator, spec: Value) -> Result<()> {
    let patch = json!({"spec": spec}).to_string();
    let args = ["patch", "wop", &operator.name, "-n", &operator.namespace, "--type=merge", "-p", &patch];
    cluster.kubectl(&args).await.map(drop)
}

/// A ConfigMap or a Secret with one key. The values in these tests are valid base64.
fn holding(kind: &str, namespace: &str, name: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, "data": {"key": value}})
}

async fn has_event(cluster: &ControlPlane, namespace: &str, reason: &str) -> Result<()> {
    until(reason, async || Ok(cluster.kubectl(&["get", "events", "-n", namespace]).await?.contains(reason))).await
}

fn workload(kind: &str, name: &str, opted_in: bool) -> Value {
    let pod = json!({
        "containers": [{"name": "app", "image": "app", "envFrom": [{"secretRef": {"name": "password"}}]}],
        "volumes": [{"name": "settings", "configMap": {"name": "settings"}}],
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": "app", "labels": {"hibernal.dev/reload": opted_in.to_string()}},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}},
    })
}

#[tokio::test]
async fn the_reloader_restarts_workloads_that_opt_in_and_only_for_new_data() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let (host, operator) = turn_on(&cluster, "reloader", &["reloader"]).await?;
    patch(&cluster, &operator, json!({"idle": {"policy": "Fixed", "after": "1s"}})).await?;
    cluster.namespace("app").await?;
    let workloads = ["DaemonSet", "Deployment", "StatefulSet"].map(|kind| workload(kind, "web", true));
    let bystander = workload("Deployment", "bystander", false);
    let settings = |value| holding("ConfigMap", "app", "settings", value);
    for object in
        [&settings("aaaa"), &holding("Secret", "app", "password", "aaaa"), &bystander].into_iter().chain(&workloads)
    {
        cluster.apply(object).await?;
    }
    // Each workload's record and Pod template, once every record differs from the one `before`.
    let after = async |before: &[(Value, Value)]| {
        eventually("a new record on each workload", async || {
            let mut now = Vec::new();
            for (index, workload) in workloads.iter().enumerate() {
                let live = cluster.get(workload).await?;
                let record = live["metadata"]["annotations"]["hibernal.dev/reload-record"].clone();
                ensure!(record != before.get(index).map_or(Value::Null, |(old, _)| old.clone()), "{live}");
                now.push((record, live["spec"]["template"]["metadata"]["annotations"].clone()));
            }
            Ok(now)
        })
        .await
    };
    let restarted = |before: &[(Value, Value)], now: &[(Value, Value)]| before.iter().zip(now).all(|(a, b)| a.1 != b.1);

    let first = after(&[]).await?;
    ensure!(first.iter().all(|(_, template)| template.is_null()), "opting in restarted something: {first:?}");
    ensure!(!host.log().contains("compiling"), "the shipped code was not used");

    host.swapped(std::slice::from_ref(&operator)).await?;
    cluster.apply(&settings("bbbb")).await?;
    let second = after(&first).await?;
    ensure!(restarted(&first, &second));
    has_event(&cluster, "app", "ConfigurationChanged").await?;

    // A label is not data, and a change is not missed while the operator is off.
    cluster.kubectl(&["label", "-n", "app", "configmap/settings", "a=b"]).await?;
    patch(&cluster, &operator, json!({"suspend": true})).await?;
    operator.not_ready(&cluster, "suspend").await?;
    cluster.apply(&holding("Secret", "app", "password", "bbbb")).await?;
    patch(&cluster, &operator, json!({"suspend": false})).await?;
    ensure!(restarted(&second, &after(&second).await?));

    until("six restarts", async || Ok(host.log().matches("restarted ").count() == 6)).await?;
    ensure!(host.log().matches("app/web: Secret/password changed").count() == 3);
    ensure!(cluster.get(&bystander).await?["metadata"]["generation"] == 1);
    Ok(())
}

#[tokio::test]
async fn the_replicator_copies_what_both_sides_agree_on() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let (host, _) = turn_on(&cluster, "replicator", &[]).await?;
    let mut native = Command::new(cache_dir().join("go-out/replicator"));
    native.env("KUBECONFIG", cluster.kubeconfig_for("system:serviceaccount:hibernal-replicator:replicator", None)?);
    let log = host.dir().join("replicator.log");
    let _running = Process::spawn(native, &log).context("run `make replicator-native`")?;
    replicates(&cluster).await.with_context(|| fs::read_to_string(&log).unwrap_or_default())
}

#[tokio::test]
#[ignore = "compiles a Go module; run `make test-authoring`"]
async fn the_replicator_runs_from_its_shipped_code_and_sleeps() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let (host, operator) = turn_on(&cluster, "replicator", &["replicator"]).await?;
    patch(&cluster, &operator, json!({"idle": {"policy": "Fixed", "after": "1s"}})).await?;
    host.swapped(std::slice::from_ref(&operator)).await?;
    replicates(&cluster).await?;
    host.swapped(&[operator]).await?;
    ensure!(!host.log().contains("compiling"), "the shipped code was not used");
    Ok(())
}

async fn replicates(cluster: &ControlPlane) -> Result<()> {
    let ask = async |namespace: &str, from: &str| {
        let metadata = json!({"name": namespace, "annotations": {"hibernal.dev/replicate-from": from}});
        cluster.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await
    };
    let source = |kind, name, value| {
        let mut source = holding(kind, "shared", name, value);
        source["metadata"]["labels"] = json!({"hibernal.dev/replicate": "true"});
        if kind == "Secret" {
            source["metadata"]["annotations"] = json!({"hibernal.dev/replicate-to": "team-*"});
        }
        source
    };
    // Waits until a namespace's objects are these, each as NAME=VALUE.
    let holds = async |namespace: &str, expected: &str| {
        let format = "jsonpath={range .items[*]}{.metadata.name}={.data.key}{.type} {end}";
        eventually(&format!("{expected:?} in {namespace}"), async || {
            let found = cluster.kubectl(&["get", "configmaps,secrets", "-n", namespace, "-o", format]).await?;
            ensure!(found.replace("Opaque", "").trim() == expected, "there is {found:?}");
            Ok(())
        })
        .await
    };
    for namespace in ["shared", "team-silent"] {
        cluster.namespace(namespace).await?;
    }
    for namespace in ["team-a", "outsider"] {
        ask(namespace, "shared").await?;
    }
    for object in [
        holding("ConfigMap", "team-a", "taken", "mine"),
        holding("Secret", "shared", "private", "aaaa"),
        source("Secret", "login", "aaaa"),
        source("ConfigMap", "roots", "aaaa"),
        source("ConfigMap", "taken", "aaaa"),
    ] {
        cluster.apply(&object).await?;
    }
    holds("team-a", "roots=aaaa taken=mine login=aaaa").await?;
    holds("outsider", "roots=aaaa taken=aaaa").await?;
    has_event(cluster, "team-a", "NotReplicated").await?;

    // A source changes, a copy is edited, and a Secret comes back with a type that its copy cannot be given.
    cluster.apply(&source("ConfigMap", "roots", "bbbb")).await?;
    cluster.apply(&holding("ConfigMap", "outsider", "taken", "edit")).await?;
    let mut retyped = source("Secret", "login", "bbbb");
    retyped["type"] = "/other".into();
    cluster.delete(&retyped).await?;
    cluster.apply(&retyped).await?;
    holds("team-a", "roots=bbbb taken=mine login=bbbb/other").await?;
    holds("outsider", "roots=bbbb taken=aaaa").await?;

    // Either side can withdraw.
    cluster.apply(&holding("ConfigMap", "shared", "roots", "bbbb")).await?;
    holds("outsider", "taken=aaaa").await?;
    ask("team-a", "").await?;
    holds("team-a", "taken=mine").await?;
    holds("team-silent", "").await
}
