//! The memory that the daemon holds for its guests is bounded.

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_hw_tests::{Guest, Operator, Ring, eventually, probe_module};
use serde_json::json;

use crate::support::{Lab, NAMESPACE, config_map, fixed, millis};

async fn lab_with_100_mib() -> Result<Lab> {
    let mut lab = Lab::prepare().await?;
    lab.host.args.push("--memory-budget=100Mi".into());
    lab.restart_host().await?;
    Ok(lab)
}

fn check_peak(lab: &Lab) -> Result<()> {
    let peak = lab.host.proc_number("status", "VmHWM:")? >> 10;
    println!("the daemon peaked at {peak} MiB");
    ensure!(peak < 130, "the daemon peaked at {peak} MiB");
    Ok(())
}

async fn start_all(lab: &Lab, operators: impl Iterator<Item = Operator>) -> Result<Vec<Operator>> {
    let applied = stream::iter(operators).map(|operator| operator.apply(&lab.cluster)).buffered(8);
    let operators: Vec<_> = applied.try_collect().await?;
    for operator in &operators {
        operator.ready(&lab.cluster).await?;
    }
    lab.host.swapped(&operators).await?;
    Ok(operators)
}

#[tokio::test]
async fn the_budget_holds_when_a_large_event_wakes_60_sleepers() -> Result<()> {
    let lab = lab_with_100_mib().await?;
    let (mut ring, url) = (Ring::create(&lab.cluster, "ring", 60).await?, lab.host.add_guest(Guest::Rust(0)).await?);
    let sleepers = (0..60).map(|hop| {
        let mut operator = ring.operator(hop, &url).with(fixed(millis(1000)));
        operator.spec["env"][0]["value"] = ring.namespace(0).into();
        operator
    });
    let sleepers = start_all(&lab, sleepers).await?;
    let nonce = ring.begin_with_padding(1_200_000).await?;
    for stop in 1..=60 {
        eventually("the change to be passed on", async || {
            ensure!(ring.nonce_at(stop).await? == Some(nonce));
            Ok(())
        })
        .await?;
    }
    check_peak(&lab)?;
    lab.undisturbed(&sleepers).await
}

#[tokio::test]
async fn the_budget_holds_when_a_guest_never_reads_250_watches() -> Result<()> {
    let lab = lab_with_100_mib().await?;
    lab.cluster.grant("system:serviceaccount:lab:default", Some(NAMESPACE), "", "configmaps", &["watch"]).await?;
    lab.cluster.apply(&config_map("large", json!({"a": "x".repeat(1_000_000)}))).await?;
    let step = format!("unread 250 /api/v1/namespaces/{NAMESPACE}/configmaps?watch=true");
    let probe = lab.probe("deaf", &[&step], json!({"resources": {"limits": {"memory": "16Mi"}}})).await?;
    assert_eq!(lab.answer(&probe, 0).await?, "250");
    check_peak(&lab)?;
    let counted = lab.host.metrics().await?.of("hibernal_operator_watch_buffer_bytes", &probe)?;
    ensure!((1e6..20e6).contains(&counted), "{counted} bytes are counted");
    Ok(())
}

#[tokio::test]
async fn three_small_mounts_cost_a_sleeper_at_most_32_kib_and_no_descriptor() -> Result<()> {
    const COUNT: usize = 100;
    let lab = Lab::start().await?;
    let url = lab.host.add_module("probe.wasm", &probe_module()?).await?;
    let add = async |group: &str, count, mounts: usize| {
        let mut operators = Vec::new();
        for name in (0..count).map(|at| format!("{group}-{at}")) {
            let mut operator = Operator::new(NAMESPACE, &name, &url).with(fixed(millis(100)));
            for name in (0..mounts).map(|at| format!("{name}-{at}")) {
                lab.cluster.apply(&config_map(&name, json!({"a": "b"}))).await?;
                let (volume, mount) = (
                    json!({"name": name, "configMap": {"name": name}}),
                    json!({"name": name, "mountPath": format!("/{name}")}),
                );
                operator = operator.with(json!({"volumes": [volume], "volumeMounts": [mount]}));
            }
            operators.push(operator);
        }
        start_all(&lab, operators.into_iter()).await
    };
    let measure = || anyhow::Ok((lab.host.private_bytes()? as i64, lab.host.descriptors()?.len()));
    // The heap is trimmed a moment after the last guest has left it.
    let settled = async || {
        eventually("the memory to stop falling", async || {
            let before = measure()?;
            tokio::time::sleep(millis(3000)).await;
            measure().and_then(|after| (after.0 >= before.0).then_some(after).context("it still falls"))
        })
        .await
    };
    add("first", 5, 3).await?;
    let before = settled().await?;
    add("plain", COUNT, 0).await?;
    let plain = settled().await?;
    add("mounting", COUNT, 3).await?;
    settled().await?;
    eventually("the mounts to cost little", async || {
        let (mounting, each) = (measure()?, |bytes| bytes / COUNT as i64 / 1024);
        let (without, with) = (each(plain.0 - before.0), each(mounting.0 - plain.0));
        ensure!(
            with - without <= 32 && mounting.1 < plain.1 + 10,
            "{with} KiB against {without}, and {} descriptors",
            mounting.1
        );
        println!("a sleeper takes {without} KiB, and {with} KiB with three mounts");
        Ok(())
    })
    .await
}
