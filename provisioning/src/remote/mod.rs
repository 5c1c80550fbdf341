//! The commands that manage devices. All of them go through the API server, as the kubeconfig's user.

mod change;
mod describe;
pub mod device;
pub mod list;
mod logs;
pub mod os;
mod preview;
mod project;
pub mod push;
mod recovery;
mod redact;
mod rollout;
mod support;
pub mod upload;

use crate::cluster::Clusters;

/// A command that needs a kubeconfig.
#[derive(clap::Subcommand)]
pub enum Command {
    Push(push::Args),
    #[command(visible_alias = "get")]
    Ls(list::LsArgs),
    Top(list::TopArgs),
    Logs(logs::Args),
    Describe(describe::Args),
    Restart(change::RestartArgs),
    Rollback(change::RollbackArgs),
    #[command(visible_alias = "delete")]
    Rm(change::RmArgs),
    SupportBundle(support::Args),
    Os(os::Args),
    Backup(recovery::BackupArgs),
    Reset(recovery::ResetArgs),
}

/// Runs `command` on `clusters`.
pub async fn run(clusters: &Clusters, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Push(args) => push::run(clusters, args).await,
        Command::Ls(args) => list::ls(clusters, args).await,
        Command::Top(args) => list::top(clusters, args).await,
        Command::Logs(args) => logs::run(clusters, args).await,
        Command::Describe(args) => describe::run(clusters, args).await,
        Command::Restart(args) => change::restart(clusters, args).await,
        Command::Rollback(args) => change::rollback(clusters, args).await,
        Command::Rm(args) => change::rm(clusters, args).await,
        Command::Backup(args) => recovery::backup(clusters, args).await,
        Command::Reset(args) => recovery::reset(clusters, args).await,
        Command::Os(args) => os::run(clusters, args).await,
        Command::SupportBundle(args) => support::run(clusters, args).await,
    }
}
