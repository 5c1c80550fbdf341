//! A condition that passes is waited out, and is not taken for the guest's fault.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Host, Operator, Relay, eventually};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{Lab, NAMESPACE, fixed, millis, seconds};

/// Lets the host open no further descriptor, or as many as before.
pub fn set_out_of_descriptors(host: &Host, is_out: bool) -> Result<()> {
    let (pid, maximum) = (Pid::from_raw(host.pid()? as i32), getrlimit(Resource::Nofile).maximum);
    Ok(prlimit(pid, Resource::Nofile, Rlimit { current: if is_out { Some(3) } else { maximum }, maximum }).map(drop)?)
}

#[tokio::test]
async fn a_lack_of_descriptors_loses_no_state_and_is_not_an_operators_fault() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0), Guest::Go(0)], fixed(millis(200))).await?;
    lab.host.swapped(&operators).await?;
    set_out_of_descriptors(&lab.host, true)?;
    ring.begin().await?;
    let newcomer = lab.probe("newcomer", &[], json!({})).await?;
    lab.printed(&newcomer, "waits for the node").await?;
    set_out_of_descriptors(&lab.host, false)?;
    ring.arrival().await?;
    newcomer.ready(&lab.cluster).await?;
    lab.undisturbed(&operators).await
}

#[tokio::test]
async fn a_guest_that_is_kept_from_the_cpu_is_not_spinning() -> Result<()> {
    let lab = Lab::start().await?;
    let probe = lab.probe("slow", &["spin"], json!({"resources": {"limits": {"cpu": "10m"}}})).await?;
    eventually("it to have computed for 15 s at its limit", async || {
        ensure!(lab.host.metrics().await?.of("hibernal_operator_cpu_seconds_total", &probe)? > 0.15);
        Ok(())
    })
    .await?;
    ensure!(!lab.host.log().contains("Spinning"), "it was reported as spinning");
    Ok(())
}

#[tokio::test]
async fn the_host_notices_that_its_own_connections_have_gone_silent() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    let relay = Relay::start(&lab.cluster).await?;
    lab.host.kubeconfig = relay.kubeconfig(lab.cluster.kubeconfig())?;
    lab.restart_host().await?;
    let probe = lab.probe("one", &[], json!({})).await?;
    probe.ready(&lab.cluster).await?;
    relay.freeze();
    let probe = probe.with(json!({"suspend": true})).apply(&lab.cluster).await?;
    probe.not_ready(&lab.cluster, "Suspended").await.map(drop)
}

#[tokio::test]
async fn operators_of_one_module_share_the_pauses_between_failed_compilations() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    lab.host.args.push("--compile-memory=8Mi".into());
    lab.restart_host().await?;
    let url = lab.host.add_file("ring.wasm", &Guest::Rust(0).module()?)?;
    let began = tokio::time::Instant::now();
    let mut operators = Vec::new();
    for at in 0..10 {
        operators.push(Operator::new(NAMESPACE, &format!("ring-{at}"), &url).apply(&lab.cluster).await?);
    }
    for operator in &operators {
        operator.not_ready(&lab.cluster, "CompileFailed").await?;
    }
    sleep(seconds(4)).await;
    let compilations = lab.host.log().matches("the cache has no code for it").count() as u32;
    ensure!(
        compilations <= began.elapsed().as_secs().ilog2() + 2,
        "{compilations} compilations in {:?}",
        began.elapsed()
    );
    Ok(())
}

#[tokio::test]
async fn a_retry_that_gets_further_says_so() -> Result<()> {
    let lab = Lab::start().await?;
    let url = format!("file://{}/late.wasm", lab.host.module_dir().display());
    let operator = Operator::new(NAMESPACE, "late", &url).apply(&lab.cluster).await?;
    operator.not_ready(&lab.cluster, "ModuleUnreadable").await?;
    // Go takes long to compile, and is not waited for.
    std::fs::rename(lab.host.add_file("whole.wasm", &Guest::Go(0).module()?)?.replace("file://", ""), &url[7..])?;
    operator.not_ready(&lab.cluster, "the module is being compiled").await.map(drop)
}
