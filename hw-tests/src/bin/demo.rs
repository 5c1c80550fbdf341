//! `make demo`: a ring of operators on a local control plane, swapping out and waking.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use hibernal_hw_tests::{ControlPlane, Guest, Host, Operator, Ring};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

const OPERATORS: u16 = 10;
const ROUNDS: usize = 3;
const IDLE: Duration = Duration::from_secs(2);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("demo: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<()> {
    let stay = match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => false,
        [flag] if flag == "--stay" => true,
        other => bail!("cannot use {other:?}; the only flag is --stay, which keeps the cluster until Ctrl-C"),
    };
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // However this ends, dropping the demo stops its processes and deletes their folders.
    tokio::select! {
        biased;
        _ = interrupt.recv() => println!(),
        _ = terminate.recv() => {}
        _ = hangup.recv() => return Ok(()),
        outcome = demo(stay) => outcome?,
    }
    println!("Stopped the host and the control plane, and deleted their files.");
    Ok(())
}

async fn demo(stay: bool) -> Result<()> {
    println!("Starting a Kubernetes control plane on loopback...");
    let cluster = ControlPlane::start().await?;
    println!("It is {} at {}. Starting hibernald...", cluster.kind(), cluster.url());
    let mut host = Host::start(&cluster, &[]).await?;
    host.quiet = true;

    println!("Starting {OPERATORS} distinct kube-rs operators. The first run compiles each, in a few seconds...\n");
    let mut ring = Ring::create(&cluster, "demo", OPERATORS.into()).await?;
    let guests: Vec<Guest> = (0..OPERATORS).map(Guest::Rust).collect();
    let spec = json!({"idle": {"policy": "Fixed", "after": format!("{}s", IDLE.as_secs())}});
    let operators = ring.deploy(&cluster, &host, &guests, spec).await?;
    ring.send().await?;
    println!(
        "$ kubectl get wasmoperators -n demo\n{}",
        cluster.kubectl(&["get", "wasmoperators", "-n", "demo"]).await?
    );

    println!("Each operator copies an object to the next one's namespace, and is swapped out after {IDLE:?} idle.");
    println!("# is an operator in memory, and . is one on disk. Memory is hibernald's PSS.\n");
    let (mut awake, mut asleep) = (0.0, 0.0);
    for _ in 0..ROUNDS {
        host.swapped(&operators).await?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        asleep = report(&host, &operators, "idle").await?;
        let latency = ring.send().await?;
        awake = report(&host, &operators, &format!("a change woke them and went round in {latency:.0?}")).await?;
    }
    let mut restarts = 0;
    for operator in &operators {
        restarts += operator.status(&cluster).await?.restarts;
    }
    let saved = awake - asleep;
    println!(
        "\nSwapping saved {saved:.1} of {awake:.1} MiB ({:.0}%), with {restarts} restarts.",
        100.0 * saved / awake
    );

    if stay {
        println!("\nLook around from another terminal, and press Ctrl-C here to finish:");
        println!("  export KUBECONFIG={}", cluster.kubeconfig().display());
        println!("  {} get wasmoperators -A", hibernal_hw_tests::tool("kubectl").await?.display());
        println!("  curl http://{}/metrics", host.metrics_addr());
        println!("Your own modules can go into {}", host.module_dir().display());
        std::future::pending::<()>().await;
    }
    Ok(())
}

/// Prints who is in memory, and returns the host's memory in MiB.
async fn report(host: &Host, operators: &[Operator], remark: &str) -> Result<f64> {
    let metrics = host.metrics().await?;
    let marks = operators.iter().map(|operator| Ok(if metrics.resident(operator)? { '#' } else { '.' }));
    let marks = marks.collect::<Result<String>>()?;
    let memory = host.pss()? as f64 / f64::from(1 << 20);
    println!("  [{marks}] {memory:6.1} MiB  {remark}");
    Ok(memory)
}
