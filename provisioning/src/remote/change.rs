//! `hibernal restart`, `hibernal rollback` and `hibernal rm`

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hibernal_api::RESTARTED_AT;
use http::Method;
use kube::api::{DeleteParams, Patch};
use serde_json::{Map, Value, json};

use super::device::DeviceError;
use super::rollout::{Rollout, Wait, patch_params};
use crate::cluster::{Cluster, Clusters};
use crate::names::Target;
use crate::output::{Change, Output};
use crate::{names, terminal};

/// A request that has failed after this long had reached the device.
const LONG_REQUEST: Duration = Duration::from_secs(30);

/// Start operators afresh
#[derive(clap::Args)]
pub struct RestartArgs {
    /// The operators
    #[arg(required = true, value_name = "NAME", value_parser = names::operator)]
    names: Vec<String>,
    #[command(flatten)]
    output: Output,
}

/// Runs `restart`.
pub async fn restart(clusters: &Clusters, args: RestartArgs) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {RESTARTED_AT: jiff::Timestamp::now()}}}));
    let restart = async |cluster: &Cluster| {
        let mut changes = Vec::new();
        for name in &args.names {
            let outcome = match cluster.operators().patch(name, &patch_params(), &patch).await {
                Ok(operator) if operator.spec.suspend => Err(anyhow::anyhow!("it is suspended, so it does not run")),
                Ok(_) => Ok("restarted".to_owned()),
                Err(error) => Err(cluster.diagnose(error)),
            };
            changes.push(Change::new(Target::Operator(name.clone()), outcome));
        }
        Ok(changes)
    };
    clusters.each(restart).await?.print_changes(args.output)
}

/// Go back to an operator's previous module, or to an earlier version of a bundle
#[derive(clap::Args)]
pub struct RollbackArgs {
    /// NAME for an operator, or bundle/NAME
    #[arg(value_parser = names::target)]
    target: Target,
    /// The bundle's version to go back to [default: the one before]
    #[arg(long, value_name = "VERSION")]
    to: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten, next_help_heading = "For an operator")]
    wait: Wait,
}

/// Runs `rollback`.
pub async fn rollback(clusters: &Clusters, args: RollbackArgs) -> Result<()> {
    match args.target {
        Target::Operator(_) => ensure!(args.to.is_none(), "--to is for a bundle; write bundle/NAME"),
        Target::Bundle(_) => ensure!(args.wait == Wait::default(), "--timeout and --no-wait are for an operator"),
    }
    let rollback = async |cluster: &Cluster| {
        let outcome = match &args.target {
            Target::Operator(name) => roll_operator_back(cluster, name, &args.wait).await,
            Target::Bundle(name) => roll_bundle_back(cluster, name, args.to).await,
        };
        Ok(vec![Change::new(&args.target, outcome)])
    };
    clusters.each(rollback).await?.print_changes(args.output)
}

async fn roll_operator_back(cluster: &Cluster, name: &str, wait: &Wait) -> Result<String> {
    let rollout = Rollout::prepare(cluster, name).await?;
    let module = rollout.previous_module()?;
    rollout.perform(|_| Map::from_iter([("module".to_owned(), module.clone())]), wait).await
}

async fn roll_bundle_back(cluster: &Cluster, name: &str, version: Option<u64>) -> Result<String> {
    let _waiting = terminal::spinner(&cluster.label("rolling back"));
    // Learning the outcome needs a right of its own; without it, better not to begin.
    cluster.ask::<Value>(Method::GET, &format!("/bundles/{name}"), Vec::new()).await?;
    let query = version.map(|version| format!("?version={version}")).unwrap_or_default();
    cluster.ask::<Value>(Method::POST, &format!("/bundles/{name}/rollback{query}"), Vec::new()).await?;
    let bundle = cluster.settled_bundle(name).await?;
    let outcome = bundle.last.context("the device reports no outcome")?;
    ensure!(outcome.ok, outcome.reason);
    Ok(format!("rolled back to version {}", bundle.version.context("the device reports no version")?))
}

/// Delete operators, or uninstall bundles
#[derive(clap::Args)]
pub struct RmArgs {
    /// NAME for an operator, or bundle/NAME
    #[arg(required = true, value_name = "TARGET", value_parser = names::target)]
    targets: Vec<Target>,
    /// Succeed for what is not there
    #[arg(long)]
    ignore_not_found: bool,
    #[command(flatten)]
    output: Output,
}

/// Runs `rm`.
pub async fn rm(clusters: &Clusters, args: RmArgs) -> Result<()> {
    let remove_all = async |cluster: &Cluster| {
        let mut changes = Vec::new();
        for target in &args.targets {
            let outcome = remove(cluster, target).await.and_then(|found| {
                ensure!(found || args.ignore_not_found, "not found");
                Ok(if found { "deleted" } else { "was not there" }.to_owned())
            });
            changes.push(Change::new(target, outcome));
        }
        Ok(changes)
    };
    clusters.each(remove_all).await?.print_changes(args.output)
}

/// Returns whether `target` was there.
async fn remove(cluster: &Cluster, target: &Target) -> Result<bool> {
    match target {
        Target::Operator(name) => match cluster.operators().delete(name, &DeleteParams::default()).await {
            Ok(_) => Ok(true),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
            Err(error) => Err(cluster.diagnose(error)),
        },
        Target::Bundle(name) => {
            let (_waiting, began) = (terminal::spinner(&cluster.label("removing")), Instant::now());
            match cluster.ask::<Value>(Method::DELETE, &format!("/bundles/{name}"), Vec::new()).await {
                Ok(_) => Ok(true),
                Err(DeviceError::NotFound(_)) => Ok(false),
                // The API server ends a request after a minute, and finalizers may take longer.
                Err(DeviceError::Unavailable(_)) if began.elapsed() >= LONG_REQUEST => {
                    let outcome = cluster.settled_bundle(name).await?.last.context("the device reports no outcome")?;
                    if outcome.ok { Ok(true) } else { Err(anyhow::Error::msg(outcome.reason)) }
                }
                Err(error) => Err(error.into()),
            }
        }
    }
}
