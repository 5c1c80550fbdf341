//! The commands for writing an operator: starting a project, building it and trying it.

mod build;
mod carried;
#[cfg(target_os = "linux")]
mod dev;
mod go;
mod rust;
mod scaffold;
mod settings;
mod shipped;
mod tool;

pub use settings::Project;

use crate::cluster::Clusters;

/// A command for an operator's author.
#[derive(clap::Subcommand)]
pub enum Command {
    New(scaffold::NewArgs),
    Adopt(scaffold::AdoptArgs),
    Build(build::Args),
    #[cfg(target_os = "linux")]
    Dev(dev::Args),
    Shipped(shipped::Args),
}

/// Runs `command`.
pub async fn run(
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))] clusters: &Clusters,
    command: Command,
) -> anyhow::Result<()> {
    match command {
        Command::New(args) => scaffold::new(&args),
        Command::Adopt(args) => scaffold::adopt(&args),
        Command::Build(args) => build::run(args),
        #[cfg(target_os = "linux")]
        Command::Dev(args) => dev::run(clusters, args).await,
        Command::Shipped(args) => shipped::run(&args),
    }
}
