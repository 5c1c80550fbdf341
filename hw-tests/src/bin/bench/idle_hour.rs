//! What a host costs, under the default policy, while nothing happens.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hibernal_hw_tests::Guest;
use serde_json::json;

use crate::hosted::{Hosted, check_no_restarts};
use crate::lab::Lab;
use crate::results::{IdleHour, Shape};
use crate::usage;

/// How often the figures so far are saved, so that an interrupted run is not lost.
const SAVE_EVERY: Duration = Duration::from_secs(60);

/// Totals that only grow.
struct Counters {
    at: Instant,
    cpu_seconds: f64,
    written_mib: f64,
    swap_ins: u64,
    datastore_writes: BTreeMap<String, u64>,
}

impl Counters {
    async fn read(lab: &Lab<'_>, hosted: &Hosted<'_>) -> Result<Self> {
        let request = http::Request::get("/metrics").body(Vec::new())?;
        let datastore_writes = datastore_writes(&lab.cluster.client().request_text(request).await?);
        ensure!(!datastore_writes.is_empty(), "the API server's metrics have no etcd_requests_total");
        let pid = hosted.host.pid()?;
        Ok(Self {
            swap_ins: hosted.host.metrics().await?.sum("hibernal_swap_ins_total") as u64,
            at: Instant::now(),
            cpu_seconds: usage::cpu_seconds(pid)?,
            written_mib: usage::written(pid)?,
            datastore_writes,
        })
    }
}

/// Runs `guests` and one Go operator, sends a last change, lets the host settle and then watches it.
pub async fn run(lab: &Lab<'_>, mut guests: Vec<Guest>) -> Result<()> {
    guests.push(Guest::Go(0));
    let shape = Shape { operators: guests.len(), modules: guests.len(), heap_mib: 0 };
    let mut hosted = Hosted::prepare(lab, &guests, json!({})).await?;
    hosted.launch(None).await?;
    hosted.laps(2).await?;
    eprintln!("  hibernald is process {}; settling for {:?}", hosted.host.pid()?, lab.plan.settle);
    tokio::time::sleep(lab.plan.settle).await;

    let names = guests.iter().zip(&hosted.operators).map(|(guest, operator)| match guest {
        Guest::Go(_) => "go".to_owned(),
        Guest::Rust(_) => operator.name.clone(),
    });
    let names: Vec<String> = names.collect();
    let first = Counters::read(lab, &hosted).await?;
    let mut swapped = vec![0_u32; guests.len()];
    let (mut samples, mut saved, mut finished) = (0, first.at, false);
    // About as often as Prometheus would scrape. Uneven gaps cannot fall into step with an operator's timers.
    let mut gaps = fastrand::Rng::with_seed(1);
    while !finished {
        tokio::time::sleep(Duration::from_millis(gaps.u64(10_000..20_000))).await;
        // Before the sample, which makes the host allocate.
        let memory = hosted.memory()?;
        let metrics = hosted.host.metrics().await?;
        for (count, operator) in swapped.iter_mut().zip(&hosted.operators) {
            *count += u32::from(!metrics.resident(operator)?);
        }
        samples += 1;
        finished = first.at.elapsed() >= lab.plan.duration;
        if !finished && saved.elapsed() < SAVE_EVERY {
            continue;
        }

        let now = Counters::read(lab, &hosted).await?;
        saved = now.at;
        let seconds = (now.at - first.at).as_secs_f64();
        let shares = swapped.iter().map(|&count| 100.0 * f64::from(count) / f64::from(samples));
        let mut datastore_writes = now.datastore_writes;
        datastore_writes.retain(|resource, count| {
            *count -= first.datastore_writes.get(resource).unwrap_or(&0);
            *count > 0
        });
        let figures = IdleHour {
            settle_seconds: lab.plan.settle.as_secs_f64(),
            seconds,
            samples,
            swapped_percent: names.iter().cloned().zip(shares).collect(),
            swap_ins: now.swap_ins - first.swap_ins,
            cpu_percent: 100.0 * (now.cpu_seconds - first.cpu_seconds) / seconds,
            written_mib: now.written_mib - first.written_mib,
            datastore_writes,
            memory,
        };
        eprintln!(
            "  after {seconds:.0} s: {:.2}% of a core, {:.2} MiB written, {} swap-ins, PSS {:.1} MiB",
            figures.cpu_percent, figures.written_mib, figures.swap_ins, memory.pss
        );
        lab.record(|results| &mut results.idle_hour, shape, figures)?;
    }
    // Operators that had stopped working would also look cheap.
    hosted.lap().await?;
    check_no_restarts(lab).await
}

/// Sums the writes in an API server's metrics by resource.
fn datastore_writes(metrics: &str) -> BTreeMap<String, u64> {
    let samples = metrics.lines().filter_map(|line| {
        let (labels, count) = line.strip_prefix("etcd_requests_total{")?.split_once("} ")?;
        let label = |name: &str| labels.split(',').find_map(|label| label.strip_prefix(name)?.strip_prefix('='));
        // Before Kubernetes 1.34 the label was `type`.
        let resource = label("resource").or_else(|| label("type"))?.trim_matches('"');
        let writes = ["create", "update", "delete"].contains(&label("operation")?.trim_matches('"'));
        writes.then_some((resource, count.parse::<f64>().ok()? as u64))
    });
    let mut writes = BTreeMap::new();
    for (resource, count) in samples {
        *writes.entry(resource.to_owned()).or_default() += count;
    }
    writes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writes_are_counted() {
        let metrics = r#"# TYPE etcd_requests_total counter
etcd_requests_total{group="",operation="create",resource="events"} 3
etcd_requests_total{group="",operation="update",resource="events"} 1e+06
etcd_requests_total{group="",operation="get",resource="secrets"} 9
etcd_requests_total{operation="delete",type="pods"} 2"#;
        assert_eq!(datastore_writes(metrics), [("events".into(), 1_000_003), ("pods".into(), 2)].into());
    }
}
