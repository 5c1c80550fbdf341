//! `hibernal os`: the devices' operating systems.

mod follow;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::manage::{Object, UploadStatus};
use hibernal_api::{Device, MaintenanceWindow, OsStatus, Weekday};
use hibernal_bundle::Blob;
use hibernal_bundle::os::{LARGEST_UPDATE, Release};
use http::Method;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use self::follow::Waiting;
use super::upload;
use crate::cluster::{Cluster, Clusters};
use crate::names;
use crate::output::{Change, Output};

/// Update and roll back the devices' operating system
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Bundle(crate::fleet::UpdateArgs),
    /// Show each node's version, slot and progress
    Status(Nodes),
    /// Send an update to each node of its board, one after the other
    Upgrade {
        /// The update, from `hibernal os bundle`
        #[arg(value_name = "FILE.raucb")]
        file: PathBuf,
        /// Do not wait for the maintenance window
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        waiting: Waiting,
        #[command(flatten)]
        nodes: Nodes,
    },
    /// Return to the version before the last update, whatever the maintenance window
    Rollback {
        /// Allow going back a Kubernetes minor version, which loses every change to the datastore since the update
        #[arg(long)]
        restore_datastore: bool,
        #[command(flatten)]
        waiting: Waiting,
        #[command(flatten)]
        nodes: Nodes,
    },
    /// Drop an update that is staged and has not been switched to
    Cancel(Nodes),
    /// Let the other nodes go on with a version that has failed on one
    Resume(Nodes),
    /// Set the time of day at which nodes may restart into an update
    Window {
        /// In UTC, such as 02:00-04:00, or `any`
        #[arg(value_name = "HH:MM-HH:MM")]
        hours: String,
        /// The days on which it opens, such as sat,sun [default: all]
        #[arg(long, value_delimiter = ',', value_parser = weekday)]
        days: Vec<Weekday>,
        #[command(flatten)]
        nodes: Nodes,
    },
}

#[derive(clap::Args)]
struct Nodes {
    /// Only this node; may be repeated [default: every node]
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',', value_parser = names::parse)]
    names: Vec<String>,
    #[command(flatten)]
    output: Output,
}

/// Runs the subcommand.
pub async fn run(clusters: &Clusters, Args { command }: Args) -> Result<()> {
    match command {
        Command::Bundle(args) => crate::fleet::make_update(&clusters.fleet, &args),
        Command::Status(nodes) => clusters
            .each(async |cluster| chosen(cluster, &nodes.names).await)
            .await?
            .print_table(nodes.output, "no devices", row),
        Command::Upgrade { file, now, waiting, nodes } => upgrade(clusters, &file, now, waiting, &nodes).await,
        Command::Rollback { restore_datastore, waiting, nodes } => {
            let roll_back = async |cluster: &Cluster, device: &Device| {
                let path = format!("/hosts/{}/rollback?restoreDatastore={restore_datastore}", device.name_any());
                let version = os(device).previous_version.context("its other slot holds no earlier version")?;
                cluster.ask::<Object<UploadStatus>>(Method::POST, &path, Vec::new()).await?;
                waiting.follow(cluster, device, &version).await
            };
            // No agent may be newer than its server.
            nodes.change(clusters, |devices| devices.reverse(), roll_back).await
        }
        Command::Cancel(nodes) => {
            let cancel = async |cluster: &Cluster, device: &Device| {
                let Some(version) = os(device).staged_version else { return Ok("has nothing staged".into()) };
                let path = format!("/hosts/{}/update", device.name_any());
                cluster.ask::<Object<UploadStatus>>(Method::DELETE, &path, Vec::new()).await?;
                Ok(format!("will not switch to {version}"))
            };
            nodes.change(clusters, |_| (), cancel).await
        }
        Command::Resume(nodes) => {
            let resume = async |cluster: &Cluster, device: &Device| {
                let Some(failure) = os(device).failure else { return Ok("halts nothing".into()) };
                set(cluster, device, json!({"ignoredFailure": failure.version})).await?;
                Ok(format!("no longer halts {}", failure.version))
            };
            nodes.change(clusters, |_| (), resume).await
        }
        Command::Window { hours, days, nodes } => {
            let window = window(&hours, days)?;
            let text = window.as_ref().map_or("at any time".into(), |window| format!("in {window}"));
            // A merge would keep the old days.
            let value = window.map(|window| json!({"start": window.start, "end": window.end, "days": window.days}));
            let apply = async |cluster: &Cluster, device: &Device| {
                set(cluster, device, json!({"maintenanceWindow": value})).await?;
                Ok(format!("may restart {text}"))
            };
            nodes.change(clusters, |_| (), apply).await
        }
    }
}

/// The file of an OS update.
pub struct Update {
    path: PathBuf,
    /// Its digest and size.
    pub blob: Blob,
    /// What it says of itself.
    pub release: Release,
}

impl Update {
    /// Reads it, before any device is bothered.
    pub fn read(path: &Path) -> Result<Self> {
        let release = Release::of_update(path).map_err(anyhow::Error::msg)?;
        Ok(Self { path: path.into(), blob: Blob::of_file(path, LARGEST_UPDATE)?, release })
    }

    async fn send(&self, cluster: &Cluster, device: &Device, now: bool, waiting: Waiting) -> Result<String> {
        let (os, Self { path, blob, release }) = (os(device), self);
        let version = release.version.to_string();
        if os.version == version && os.board == release.board {
            return if os.phase == hibernal_api::os_phase::TRIAL {
                waiting.follow(cluster, device, &version).await
            } else {
                Ok(format!("runs {version} already"))
            };
        }
        // The device decides. Asking first only saves sending the file.
        if let (Ok(version), Ok(kubernetes)) = (os.version.parse(), os.kubernetes.parse()) {
            release.check_follows(&Release { version, board: os.board, kubernetes }).map_err(anyhow::Error::msg)?;
        }
        upload::send_update(cluster, path, *blob, &device.name_any(), now).await?;
        waiting.follow(cluster, device, &version).await
    }

