//! `hibernal describe`

use std::time::Duration;

use anyhow::Result;
use hibernal_api::{IdlePolicy, Termination, WasmOperatorSpec};
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kube::api::ListParams;
use serde::Serialize;

use super::list::Summary;
use crate::cluster::{Cluster, Clusters};
use crate::names;
use crate::output::{Output, age, bytes, span, table};
use crate::terminal::explain;

/// Show an operator in detail: why it is awake or asleep, and when it will next wake
#[derive(clap::Args)]
pub struct Args {
    /// The operator
    #[arg(value_parser = names::operator)]
    name: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    #[serde(flatten)]
    summary: Summary,
    spec: WasmOperatorSpec,
    last_termination: Option<Termination>,
    events: Vec<EventLine>,
}

/// An Event, in brief.
#[derive(Serialize)]
pub struct EventLine {
    time: Option<Time>,
    object: String,
    #[serde(rename = "type")]
    type_: String,
    reason: String,
    count: i32,
    /// What happened.
    pub message: String,
}

/// Runs the command.
pub async fn run(clusters: &Clusters, args: Args) -> Result<()> {
    let describe = async |cluster: &Cluster| {
        let operator = cluster.operators().get(&args.name).await.map_err(|error| cluster.diagnose(error))?;
        let selector = format!("involvedObject.uid={}", operator.metadata.uid.as_deref().unwrap_or_default());
        let (live, events) =
            tokio::join!(cluster.instance(&args.name), events(cluster, Some(&cluster.namespace), &selector));
        let live = live.inspect_err(|error| cluster.warn(&format!("no live state: {}", explain(error))));
        let events = events.inspect_err(|error| cluster.warn(&format!("no events: {}", explain(error))));
        Ok(Description {
            summary: Summary::new(&operator, live.ok()),
            spec: operator.spec,
            last_termination: operator.status.and_then(|status| status.last_termination),
            events: events.unwrap_or_default(),
        })
    };
    clusters.each(describe).await?.print(args.output, render)
}

/// The Events that match the field `selector`, oldest first.
pub async fn events(cluster: &Cluster, namespace: Option<&str>, selector: &str) -> Result<Vec<EventLine>> {
    let client = cluster.client.clone();
    let api: Api<Event> = match namespace {
        Some(namespace) => Api::namespaced(client, namespace),
        None => Api::all(client),
    };
    let brief = |event: Event| {
        let (series, object) = (event.series.unwrap_or_default(), event.involved_object);
        let latest = series.last_observed_time.or(event.event_time).map(|time| Time(time.0));
        EventLine {
            time: event.last_timestamp.or(latest).or(event.metadata.creation_timestamp),
            object: [object.kind, object.namespace, object.name].into_iter().flatten().collect::<Vec<_>>().join("/"),
            type_: event.type_.unwrap_or_default(),
            reason: event.reason.unwrap_or_default(),
            count: series.count.or(event.count).unwrap_or(1),
            message: event.message.unwrap_or_default(),
        }
    };
    let mut events: Vec<_> = api.list(&ListParams::default().fields(selector)).await?.into_iter().map(brief).collect();
    events.sort_by(|a, b| a.time.cmp(&b.time));
    Ok(events)
}

fn render(Description { summary, spec, last_termination, events }: &Description) -> String {
    let ready = if summary.ready { "True" } else { "False" };
    let idle = match spec.idle.policy {
        IdlePolicy::Fixed => format!("Fixed, after {}", spec.idle.after.0),
        policy => format!("{policy:?}"),
    };
    let mut fields = vec![
        ("Name", Some(summary.name.clone())),
        ("Namespace", Some(summary.namespace.clone())),
        ("Node", summary.node.clone()),
        ("Module", summary.module.clone()),
        ("From", spec.module.url.clone()),
        ("Service account", Some(spec.service_account().to_owned())),
        ("Priority", Some(format!("{:?}", spec.priority))),
        ("Idle policy", Some(idle)),
        ("Ready", Some(format!("{ready} ({})", summary.reason))),
        ("Message", Some(summary.message.clone()).filter(|message| !message.is_empty())),
        ("Restarts", Some(summary.restarts.to_string())),
        ("Last ended", last_termination.as_ref().map(|end| format!("{}: {}", end.reason, end.message))),
    ];
    if let Some(live) = &summary.live {
        let wake = live.next_wake_millis.map(|millis| format!("in {}", span(Duration::from_millis(millis))));
        let memory = format!("{} resident, {} swapped", bytes(live.resident_bytes), bytes(live.swapped_bytes));
        fields.extend([
            ("Phase", Some(live.phase.clone())),
            ("Why", Some(live.reason.clone())),
            ("Next wake", wake.or(Some("none predicted".into()))),
            ("Next timer", live.next_timer.clone()),
            ("Last traffic", live.last_traffic.clone()),
            ("Memory", Some(memory)),
            ("CPU time", Some(format!("{:.3}s", live.cpu_micros as f64 / 1e6))),
            ("Swaps", Some(format!("{} out, {} in", live.swap_outs, live.swap_ins))),
        ]);
    }
    let mut text = table(fields.into_iter().filter_map(|(name, value)| Some(vec![format!("{name}:"), value?])));
    if !events.is_empty() {
        let headings = ["AGE", "TYPE", "REASON", "COUNT", "MESSAGE"].map(String::from).to_vec();
        let row = |it: &EventLine| {
            vec![age(it.time.as_ref()), it.type_.clone(), it.reason.clone(), it.count.to_string(), it.message.clone()]
        };
        text += &format!("\n\nEvents:\n{}", table([headings].into_iter().chain(events.iter().map(row))));
    }
    text
}
