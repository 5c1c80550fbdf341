//! `hibernal ls` and `hibernal top`

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use hibernal_api::manage::{BundleStatus, InstanceStatus, Object};
use hibernal_api::{Failure, Reason, WasmOperator};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::ListParams;
use serde::Serialize;

use crate::cluster::{Cluster, Clusters, Scope};
use crate::output::{Output, age, bytes, span};
use crate::terminal::explain;

/// The time between the two readings from which `top` works out CPU use.
const SAMPLE: Duration = Duration::from_secs(1);

/// List operators or installed bundles
#[derive(clap::Args)]
pub struct LsArgs {
    /// What to list
    #[arg(value_enum, default_value_t = Kind::Operators)]
    kind: Kind,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Kind {
    #[value(alias = "operator")]
    Operators,
    #[value(alias = "bundle")]
    Bundles,
}

/// An operator's resource and live state, in brief.
#[derive(Serialize)]
pub struct Summary {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Whether its current spec runs.
    pub ready: bool,
    /// The `Ready` condition's reason.
    pub reason: String,
    /// The `Ready` condition's message.
    pub message: String,
    /// How often it has ended by itself.
    pub restarts: u32,
    /// The node that runs it.
    pub node: Option<String>,
    /// Its module's digest, once that is known.
    pub module: Option<String>,
    /// When the resource was made.
    pub created: Option<Time>,
    /// Absent if the management API does not say.
    pub live: Option<InstanceStatus>,
}

impl Summary {
    /// A status that is about an earlier spec counts as not ready.
    pub fn new(operator: &WasmOperator, live: Option<InstanceStatus>) -> Self {
        let (namespace, name) = identity(&operator.metadata);
        let status = operator.status.clone().unwrap_or_default();
        let condition = status.ready().filter(|ready| ready.observed_generation == operator.metadata.generation);
        let (reason, message) = match (condition, &operator.invalid) {
            (Some(ready), _) => (ready.reason.clone(), ready.message.clone()),
            (None, Some(cause)) => (Reason::InvalidSpec.to_string(), Failure::invalid_spec(cause).message),
            (None, None) => ("Pending".into(), "no daemon has acted on this spec yet".into()),
        };
        Self {
            namespace,
            name,
            ready: condition.is_some_and(|ready| ready.status == "True"),
            reason,
            message,
            restarts: status.restarts,
            node: status.node.clone(),
            module: operator.spec.module.digest.clone().or_else(|| status.module_digest.clone()),
            created: operator.metadata.creation_timestamp.clone(),
            live,
        }
    }
}

fn identity(metadata: &ObjectMeta) -> (String, String) {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

fn by_identity(instances: Vec<Object<InstanceStatus>>) -> HashMap<(String, String), InstanceStatus> {
    instances.into_iter().map(|instance| (identity(&instance.metadata), instance.status)).collect()
}

/// A digest's first 12 digits.
pub fn short(digest: &str) -> String {
    digest.trim_start_matches("sha256:").chars().take(12).collect()
}

/// Runs `ls`.
pub async fn ls(clusters: &Clusters, args: LsArgs) -> Result<()> {
    if let Kind::Bundles = args.kind {
        let results = clusters.each(Cluster::bundles).await?;
        return results.print_table(args.output, "No bundles are installed.", bundle_cells);
    }
    let mut clusters = clusters.clone();
    let selector = clusters.selector.take();
    let list = async |cluster: &Cluster| {
        let params = ListParams { label_selector: selector.clone(), ..Default::default() };
        let api = cluster.operators_in(args.scope);
        let (operators, instances) = tokio::join!(api.list(&params), cluster.instances(args.scope));
        let operators = operators.map_err(|error| cluster.diagnose(error))?;
        let instances = instances.inspect_err(|error| cluster.warn(&format!("no live state: {}", explain(error))));
        let mut live = by_identity(instances.unwrap_or_default());
        Ok(operators
            .iter()
            .map(|operator| Summary::new(operator, live.remove(&identity(&operator.metadata))))
            .collect())
    };
    clusters.each(list).await?.print_table(args.output, no_operators(args.scope), |operator: &Summary| {
        let live = operator.live.as_ref().filter(|_| operator.ready);
        let mut cells = name_cells(args.scope, &operator.namespace, &operator.name);
        cells.extend([
            ("READY", if operator.ready { "True" } else { "False" }.to_owned()),
            ("STATUS", live.map_or(&operator.reason, |live| &live.phase).clone()),
            ("RESTARTS", operator.restarts.to_string()),
            ("MODULE", operator.module.as_deref().map_or("-".into(), short)),
            ("AGE", age(operator.created.as_ref())),
            ("NODE", operator.node.clone().unwrap_or_else(|| "-".into())),
        ]);
        cells
    })
}

fn no_operators(scope: Scope) -> &'static str {
    if scope.all_namespaces { "No operators found." } else { "No operators found in this namespace; -A covers all." }
}

fn name_cells(scope: Scope, namespace: &str, name: &str) -> Vec<(&'static str, String)> {
    let namespace = scope.all_namespaces.then(|| ("NAMESPACE", namespace.to_owned()));
    namespace.into_iter().chain([("NAME", name.to_owned())]).collect()
}

fn bundle_cells(bundle: &BundleStatus) -> Vec<(&'static str, String)> {
    let earlier: Vec<_> = bundle.earlier.iter().map(u64::to_string).collect();
    let last = bundle.last.as_ref().map_or("-", |outcome| &outcome.reason);
    vec![
        ("NAME", bundle.name.clone()),
        ("VERSION", bundle.version.map_or("-".into(), |version| version.to_string())),
        ("EARLIER", if earlier.is_empty() { "-".into() } else { earlier.join(",") }),
        ("LAST CHANGE", if bundle.busy { "in progress" } else { last }.to_owned()),
    ]
}

/// Show each operator's memory, CPU use and swapping
#[derive(clap::Args)]
pub struct TopArgs {
    /// The order of each device's rows
    #[arg(long, value_enum, default_value_t = Order::Memory)]
    sort_by: Order,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Order {
    Memory,
    Cpu,
    Name,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Usage {
    namespace: String,
    name: String,
    cpu_millicores: u64,
    #[serde(flatten)]
    live: InstanceStatus,
}

/// Runs `top`.
pub async fn top(clusters: &Clusters, args: TopArgs) -> Result<()> {
    let measure = async |cluster: &Cluster| {
        let before = by_identity(cluster.instance_list(args.scope).await?.items);
        let started = Instant::now();
        tokio::time::sleep(SAMPLE).await;
        let after = cluster.instances(args.scope).await?;
        let elapsed = started.elapsed().as_millis() as u64;
        let usage = |Object { metadata, status: live, .. }: Object<InstanceStatus>| {
            let key = identity(&metadata);
            let used = live.cpu_micros.saturating_sub(before.get(&key).map_or(0, |earlier| earlier.cpu_micros));
            Usage { namespace: key.0, name: key.1, cpu_millicores: used.div_ceil(elapsed), live }
        };
        let mut rows: Vec<_> = after.into_iter().map(usage).collect();
        rows.sort_by_key(|row| {
            std::cmp::Reverse(match args.sort_by {
                Order::Memory => row.live.resident_bytes,
                Order::Cpu => row.cpu_millicores,
                Order::Name => 0,
            })
        });
        Ok(rows)
    };
    clusters.each(measure).await?.print_table(args.output, no_operators(args.scope), |usage: &Usage| {
        let mut cells = name_cells(args.scope, &usage.namespace, &usage.name);
        cells.extend([
            ("PHASE", usage.live.phase.clone()),
            ("CPU", format!("{}m", usage.cpu_millicores)),
            ("RESIDENT", bytes(usage.live.resident_bytes)),
            ("SWAPPED", bytes(usage.live.swapped_bytes)),
            ("SWAP-OUTS", usage.live.swap_outs.to_string()),
            ("NEXT WAKE", usage.live.next_wake_millis.map_or("-".into(), |millis| span(Duration::from_millis(millis)))),
            ("NODE", usage.live.node.clone()),
        ]);
        cells
    })
}
