//! Operators' exposed ports, with their Services and certificates.
//!
//! The invariant: only what `spec.network.listen` names is opened, and no Service of someone else's is touched.

mod certificate;
mod exposure;
mod ingress;
mod injection;
mod owner;
mod ports;
mod proxy;
mod scrape;
mod service;

use std::net::IpAddr;
use std::time::Duration;

pub use certificate::CertificateFiles;
pub use exposure::Exposure;
pub use ingress::Ingress;
pub use owner::Owner;
pub use ports::Ports;
pub use proxy::ask;

/// Where a node opens ports, and how it keeps their Services and certificates.
pub struct Settings {
    /// The daemon's own.
    pub client: kube::Client,
    /// The node's name.
    pub node: String,
    /// Without one, the node's is used.
    pub address: Option<IpAddr>,
    /// How often the Services, the node's address and the certificates' age are checked.
    pub resync: Duration,
    /// How long a certificate lasts.
    pub certificate_life: Duration,
}
