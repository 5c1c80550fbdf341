//! Downloads, sideloading, and installing and rolling back bundles.
//!
//! [`Delivery`] runs on the device. [`check`], [`apply`] and [`wait_ready`] also run on a workstation, where they
//! use the caller's own client.

mod admit;
mod agreement;
mod channel;
mod cluster;
mod download;
mod error;
mod freeze;
mod identity;
mod ledger;
mod mend;
mod modules;
mod oci;
mod outcome;
mod quota;
mod ready;
mod replicas;
mod sideload;
mod systems;
mod transaction;
mod web;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hibernal_bundle::{Store, Trust};
use hibernal_cluster::Nodes;
use ipnet::IpNet;
use url::Url;

pub use admit::Begun;
pub use channel::{CHANNEL_FILE, Channel, Offer};
pub use cluster::{apply, apply_objects, check};
pub use error::Error;
pub use identity::Caller;
pub use ledger::BundleStatus;
pub use modules::Asker;
pub use oci::{WASM_LAYER, docker_login, parse_reference};
pub use outcome::Outcome;
pub use quota::{PREVIOUS_MODULE, Reservation};
pub use ready::wait_ready;
pub use systems::{Arrival, Intake, SystemOffer};
pub use transaction::PUSH_LEASE;
pub use web::install_tls_provider;

/// How a device takes deliveries.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Holds the module store, the code cache and the record of installed bundles.
    pub data_dir: PathBuf,
    /// The node that Events are about.
    pub node_name: String,
    /// The keys whose bundles are installed.
    pub trust: Trust,
    /// Only code that was compiled for this engine is taken from a bundle.
    pub engine_id: String,
    /// A folder to watch for bundles.
    pub sideload_dir: Option<PathBuf>,
    /// A channel to poll for bundles.
    pub channel: Option<Url>,
    /// The time between polls of the channel.
    pub channel_interval: Duration,
    /// Addresses that may be downloaded from although they are loopback, link-local or the node's own.
    pub allowed_destinations: Vec<IpNet>,
    /// PEM files of certificate authorities to trust beside the system's.
    pub certificate_authorities: Vec<PathBuf>,
    /// Registries, as `host` or `host:port`, that are spoken to without TLS.
    pub plain_http_registries: Vec<String>,
    /// The most bytes that modules, code and downloads may take together.
    pub quota: u64,
    /// How long a new version's operators have to become Ready.
    pub install_timeout: Duration,
}

/// Brings modules and bundles onto one device.
pub struct Delivery {
    settings: Settings,
    store: Store,
    ledger: ledger::Ledger,
    identities: identity::Identities,
    claims: transaction::Claims,
    space: quota::Space,
    web: web::Web,
    downloads: download::Downloads,
    events: outcome::Events,
    nodes: Option<Arc<Nodes>>,
    duds: replicas::Duds,
    systems: systems::Systems,
}

impl Delivery {
    /// Opens the store, resumes interrupted installs, and starts the sideload folder and the channel if they are
    /// set. `config` is the daemon's own; its API server need not be up yet. Bundles and modules are shared with `nodes`.
    pub fn start(settings: Settings, config: kube::Config, nodes: Option<Arc<Nodes>>) -> Result<Arc<Self>, Error> {
        let this = Arc::new(Self {
            store: Store::open(&settings.data_dir),
            ledger: ledger::Ledger::new(&settings.data_dir).kept_by(&settings.node_name),
            identities: identity::Identities::new(config),
            claims: Default::default(),
            space: Default::default(),
            web: web::Web::new(&settings)?,
            downloads: download::Downloads::new(&settings.data_dir),
            events: Default::default(),
            nodes,
            duds: Default::default(),
            systems: Default::default(),
            settings,
        });
        drop(std::fs::remove_dir_all(freeze::scratch_folder(&this.settings.data_dir)));
        this.resume_all();
        if let Some(nodes) = &this.nodes {
            this.start_sharing(nodes);
        }
        tokio::spawn(this.clone().mend_regularly());
        tokio::spawn(this.clone().collect_regularly());
        if let Some(folder) = &this.settings.sideload_dir {
            tokio::spawn(this.clone().watch_folder(folder.clone()));
        }
        if let Some(channel) = &this.settings.channel {
            tokio::spawn(this.clone().follow_channel(channel.clone()));
        }
        Ok(this)
    }

    /// The keys whose bundles are installed.
    pub fn trust(&self) -> &Trust {
        &self.settings.trust
    }

    /// The module store.
    pub fn store(&self) -> &Store {
        &self.store
    }
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

/// A task's result, or its panic. A task is cancelled only when the runtime stops, which ends this one too.
async fn joined<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// The pause after this many failures in a row: about a second, doubling up to `longest`.
fn backoff(failures: u32, longest: Duration) -> Duration {
    jitter(Duration::from_secs(1 << failures.saturating_sub(1).min(20)).min(longest))
}

/// Up to a fifth less than `pause`, so that a fleet that lost power together does not call home together.
fn jitter(pause: Duration) -> Duration {
    pause.mul_f64(1.0 - fastrand::f64() / 5.0)
}
