//! `hibernal fleet`: the inventory, and how each device is.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use hibernal_api::{items, os_phase};
use hibernal_config::{Config, Role};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::{Cluster, Clusters, Scope};
use crate::fleet::inventory::{Entry, Inventory};
use crate::fleet::{Fleet, read_json, spreadsheet, write_json};
use crate::output::{Output, Results, age};
use crate::remote::list::Summary;
use crate::remote::os;
use crate::selector::Selector;
use crate::terminal::{self, explain, inert};

const SEEN: &str = "seen.json";
/// Each has one connection, and macOS gives a program 256 files.
const AT_ONCE: usize = 200;

/// Import the fleet's inventory, and list its devices
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Add or update devices from a spreadsheet. `flash` and `config apply` then give them what it says
    Import {
        /// Its headings are name, and any of address, gateway, labels.KEY and values.KEY
        #[arg(value_name = "FILE.csv")]
        file: PathBuf,
    },
    /// List the devices with their labels, versions and health
    Ls {
        /// Contact no device, and show what each said when it was last seen
        #[arg(long)]
        offline: bool,
        /// How long a device has to answer
        #[arg(long, value_name = "DURATION", default_value = "8s", value_parser = humantime::parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        output: Output,
    },
}

/// What a device said when it last answered.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Seen {
    os: Option<String>,
    bundles: BTreeMap<String, u64>,
    /// `ok`, or what is wrong.
    health: String,
    last_seen: Option<Timestamp>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(flatten)]
    entry: Entry,
    flashed: bool,
    /// Whether it has answered just now. Null if it was not asked.
    online: Option<bool>,
    #[serde(flatten)]
    seen: Seen,
}

/// Runs the subcommand.
pub async fn run(clusters: &Clusters, Args { command }: Args) -> Result<()> {
    let fleet = clusters.fleet.open()?;
    match command {
        Command::Import { file } => {
            import(&fleet, &file).with_context(|| format!("nothing was imported from {}", file.display()))
        }
        Command::Ls { offline, timeout, output } => {
            let mut inventory = fleet.inventory()?;
            if let Some(selector) = clusters.device_selector()?.map(Selector::parse).transpose()? {
                inventory.retain(|_, entry| selector.matches(&entry.labels));
            } else if clusters.chooses_devices() {
                let contexts = clusters.select(&clusters.load(Some(&fleet))?)?;
                inventory.retain(|name, _| contexts.contains(name));
            }
            let rows = rows(clusters, &fleet, inventory, (!offline).then_some(timeout)).await?;
            Results::one(rows).print_table(output, "No devices found.", cells)
        }
    }
}

fn import(fleet: &Fleet, file: &Path) -> Result<()> {
    let (text, known) = (spreadsheet::read(file)?, fleet.inventory()?);
    let summary = fleet.edit_inventory(|inventory| spreadsheet::merge(&text, &known, inventory))?;
    summary.warnings.iter().for_each(|warning| terminal::note(&inert(&format!("warning: {warning}"))));
    let [new, changed, same] = summary.counts;
    terminal::print(&format!("{new} new, {changed} changed, {same} unchanged"))
}

