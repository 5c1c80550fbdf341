//! The command line.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use hibernal_api::{Amount, Failure, Span};
use hibernal_sandbox::Target;
use ipnet::IpNet;
use url::Url;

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
    Compile(hibernal_runner::compiler::Job),
    /// Print the id of the engine that compiled code must match
    EngineId {
        /// x86_64 or aarch64
        #[arg(long, default_value_t = Target::NATIVE)]
        target: Target,
    },
}

#[derive(Args)]
pub struct Required {
    /// The credentials of the daemon itself. They are read once
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: PathBuf,
    /// Where modules, compiled code and swapped pages are kept. One daemon can use it at a time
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
    /// Serves /metrics, /healthz, and /readyz, which needs the API server and the disk [default: 127.0.0.1:9479]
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
    pub delivery: DeliveryArgs,
    #[command(flatten)]
    pub manage: ManageArgs,
    #[command(flatten)]
    pub nodes: NodesArgs,
    #[command(flatten)]
    pub network: NetworkArgs,
}

/// The flags of bundle delivery.
#[derive(Args)]
#[command(next_help_heading = "Delivery")]
pub struct DeliveryArgs {
    /// A public key whose bundles are installed, as a cluster administrator; repeat for more
    #[arg(long, value_name = "PUBLIC_KEY_FILE")]
    pub trust: Vec<PathBuf>,
    /// A folder to watch for bundles, such as where USB sticks are mounted
    #[arg(long, value_name = "DIR")]
    pub sideload_dir: Option<PathBuf>,
    /// The URL of a channel to poll for bundles
    #[arg(long, value_name = "URL", value_parser = web_url)]
    pub channel: Option<Url>,
    /// The time between polls of the channel, less up to a fifth at random
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "15m")]
    pub channel_interval: Duration,
    /// How long a bundle's operators have to become Ready before the previous version returns
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "10m")]
    pub install_timeout: Duration,
    /// The most disk space for modules, compiled code and downloads
    #[arg(long, value_name = "BYTES", value_parser = bytes, default_value = "2Gi")]
    pub store_quota: NonZeroU64,
    /// Allow downloads and operators' egress rules to use these loopback, link-local or own addresses
    #[arg(long, value_name = "CIDR", value_parser = network, value_delimiter = ',')]
    pub allow_destination: Vec<IpNet>,
    /// A certificate authority to trust for downloads, beside the system's; repeat for more
    #[arg(long, value_name = "FILE.pem")]
    pub download_ca: Vec<PathBuf>,
    /// A registry to speak to without TLS; repeat for more
    #[arg(long, value_name = "HOST[:PORT]")]
    pub plain_http_registry: Vec<String>,
    /// A server to try before this registry, or before any other if it is *; repeat for more
    #[arg(long, value_name = "REGISTRY=URL")]
    pub registry_mirror: Vec<hibernal_modules::Mirror>,
    /// A YAML or JSON file of what ${values.KEY} stands for in bundles. It is read at each install
    #[arg(long, value_name = "FILE")]
    pub values: Option<PathBuf>,
    /// Refuse bundles that need Pods, because this cluster cannot run any
    #[arg(long)]
    pub no_pods: bool,
}

/// The flags of the management API.
#[derive(Args)]
pub struct ManageArgs {
    /// Serve the API behind the hibernal CLI here, to the API server only; 0.0.0.0 follows the node's address
    #[arg(long, value_name = "IP:PORT")]
    pub manage_addr: Option<SocketAddr>,
    /// How often that API checks its registration, the node's address and the API server's authority
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub manage_resync: Duration,
}

/// The flags for several nodes.
#[derive(Args)]
#[command(next_help_heading = "Several nodes")]
pub struct NodesArgs {
    /// Listen here for other nodes, while there are any; 0.0.0.0 follows the node's address [default: any port,
    /// on the Node's InternalIP or the address that faces the API server]
    #[arg(long, value_name = "IP:PORT")]
    pub peer_addr: Option<SocketAddr>,
    /// Run only the operators whose nodeSelector names this node, and take no other part in the cluster
    #[arg(long, conflicts_with_all = ["peer_addr", "manage_addr"])]
    pub visitor: bool,
}

/// The flags of operators' exposed ports.
#[derive(Args)]
#[command(next_help_heading = "Operators' ports")]
pub struct NetworkArgs {
    /// The address at which operators' ports are opened [default: that of --manage-addr, or else the node's]
    #[arg(long, value_name = "IP")]
    pub listen_addr: Option<IpAddr>,
    /// How often their Services, the node's address and their certificates' age are checked
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    pub listen_resync: Duration,
    /// How long their certificates last. Each is replaced halfway
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = duration)]
    pub listen_certificate_life: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DiskClass {
    Auto,
    Ssd,
    Hdd,
    Flash,
}

/// Reads a size as Kubernetes writes it.
fn bytes(text: &str) -> Result<NonZeroU64, String> {
    let value = Amount::from(text).value().map_err(|error| error.to_string())?;
    NonZeroU64::new(value as u64).ok_or_else(|| format!("{text:?} is less than one byte; did you mean Mi?"))
}

/// Reads a period of at least a second.
fn duration(text: &str) -> Result<Duration, String> {
    let duration = Span(text.into()).value().map_err(|error| error.to_string())?;
    if duration < Duration::from_secs(1) { Err("the least is 1s".into()) } else { Ok(duration) }
}

fn node_name(text: &str) -> Result<String, String> {
    Failure::check_name("the node name", &text.to_ascii_lowercase()).map_err(|failure| failure.message)?;
    Ok(text.into())
}

fn web_url(text: &str) -> Result<Url, &'static str> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "https" | "http")).ok_or("write https://HOST/FOLDER")
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| "write one like 127.0.0.1/32")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use hibernal_api::{Device, WasmOperator};
    use hibernal_hw_tests::reference;
    use kube::CustomResourceExt;

    use super::*;

    #[test]
    fn the_reference_is_current() {
        reference::check("`hibernald`", &reference::commands(Invocation::command()));
        for (kind, definition) in [("`WasmOperator`", WasmOperator::crd()), ("`Device`", Device::crd())] {
            reference::check(kind, &reference::fields(&serde_json::json!(definition)));
        }
    }
}
