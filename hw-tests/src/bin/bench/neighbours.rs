//! What spinning BestEffort operators cost a LatencyCritical ring, and how soon an operator gets to work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, Operator, eventually, probe_module};
use serde_json::json;

use crate::hosted::{Hosted, never_swapping};
use crate::lab::Lab;
use crate::results::{Latency, Neighbours};

const SPINNERS: usize = 4;
/// The spinners are on and off by turns, so that noise falls on both alike.
const ROUNDS: usize = 10;
/// Each round has this many times the usual laps, because a 99th percentile needs many.
const MORE_LAPS: usize = 5;
const CPU: &str = "hibernal_operator_cpu_seconds_total";

/// Measures a ring of `guests`.
pub async fn run(lab: &Lab<'_>, guests: &[Guest]) -> Result<Neighbours> {
    let mut hosted = Hosted::prepare(lab, guests, never_swapping()).await?;
    hosted.change(json!({"priority": "LatencyCritical"})).await?;
    hosted.host.args.push("--log-level=debug".into());
    hosted.launch(None).await?;
    let first_request_ms = restart_each(lab, &mut hosted).await?;

    let url = hosted.host.add_module("probe.wasm", &probe_module()?).await?;
    let spinners: Vec<_> = (0..SPINNERS)
        .map(|number| Operator::new(&hosted.operators[0].namespace, &format!("spinner-{number}"), &url))
        .map(|spinner| spinner.with(json!({"args": ["spin"], "priority": "BestEffort"})))
        .collect();

    let (mut alone, mut crowded) = (Latency::default(), Latency::default());
    let (mut used, mut spun) = (vec![0.0; SPINNERS], Duration::ZERO);
    for _ in 0..ROUNDS {
        set_spinning(lab, &hosted, &spinners, true).await?;
        let (before, began) = (cpu_seconds(&hosted, &spinners).await?, Instant::now());
        round(lab, &mut hosted, &mut crowded).await?;
        spun += began.elapsed();
        for ((used, before), after) in used.iter_mut().zip(before).zip(cpu_seconds(&hosted, &spinners).await?) {
            *used += after - before;
        }
        set_spinning(lab, &hosted, &spinners, false).await?;
        round(lab, &mut hosted, &mut alone).await?;
    }
    let spinner_cores = used.iter().map(|seconds| seconds / spun.as_secs_f64()).collect();
    Ok(Neighbours { alone: alone.spread(), crowded: crowded.spread(), spinner_cores, first_request_ms })
}

async fn round(lab: &Lab<'_>, hosted: &mut Hosted<'_>, latency: &mut Latency) -> Result<()> {
    for _ in 0..MORE_LAPS * lab.plan.laps {
        latency.add(hosted.lap().await?, hosted.operators.len());
    }
    Ok(())
}

async fn cpu_seconds(hosted: &Hosted<'_>, operators: &[Operator]) -> Result<Vec<f64>> {
    let metrics = hosted.host.metrics().await?;
    operators.iter().map(|operator| metrics.of(CPU, operator)).collect()
}

/// Returns once every spinner is using the CPU, or none is.
async fn set_spinning(lab: &Lab<'_>, hosted: &Hosted<'_>, spinners: &[Operator], spinning: bool) -> Result<()> {
    for spinner in spinners {
        spinner.clone().with(json!({"suspend": !spinning})).apply(&lab.cluster).await?;
    }
    eventually("the spinners to start or stop", async || {
        let before = cpu_seconds(hosted, spinners).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        let after = cpu_seconds(hosted, spinners).await?;
        ensure!(before.iter().zip(&after).all(|(before, after)| (after > before) == spinning), "{before:?}, {after:?}");
        Ok(())
    })
    .await
}

/// Restarts the operators one at a time, and gives the times to their first requests as the daemon logs them.
async fn restart_each(lab: &Lab<'_>, hosted: &mut Hosted<'_>) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    for operator in &hosted.operators {
        let seen = hosted.host.log().len();
        operator.clone().with(json!({"env": [{"name": "AGAIN", "value": "1"}]})).apply(&lab.cluster).await?;
        let report = format!("{}/{}: its first API request came after ", operator.namespace, operator.name);
        let logged = async || {
            let log = hosted.host.log();
            let (_, rest) = log[seen..].split_once(&report).context("it is not in the log")?;
            Ok(rest.split_once(" ms").context("the line is not whole")?.0.parse()?)
        };
        times.push(eventually("a restarted operator's first request", logged).await?);
    }
    hosted.lap().await?;
    Ok(times)
}
