//! The Hibernal workstation CLI.

mod admin;
mod bundle;
mod cluster;
mod convert;
mod fleet;
mod keygen;
mod names;
mod output;
mod project;
mod publish;
mod remote;
mod selector;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Build, sign and deliver WebAssembly operators, and manage the devices that run them
#[derive(Parser)]
#[command(name = "hibernal", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    clusters: cluster::Clusters,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Fleet(Box<fleet::Command>),
    #[command(flatten)]
    Project(project::Command),
    Convert(convert::Args),
    Keygen(keygen::Args),
    Bundle(bundle::Args),
    Publish(publish::Args),
    Channel(publish::ChannelArgs),
    #[command(flatten)]
    Remote(remote::Command),
    #[command(flatten)]
    Admin(Box<admin::Command>),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    if !error.is::<output::Reported>() {
        terminal::note(&format!("error: {}", terminal::explain(&error)));
    }
    ExitCode::FAILURE
}

#[tokio::main(flavor = "current_thread")]
async fn run(Cli { command, clusters }: Cli) -> Result<()> {
    hibernal_tls::install_provider();
    match command {
        Command::Fleet(command) => fleet::run(&clusters.fleet, *command),
        Command::Project(command) => project::run(&clusters, command).await,
        Command::Convert(args) => convert::run(args),
        Command::Keygen(args) => keygen::run(args),
        Command::Bundle(args) => bundle::run(args, clusters.namespace),
        Command::Publish(args) => publish::run(args).await,
        Command::Channel(args) => publish::run_channel(args),
        Command::Admin(command) => admin::run(&clusters, *command).await,
        Command::Remote(command) => remote::run(&clusters, command).await,
        Command::Completions { shell } => {
            // The generator panics if it cannot write, so it writes to memory.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hibernal", &mut script);
            terminal::print(String::from_utf8(script)?.trim_end())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn the_reference_is_current() {
        hibernal_hw_tests::reference::check("`hibernal`", &hibernal_hw_tests::reference::commands(Cli::command()));
    }
}
