//! Connects each guest's network to the outside, as far as `spec.network` says.

mod certificate;
mod door;
mod injection;
mod inlet;
mod names;
mod plan;
mod scrape;
mod service;
mod warden;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;

use crate::failure::Failure;
use crate::host::Host;
use crate::options::{Options, duration};
pub use certificate::CertificateFiles;
pub use door::Door;
pub use inlet::ask;
pub use plan::Plan;
pub use warden::Warden;

/// The address at which this node opens operators' ports.
pub async fn node_address(host: &Host) -> Result<IpAddr, Failure> {
    service::address(&host.setup, host.networks.args.listen_addr).await
}

/// The flags of operators' exposed ports.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Operators' ports")]
pub struct NetworkArgs {
    /// The address at which operators' ports are opened [default: that of --manage-addr, or else the node's]
    #[arg(long, value_name = "IP")]
    listen_addr: Option<IpAddr>,
    /// How often their Services, the node's address and their certificates' age are checked
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    listen_resync: Duration,
    /// How long their certificates last. Each is replaced halfway
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = duration)]
    listen_certificate_life: Duration,
}

/// What all guests' networks share.
pub struct Networks {
    args: NetworkArgs,
    /// `--allow-destination`.
    exceptions: Arc<[IpNet]>,
    /// By `namespace/name`.
    doors: Mutex<HashMap<String, Arc<Door>>>,
}

impl Networks {
    pub fn new(options: &Options) -> Self {
        let mut args = options.network.clone();
        let managed = options.manage.manage_addr.map(|address| address.ip());
        args.listen_addr = args.listen_addr.or(managed).filter(|address| !address.is_unspecified());
        Self { args, exceptions: options.delivery.allow_destination.as_slice().into(), doors: Mutex::default() }
    }
}