/// Asks the devices, if they have a `timeout` to answer in.
async fn rows(clusters: &Clusters, fleet: &Fleet, inventory: Inventory, timeout: Option<Duration>) -> Result<Vec<Row>> {
    let (flashed, path) = (fleet.names(), fleet.about_devices(SEEN));
    let mut answers = BTreeMap::new();
    if let Some(timeout) = timeout.filter(|_| flashed.iter().any(|name| inventory.contains_key(name))) {
        let kubeconfig = clusters.load(Some(fleet))?;
        let ask = async |name: &String| {
            let has_context = kubeconfig.contexts.iter().any(|context| context.name == *name);
            let agent = if has_context { None } else { Some(fleet.flashed(name)?).filter(|it| it.role == Role::Agent) };
            let context =
                agent.as_ref().map_or(Ok(name.clone()), |agent| fleet.founder(agent).map(|first| first.name))?;
            let cluster = clusters.connect(&kubeconfig, &context, true)?;
            tokio::time::timeout(timeout, look(&cluster, name, agent.as_ref())).await.ok().context("no answer")?
        };
        let asked = stream::iter(flashed.iter().filter(|name| inventory.contains_key(*name)));
        answers = asked.map(async |name| (name.clone(), ask(name).await)).buffer_unordered(AT_ONCE).collect().await;
    }
    let lock = (!answers.is_empty()).then(|| fleet.lock()).transpose()?;
    // It is only a cache.
    let mut seen: BTreeMap<String, Seen> = read_json(&path).unwrap_or_default();
    seen.extend(answers.iter().filter_map(|(name, answer)| Some((name.clone(), answer.as_ref().ok()?.clone()))));
    lock.iter().try_for_each(|_| write_json(&path, &seen))?;
    let row = |(name, entry): (String, Entry)| {
        let (mut seen, answer, flashed) =
            (seen.remove(&name).unwrap_or_default(), answers.get(&name), flashed.contains(&name));
        match answer {
            Some(Err(error)) => seen.health = format!("unreachable: {}", explain(error)),
            None if !flashed => seen.health = "not flashed".into(),
            None if seen.last_seen.is_none() => seen.health = "unknown".into(),
            _ => {}
        }
        Row { online: answer.map(Result::is_ok), name, entry, flashed, seen }
    };
    Ok(inventory.into_iter().map(row).collect())
}

/// The requests go one after the other, on one connection.
async fn look(cluster: &Cluster, name: &str, agent: Option<&Config>) -> Result<Seen> {
    let (mut seen, mut problems) = (Seen { last_seen: Some(Timestamp::now()), ..Seen::default() }, Vec::new());
    if let Some(device) = os::devices(cluster).get_opt(name).await.map_err(|error| cluster.diagnose(error))? {
        let os = os::os(&device);
        problems.extend((os.phase != os_phase::IDLE).then(|| format!("{}: {}", os.phase, os.message)));
        seen.os = Some(os.version);
    }
    if agent.is_some() {
        let node: Value =
            cluster.client.request(http::Request::get(format!("/api/v1/nodes/{name}")).body(Vec::new())?).await?;
        let is_ready = items(&node["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True");
        anyhow::ensure!(is_ready, "its Node is not Ready");
    }
    match cluster.bundles().await {
        Ok(bundles) => {
            for bundle in bundles {
                problems.extend(
                    bundle.last.filter(|last| !last.ok).map(|_| format!("the last change to {} failed", bundle.name)),
                );
                seen.bundles.extend(bundle.version.map(|version| (bundle.name, version)));
            }
        }
        Err(_) => problems.push("hibernald does not answer".into()),
    }
    match cluster.operators_in(Scope { all_namespaces: true }).list(&Default::default()).await {
        Ok(operators) => {
            let is_down = |operator: &&hibernal_api::WasmOperator| {
                let Summary { ready, node, .. } = Summary::new(operator, None);
                !ready && !operator.spec.suspend && node.map_or(agent.is_none(), |node| node == name)
            };
            let down: Vec<_> = operators.iter().filter(is_down).map(ResourceExt::name_any).collect();
            problems.extend((!down.is_empty()).then(|| format!("not Ready: {}", down.join(", "))));
        }
        Err(error) => problems.push(explain(&cluster.diagnose(error))),
    }
    Ok(Seen { health: if problems.is_empty() { "ok".into() } else { problems.join("; ") }, ..seen })
}

fn cells(Row { name, entry, seen, .. }: &Row) -> Vec<(&'static str, String)> {
    let list = |items: Vec<String>| if items.is_empty() { "-".into() } else { items.join(",") };
    vec![
        ("NAME", name.clone()),
        ("LABELS", list(entry.labels.iter().map(|(key, value)| format!("{key}={value}")).collect())),
        ("OS", seen.os.clone().unwrap_or("-".into())),
        ("BUNDLES", list(seen.bundles.iter().map(|(name, version)| format!("{name}:{version}")).collect())),
        ("LAST SEEN", age(seen.last_seen.map(Time).as_ref())),
        ("HEALTH", seen.health.clone()),
    ]
}
