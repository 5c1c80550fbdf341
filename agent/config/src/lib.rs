//! One device's configuration: the file that `hibernal flash` puts on the boot partition and first boot consumes.
//!
//! The boot partition (format 1) holds:
//!
//! ```text
//! hibernal.yaml        a `Config`: the settings that a person writes, then the `seed` that the CLI generates
//! bundles/*.hib        the first bundles
//! backup.tar.gz        a backup to start from
//! hibernal-error.txt   written by the device, when it cannot use the configuration
//! ```
//!
//! Every string in a [`Config`] that [`Config::read`] returns is safe to write unquoted into a systemd or k3s file,
//! but for labels, values, and the name and the password of a [`WiFi`]. No error shows a secret.

pub mod backup;
mod certificate;
mod check;
mod der;
mod file;
mod keys;
pub mod live;
mod model;
mod pki;
mod scalar;
pub mod sealed;
pub mod signed;

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

pub use certificate::Certificate;
pub use file::find;
pub use keys::{Identity, Key, TrustedKey};
pub use model::{
    Access, AccessRole, Config, Credential, DiskClass, Network, Peer, Profile, Proxy, Role, Security, Seed, Urls, WiFi,
    WireGuard,
};
pub use pki::{Authority, daemon_user};
pub use scalar::{optional as optional_text, parse_address};

/// The format that this crate reads and writes.
pub const FORMAT: u32 = 1;
/// The configuration's name on the boot partition.
pub const FILE: &str = "hibernal.yaml";
/// Where the device explains why it refused the configuration.
pub const ERROR_FILE: &str = "hibernal-error.txt";
/// The boot partition's folder of first bundles.
pub const BUNDLES_DIR: &str = "bundles";
/// The API server's port.
pub const API_PORT: u16 = 6443;
/// The port at which a device answers its fleet's administrators without Kubernetes.
pub const RESCUE_PORT: u16 = 9482;
/// The group of those administrators' certificates.
pub const ADMINISTRATORS: &str = "system:masters";
/// k3s's networks for Pods and for Services.
pub const CLUSTER_NETWORKS: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 42, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 43, 0, 0)), 16),
];
/// The group of every node's `hibernald`.
pub const DAEMON_GROUP: &str = "hibernal:nodes";
/// The authorities that k3s adopts from `server/tls`, where each is a `.crt` and a `.key` file.
pub const AUTHORITIES: [&str; 5] = ["server-ca", "client-ca", "request-header-ca", "etcd/peer-ca", "etcd/server-ca"];
/// The file in `server/tls` whose key signs ServiceAccount tokens.
pub const SERVICE_KEY: &str = "service.key";

/// Why there is no usable configuration. Its text is the whole cause.
pub type Error = hibernal_bundle::Error;
