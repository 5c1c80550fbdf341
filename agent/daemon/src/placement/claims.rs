//! Carries out this node's part of the plan, by writing operators' status.
//!
//! Each write names the version of the resource that it was planned for, so of two nodes only one can succeed.

use std::time::Duration;

use anyhow::bail;
use futures::{StreamExt, stream};
use hibernal_api::{Failure, READY, Reason, WasmOperator};
use hibernal_cluster::placement::{Step, plan};
use hibernal_cluster::{DRAIN, Demands, LEASE, Member, Nodes, View, now};
use hibernal_runner::Runner;
use kube::Client;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Attempt, Entry, Placements, standby};

const WRITERS: usize = 4;
/// After this many writes the plan is made anew.
const BATCH: usize = 64;
const WRITE_LIMIT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
/// Operators are placed by a view no older than this, or nodes that have just started would get none.
const RECENT: Duration = Duration::from_secs(1);
/// A watch that has not brought a change after this long is taken for dead.
const WATCH_LAG: Duration = Duration::from_secs(15);
/// A node asks for other nodes' operators only after this long, so that one which keeps failing restarts none.
const SETTLING: Duration = LEASE;
/// The least time between two plans, which a burst of changes would otherwise each pay for.
const LEAST_PAUSE: Duration = Duration::from_millis(10);

/// A change to one operator's status.
struct Write {
    key: String,
    version: String,
    status: Value,
}

/// This node's part of one plan.
#[derive(Default)]
struct Part {
    writes: Vec<Write>,
    /// Operators that must stop here.
    stops: Vec<String>,
    /// Whether some operator is about to be placed.
    placing: bool,
    /// Whether something will be due soon, with no news.
    waiting: bool,
}

/// Runs while the watch does, from when it has listed every operator. Fails if the watch has fallen silent.
pub async fn run(
    placements: &Placements,
    nodes: &Nodes,
    runner: &Runner,
    client: &Client,
) -> anyhow::Result<std::convert::Infallible> {
    let (began, mut views, mut refreshed) = (now(), nodes.views(), false);
    loop {
        let view = views.borrow_and_update().clone();
        let part = view
            .as_deref()
            .map(|view| {
                nodes.demand(demands(placements));
                decide(placements, view, now() >= began + SETTLING)
            })
            .transpose()?;
        let Part { writes, stops, placing, waiting } = part.unwrap_or_default();
        stops.iter().for_each(|key| runner.stop(key, "it moves to another node"));
        if placing && !std::mem::take(&mut refreshed) && view.is_some_and(|view| view.as_of + RECENT < now()) {
            refreshed = nodes.refresh().await.is_ok();
            if !refreshed {
                tokio::time::sleep(RETRY).await;
            }
            continue;
        }
        if writes.is_empty() {
            tokio::select! {
                () = placements.changed.notified() => tokio::time::sleep(LEAST_PAUSE).await,
                _ = views.changed() => {}
                () = tokio::time::sleep(RETRY / 4), if waiting => {}
            }
        }
        stream::iter(writes).for_each_concurrent(WRITERS, |one| Box::pin(write(placements, client, one))).await;
    }
}

fn demands(placements: &Placements) -> Demands {
    let entries = placements.entries.lock();
    let selective = entries.values().any(|entry| !entry.desired.spec.node_selector.is_empty());
    Demands { named: entries.values().filter_map(|entry| entry.node.clone()).collect(), selective }
}

