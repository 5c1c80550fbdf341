//! The commands that keep a fleet going: settings, keys, people, diagnosis, the inventory and rollouts.

mod access;
mod change;
mod config;
mod device;
mod host;
mod keys;
mod monitoring;
mod overview;
mod plan;
mod rollout;

use crate::cluster::Clusters;

/// A command that works on devices of a fleet.
#[derive(clap::Subcommand)]
pub enum Command {
    Config(Box<config::Args>),
    Keys(keys::Args),
    Access(access::Args),
    Device(device::Args),
    Fleet(overview::Args),
    Rollout(rollout::Args),
    Monitoring(monitoring::Args),
}

/// Runs `command`.
pub async fn run(clusters: &Clusters, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Config(args) => config::run(clusters, *args).await,
        Command::Keys(args) => keys::run(clusters, args).await,
        Command::Access(args) => access::run(clusters, args).await,
        Command::Device(args) => device::run(clusters, args).await,
        Command::Fleet(args) => overview::run(clusters, args).await,
        Command::Rollout(args) => rollout::run(clusters, args).await,
        Command::Monitoring(args) => monitoring::run(clusters, args).await,
    }
}