    /// Takes each node that it is for to its verdict, however far off its maintenance window is. Gives nothing if
    /// every node is of another board or has a later version.
    pub async fn roll_out(&self, cluster: &Cluster, now: bool) -> Result<Option<String>> {
        let (version, mut said) = (self.release.version, Vec::new());
        for device in chosen(cluster, &[]).await? {
            let (os, name, waiting) = (os(&device), device.name_any(), Waiting::THROUGH_WINDOW);
            if os.board != self.release.board || os.version.parse().ok() > Some(version) {
                continue;
            }
            let is_under_way = os.phase == hibernal_api::os_phase::RESTARTING || !now;
            let outcome = match os.staged_version == Some(version.to_string()) && is_under_way {
                true => waiting.follow(cluster, &device, &version.to_string()).await,
                false => self.send(cluster, &device, now, waiting).await,
            };
            said.push(format!("{name} {}", outcome.with_context(|| format!("node {name}"))?));
        }
        Ok((!said.is_empty()).then(|| said.join("; ")))
    }
}

async fn upgrade(clusters: &Clusters, file: &Path, now: bool, waiting: Waiting, nodes: &Nodes) -> Result<()> {
    let update = Update::read(file)?;
    let send = async |cluster: &Cluster, device: &Device| update.send(cluster, device, now, waiting).await;
    // A cluster may mix boards. If none fits, or the user named the node, the refusal is worth hearing.
    let of_board = |devices: &mut Vec<Device>| {
        let fits = |device: &Device| os(device).board == update.release.board;
        if nodes.names.is_empty() && devices.iter().any(fits) {
            devices.retain(fits);
        }
    };
    nodes.change(clusters, of_board, send).await
}

/// The Devices with these `names`, or all, servers first.
async fn chosen(cluster: &Cluster, names: &[String]) -> Result<Vec<Device>> {
    let mut all = match devices(cluster).list(&Default::default()).await {
        Ok(list) => list.items,
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        Err(error) => return Err(cluster.diagnose(error)),
    };
    ensure!(!all.is_empty(), "no node of this cluster runs the Hibernal appliance");
    let known: Vec<_> = all.iter().map(ResourceExt::name_any).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(name)) {
        bail!("there is no device {unknown:?}; there are {}", known.join(", "));
    }
    all.retain(|device| names.is_empty() || names.contains(&device.name_any()));
    all.sort_by_key(|device| !os(device).server);
    Ok(all)
}

impl Nodes {
    /// Does `work` on one device of each cluster after the other, and stops at a cluster's first failure.
    async fn change(
        &self,
        clusters: &Clusters,
        arrange: impl Fn(&mut Vec<Device>),
        work: impl AsyncFn(&Cluster, &Device) -> Result<String>,
    ) -> Result<()> {
        let in_turn = async |cluster: &Cluster| {
            let (mut devices, mut changes, mut failed) = (chosen(cluster, &self.names).await?, Vec::new(), None);
            arrange(&mut devices);
            for device in &devices {
                let outcome = match &failed {
                    Some(first) => Err(anyhow::anyhow!("left as it is, because of {first}")),
                    None => work(cluster, device).await.inspect_err(|_| failed = Some(device.name_any())),
                };
                changes.push(Change::new(format!("device/{}", device.name_any()), outcome));
            }
            Ok(changes)
        };
        clusters.each(in_turn).await?.print_changes(self.output)
    }
}

/// A cluster's Devices.
pub fn devices(cluster: &Cluster) -> Api<Device> {
    Api::all(cluster.client.clone())
}

/// What a Device reports.
pub fn os(device: &Device) -> OsStatus {
    device.status.clone().unwrap_or_default().os
}

async fn set(cluster: &Cluster, device: &Device, spec: Value) -> Result<()> {
    let patch = Patch::Merge(json!({"spec": spec}));
    let patched = devices(cluster).patch(&device.name_any(), &PatchParams::default(), &patch).await;
    patched.map(drop).map_err(|error| cluster.diagnose(error))
}

fn row(device: &Device) -> Vec<(&'static str, String)> {
    let os = os(device);
    vec![
        ("NAME", device.name_any()),
        ("BOARD", os.board),
        ("VERSION", os.version),
        ("SLOT", os.slot),
        ("KUBERNETES", os.kubernetes),
        ("WINDOW", device.spec.maintenance_window.as_ref().map_or("any".into(), ToString::to_string)),
        ("PHASE", os.progress.map_or(os.phase.clone(), |percent| format!("{} {percent}%", os.phase))),
        ("MESSAGE", os.message),
    ]
}

fn weekday(text: &str) -> Result<Weekday, &'static str> {
    let found = Weekday::ALL.into_iter().find(|day| format!("{day:?}").eq_ignore_ascii_case(text.trim()));
    found.ok_or("write mon, tue, wed, thu, fri, sat or sun")
}

fn window(hours: &str, days: Vec<Weekday>) -> Result<Option<MaintenanceWindow>> {
    if hours == "any" {
        ensure!(days.is_empty(), "for whole days, write 00:00-00:00 with --days");
        return Ok(None);
    }
    let is_time = |text| MaintenanceWindow::minute_of(text).is_some();
    let times = hours.split_once('-').filter(|(start, end)| is_time(start) && is_time(end));
    let (start, end) = times.with_context(|| format!("{hours:?} is not a window such as 02:00-04:00"))?;
    Ok(Some(MaintenanceWindow { start: start.into(), end: end.into(), days }))
}
