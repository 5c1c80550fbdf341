//! `hibernal shipped`

use crate::terminal;

/// Print the manifests that turn on an operator that comes with the image, for `kubectl apply -f -`
#[derive(clap::Args)]
pub struct Args {
    /// The operator
    operator: Operator,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Operator {
    /// Restarts workloads when their ConfigMaps or Secrets change
    Reloader,
    /// Copies Secrets and ConfigMaps into namespaces that ask for them
    Replicator,
}

/// Runs the command.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let manifests = match args.operator {
        Operator::Reloader => include_str!("../../../operators/shipped/reloader.yaml"),
        Operator::Replicator => include_str!("../../../operators/shipped/replicator.yaml"),
    };
    terminal::print(manifests.trim_end())
}
