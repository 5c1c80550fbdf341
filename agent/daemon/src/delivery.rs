//! Starts what brings bundles and modules to the device.

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hibernal_bundle::Trust;
use hibernal_delivery::Settings;
use ipnet::IpNet;
use url::Url;

use crate::host::Setup;

/// The flags of bundle delivery.
#[derive(clap::Args)]
#[command(next_help_heading = "Delivery")]
pub struct DeliveryArgs {
    /// A public key whose bundles are installed, as a cluster administrator; repeat for more
    #[arg(long, value_name = "PUBLIC_KEY_FILE")]
    trust: Vec<PathBuf>,
    /// A folder to watch for bundles, such as where USB sticks are mounted
    #[arg(long, value_name = "DIR")]
    sideload_dir: Option<PathBuf>,
    /// The URL of a channel to poll for bundles
    #[arg(long, value_name = "URL", value_parser = web_url)]
    channel: Option<Url>,
    /// The time between polls of the channel
    #[arg(long, value_name = "DURATION", value_parser = crate::options::duration, default_value = "15m")]
    channel_interval: Duration,
    /// How long a bundle's operators have to become Ready before the previous version returns
    #[arg(long, value_name = "DURATION", value_parser = crate::options::duration, default_value = "10m")]
    install_timeout: Duration,
    /// The most disk space for modules, compiled code and downloads
    #[arg(long, value_name = "BYTES", value_parser = crate::options::bytes, default_value = "2Gi")]
    store_quota: NonZeroU64,
    /// Allow downloads and operators' egress rules to use these loopback, link-local or own addresses
    #[arg(long, value_name = "CIDR", value_parser = network, value_delimiter = ',')]
    pub allow_destination: Vec<IpNet>,
    /// A certificate authority to trust for downloads, beside the system's; repeat for more
    #[arg(long, value_name = "FILE.pem")]
    download_ca: Vec<PathBuf>,
    /// A registry to speak to without TLS; repeat for more
    #[arg(long, value_name = "HOST[:PORT]")]
    plain_http_registry: Vec<String>,
}

/// The running delivery tasks.
pub type Delivery = Arc<hibernal_delivery::Delivery>;

pub fn start(args: &DeliveryArgs, setup: &Setup) -> anyhow::Result<Delivery> {
    let trust = Trust::read(&args.trust).context("cannot use --trust")?;
    if trust.is_empty() && (args.sideload_dir.is_some() || args.channel.is_some()) {
        tracing::warn!("there is no --trust, so every bundle will be refused");
    }
    let settings = Settings {
        data_dir: setup.data_dir.clone(),
        node_name: setup.node_name.clone(),
        trust,
        engine_id: setup.runtime.engine_id().to_owned(),
        sideload_dir: args.sideload_dir.clone(),
        channel: args.channel.clone(),
        channel_interval: args.channel_interval,
        allowed_destinations: args.allow_destination.clone(),
        certificate_authorities: args.download_ca.clone(),
        plain_http_registries: args.plain_http_registry.clone(),
        quota: args.store_quota.get(),
        install_timeout: args.install_timeout,
    };
    Ok(hibernal_delivery::Delivery::start(settings, setup.config.clone(), Some(setup.nodes.clone()))?)
}

fn web_url(text: &str) -> Result<Url, &'static str> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "https" | "http")).ok_or("write https://HOST/FOLDER")
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| "write one like 127.0.0.1/32")
}
