//! Creating, changing, suspending and deleting operators, and what the host reports meanwhile.

use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, NODE_NAME, eventually};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{Lab, NAMESPACE, fixed, millis, seconds};

#[tokio::test]
async fn an_operator_is_created_changed_suspended_and_deleted_without_disturbing_others() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut others_ring, others) = lab.ring("others", &[Guest::Rust(0), Guest::Rust(1)], fixed(millis(200))).await?;
    let (mut ring, mut operators) = lab.ring("subject", &[Guest::Rust(0)], json!({})).await?;
    let operator = operators.remove(0);
    assert_eq!(operator.ready(&lab.cluster).await?.node, NODE_NAME);
    let status = std::fs::read_to_string(format!("/proc/{}/status", lab.host.pid()?))?;
    assert!(status.contains("THP_enabled:\t0"), "guests could get huge pages: {status}");
    others_ring.send().await?;

    let url = lab.host.add_guest(Guest::Rust(2)).await?;
    let operator = operator.with(json!({"module": {"url": url}})).apply(&lab.cluster).await?;
    lab.printed(&operator, &Guest::Rust(2).marker()).await?;
    assert_eq!(operator.ready(&lab.cluster).await?.restarts, 0, "a change is not a failure");
    ring.send().await?;
    others_ring.send().await?;

    let operator = operator.with(json!({"suspend": true})).apply(&lab.cluster).await?;
    operator.not_ready(&lab.cluster, "suspend").await?;
    let nonce = ring.begin().await?;
    others_ring.send().await?;
    sleep(seconds(1)).await;
    assert_eq!(ring.nonce_at(1).await?, Some(nonce - 1), "a suspended operator did work");

    let operator = operator.with(json!({"suspend": false})).apply(&lab.cluster).await?;
    operator.ready(&lab.cluster).await?;
    ring.arrival().await?;

    lab.cluster.delete(&operator.manifest()).await?;
    eventually("a deleted operator's metrics to go", async || {
        ensure!(lab.host.metrics().await?.resident(&operator).is_err(), "they are still there");
        Ok(())
    })
    .await?;
    let nonce = ring.begin().await?;
    others_ring.send().await?;
    sleep(seconds(1)).await;
    assert_eq!(ring.nonce_at(1).await?, Some(nonce - 1), "a deleted operator did work");
    assert!(lab.cluster.get(&operator.manifest()).await.is_err(), "the resource lingers");
    lab.undisturbed(&others).await
}

#[tokio::test]
async fn kubectl_shows_each_operators_state_and_events() -> Result<()> {
    let lab = Lab::start().await?;
    let healthy = lab.probe("healthy", &[], json!({})).await?;
    let failing = lab.probe("failing", &["exit 3"], json!({})).await?;
    let reason = healthy.ready(&lab.cluster).await?.reason;
    failing.reaches(&lab.cluster, "a restart", |status| status.restarts > 0).await?;

    let table = lab.cluster.kubectl(&["get", "wasmoperators", "--namespace", NAMESPACE, "healthy"]).await?;
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["NAME", "READY", "REASON", "RESTARTS", "POLICY", "NODE", "AGE"]);
    assert_eq!(rows[1][..6], ["healthy", "True", &reason, "0", "Predictive", NODE_NAME]);

    for (name, kind, text) in [("healthy", "Normal", "Running"), ("failing", "Warning", "Exited")] {
        let selector =
            format!("--field-selector=involvedObject.kind=WasmOperator,involvedObject.name={name},type={kind}");
        let columns = "--output=custom-columns=REASON:.reason,MESSAGE:.message";
        eventually(&format!("a {kind} Event about {name}"), async || {
            let events = lab.cluster.kubectl(&["get", "events", "--namespace", NAMESPACE, &selector, columns]).await?;
            ensure!(events.contains(text), "there are only these:\n{events}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn systemd_hears_of_readiness_and_is_fed_its_watchdog() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    let path = lab.host.dir().join("notify");
    let socket = UnixDatagram::bind(&path)?;
    socket.set_nonblocking(true)?;
    lab.host.env = vec![("NOTIFY_SOCKET".into(), path.into()), ("WATCHDOG_USEC".into(), "2000000".into())];
    // systemd names the process that must feed the watchdog.
    lab.host.wrapper = ["sh", "-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"].map(Into::into).into();
    lab.restart_host().await?;

    let hear = async |wanted: &str| {
        eventually(wanted, async || {
            let mut message = [0; 4096];
            loop {
                let length = socket.recv(&mut message).context("nothing more was sent")?;
                if str::from_utf8(&message[..length])?.lines().any(|line| line == wanted) {
                    return Ok(());
                }
            }
        })
        .await
    };
    hear("READY=1").await?;

    // Guests that spin on every core must not starve the watchdog.
    for name in ["first", "second"] {
        let spinner = lab.probe(name, &["echo begun", "spin"], json!({})).await?;
        lab.answer(&spinner, 0).await?;
    }
    while socket.recv(&mut [0; 4096]).is_ok() {}
    let start = std::time::Instant::now();
    for _ in 0..4 {
        hear("WATCHDOG=1").await?;
    }
    assert!(start.elapsed() < 4 * seconds(2), "four feeds took {:?}", start.elapsed());

    assert!(lab.host.terminate().await?.success(), "SIGTERM must end the host cleanly");
    Ok(())
}
