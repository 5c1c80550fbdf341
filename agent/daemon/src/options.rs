//! The command line.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use hibernal_api::{Amount, Span};
use hibernal_sandbox::Target;

/// Runs Kubernetes operators as WebAssembly, and swaps idle ones to disk.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Invocation {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub required: Option<Required>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compile a module into an entry for the code cache
    Compile(crate::compiler::Job),
    /// Print the id of the engine that compiled code must match
    EngineId {
        /// x86_64 or aarch64
        #[arg(long, default_value_t = Target::NATIVE)]
        target: Target,
    },
}

#[derive(Args)]
pub struct Required {
    /// The credentials of the daemon itself
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: PathBuf,
    /// Where modules, compiled code and swapped pages are kept
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// This node's name, which no other node may have. It is the Node's, if there is one
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub node_name: String,
}

#[derive(Args)]
pub struct Options {
    /// A folder that file:// URLs may point into; repeat for more
    #[arg(long, value_name = "DIR")]
    pub module_dir: Vec<PathBuf>,
    /// Precompiled code, named as in the code cache. It runs outside the sandbox, so only root may write there
    #[arg(long, value_name = "DIR")]
    pub code_dir: Option<PathBuf>,
    /// Serves /metrics, /healthz and /readyz [default: 127.0.0.1:9479]
    #[arg(long, value_name = "IP:PORT")]
    pub metrics_addr: Option<SocketAddr>,
    /// The kind of disk behind the data directory
    #[arg(long, value_name = "CLASS", default_value = "auto")]
    pub disk_class: DiskClass,
    /// Swap operators out early to keep the daemon's resident memory below this, such as 200Mi
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub memory_budget: Option<NonZeroU64>,
    /// The most memory for compiling one module [default: three quarters of what is available]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub compile_memory: Option<NonZeroU64>,
    /// The most disk space for swapped pages [default: a quarter of the file system, from 64Mi to 8Gi]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub swap_quota: Option<NonZeroU64>,
    /// The most that swapping writes per second [default: by disk class]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub swap_rate: Option<NonZeroU64>,
    /// The most that swapping writes to flash per day [default: 1Gi]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub flash_daily_budget: Option<NonZeroU64>,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
    #[command(flatten)]
    pub delivery: crate::delivery::DeliveryArgs,
    #[command(flatten)]
    pub manage: crate::manage::ManageArgs,
    #[command(flatten)]
    pub nodes: crate::nodes::NodesArgs,
    #[command(flatten)]
    pub network: crate::network::NetworkArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DiskClass {
    Auto,
    Ssd,
    Hdd,
    Flash,
}

/// Reads a size as Kubernetes writes it.
pub fn bytes(text: &str) -> Result<NonZeroU64, String> {
    let value = Amount::from(text).value().map_err(|error| error.to_string())?;
    NonZeroU64::new(value as u64).ok_or_else(|| format!("{text:?} is less than one byte; did you mean Mi?"))
}

/// Reads a period of at least a second.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = Span(text.into()).value().map_err(|error| error.to_string())?;
    if duration < Duration::from_secs(1) { Err("the least is 1s".into()) } else { Ok(duration) }
}

fn node_name(text: &str) -> Result<String, String> {
    crate::launch::check_name("the node name", &text.to_ascii_lowercase()).map_err(|failure| failure.message)?;
    Ok(text.into())
}