fn decide(placements: &Placements, view: &View, settled: bool) -> anyhow::Result<Part> {
    let (mut entries, mut part, now) = (placements.entries.lock(), Part::default(), now());
    let nodes: Vec<_> = view.members.iter().map(Member::for_placement).collect();
    let steps = plan(&nodes, &entries.values().map(|entry| entry.for_placement(view)).collect::<Vec<_>>());
    let speaks_for_all = nodes.iter().position(|node| node.available && !node.visitor) == Some(view.own);
    for ((key, entry), step) in entries.iter_mut().zip(steps) {
        if step == Step::Release && entry.is_held_here(view) && entry.stopped_at.is_none() {
            entry.stopped_at = Some(now);
            part.stops.push(key.clone());
        }
        let due = match entry.attempt {
            Attempt::Answered(at) if now > at + WATCH_LAG => bail!("the watch does not show the claim on {key}"),
            Attempt::Answered(_) => false,
            Attempt::Failed(at) => now > at + RETRY,
            Attempt::None => true,
        };
        let stopped_at = entry.stopped_at.filter(|_| entry.is_held_here(view));
        if !due || stopped_at.is_some_and(|at| now < at + DRAIN) || part.writes.len() == BATCH {
            part.waiting = true;
            continue;
        }
        let prepared = || standby::need(key, entry).is_some_and(|need| placements.prepared.lock().contains(&need));
        let status = match step {
            _ if stopped_at.is_some() => release(entry),
            Step::Take(node) if node == view.own => claim(entry, view.me()),
            Step::Ask(node) if node == view.own && settled && prepared() => json!({"nominatedNode": view.me().name}),
            Step::Unschedulable if speaks_for_all && !entry.unschedulable => unschedulable(entry),
            _ => continue,
        };
        part.placing |= matches!(step, Step::Take(_) | Step::Unschedulable);
        part.writes.push(Write { key: key.clone(), version: entry.version.clone(), status });
    }
    Ok(part)
}

fn not_ready(entry: &Entry, Failure { reason, message }: Failure) -> Value {
    json!([{
        "type": READY, "status": "False", "reason": reason.to_string(), "message": message,
        "observedGeneration": entry.desired.generation, "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
    }])
}

fn claim(entry: &Entry, me: &Member) -> Value {
    let mut status = json!({"node": me.name, "lease": me.term, "nominatedNode": null});
    let cause = match &entry.node {
        Some(lost) if *lost != me.name => Some(format!("the operator is moving from node {lost:?}, which was lost")),
        _ => entry.unschedulable.then(|| "the operator is starting".into()),
    };
    if let Some(cause) = cause {
        status["conditions"] = not_ready(entry, Failure::new(Reason::Starting, cause));
    }
    status
}

fn release(entry: &Entry) -> Value {
    let cause = format!("the operator is moving from node {:?}", entry.node.as_deref().unwrap_or_default());
    json!({"node": null, "lease": null, "conditions": not_ready(entry, Failure::new(Reason::Starting, cause))})
}

fn unschedulable(entry: &Entry) -> Value {
    let labels: Vec<_> =
        entry.desired.spec.node_selector.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let cause = format!("no node that runs hibernald has the labels in spec.nodeSelector: {}", labels.join(", "));
    let conditions = not_ready(entry, Failure::new(Reason::Unschedulable, cause));
    json!({"node": null, "lease": null, "nominatedNode": null, "conditions": conditions})
}

async fn write(placements: &Placements, client: &Client, Write { key, version, status }: Write) {
    let (namespace, name) = key.split_once('/').expect("a key has both");
    let api = Api::<WasmOperator>::namespaced(client.clone(), namespace);
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
    let attempt = match timeout(WRITE_LIMIT, api.patch_status(name, &PatchParams::default(), &patch)).await {
        Ok(Ok(_)) => Attempt::Answered(now()),
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => Attempt::Answered(now()),
        failed => {
            let cause =
                failed.ok().and_then(Result::err).map_or("no answer".into(), |error| hibernal_api::cause(&error));
            let first = placements.entries.lock().get(&key).is_some_and(|entry| entry.attempt == Attempt::None);
            first.then(|| tracing::warn!("{key}: cannot write its node into its status: {cause}"));
            Attempt::Failed(now())
        }
    };
    if let Some(entry) = placements.entries.lock().get_mut(&key).filter(|entry| entry.version == version) {
        entry.attempt = attempt;
    }
}
