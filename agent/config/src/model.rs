//! What the file can say.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{FORMAT, Key, TrustedKey, UpdateCertificate, scalar};

/// One device's configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    /// The file format.
    #[serde(default = "current_format")]
    pub format: u32,
    /// The host name and the node name: one DNS label.
    pub name: String,
    /// The device's part in its cluster.
    #[serde(default)]
    pub role: Role,
    /// The URL of a server whose cluster this device joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub join: Option<String>,
    /// The wired network.
    #[serde(default, deserialize_with = "scalar::or_default", skip_serializing_if = "is_default")]
    pub network: Network,
    /// More names and addresses for the API server's certificate.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub tls_names: Vec<String>,
    /// The keys whose bundles are installed.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub trusted_keys: Vec<TrustedKey>,
    /// The certificates whose OS updates are installed.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub update_certificates: Vec<UpdateCertificate>,
    /// The URL of a channel to poll for bundles and OS updates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<String>,
    /// The kind of disk that swap is on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disk_class: DiskClass,
    /// An outbound tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wireguard: Option<WireGuard>,
    /// The cluster's secrets. Without them k3s makes its own, and nobody has a kubeconfig.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<Seed>,
}

/// A device's part in its cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The cluster's only server, on SQLite. Agents may join it.
    #[default]
    Single,
    /// One of several servers, on embedded etcd. The one without `join` starts the cluster.
    Server,
    /// A node without an API server.
    Agent,
}

/// The value of `hibernald --disk-class`, which is also how it displays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskClass {
    /// Measure the disk.
    #[default]
    Auto,
    /// A solid-state disk.
    Ssd,
    /// A spinning disk.
    Hdd,
    /// An SD card, eMMC or USB stick.
    Flash,
}

/// The wired network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Network {
    /// The interface to configure; without it, every wired one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// A fixed address; without it, DHCP.
    #[serde(with = "scalar::optional", skip_serializing_if = "Option::is_none")]
    pub address: Option<IpNet>,
    /// The default route that goes with a fixed address.
    #[serde(with = "scalar::optional", skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    /// Name servers.
    #[serde(with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub dns: Vec<IpAddr>,
    /// Time servers.
    #[serde(with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub ntp: Vec<String>,
}

/// A WireGuard tunnel that the device opens and keeps open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WireGuard {
    /// The device's address in the tunnel.
    #[serde(with = "scalar::required")]
    pub address: IpNet,
    /// The device's key. The CLI makes one if it is missing; a device needs it.
    #[serde(default, with = "scalar::optional", skip_serializing_if = "Option::is_none")]
    pub private_key: Option<Key>,
    /// The other end.
    pub peer: Peer,
}

/// The other end of the tunnel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Peer {
    /// The peer's public key.
    #[serde(with = "scalar::required")]
    pub public_key: Key,
    /// Where the peer listens, as `HOST:PORT`.
    pub endpoint: String,
    /// The networks behind the peer. Reading fills an empty list with the tunnel's own network.
    #[serde(rename = "allowedIPs", alias = "allowedIps", default, with = "scalar::list")]
    pub allowed_ips: Vec<IpNet>,
    /// A key that both ends share.
    #[serde(default, with = "scalar::optional", skip_serializing_if = "Option::is_none")]
    pub preshared_key: Option<Key>,
    /// Seconds between the packets that keep a NAT mapping open.
    #[serde(default = "usual_keepalive")]
    pub keepalive: u16,
}

/// What a device needs in order to be reachable with a kubeconfig that was made before its first boot.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Seed {
    /// When the file was made, in seconds since 1970. The device's clock never starts earlier.
    pub time: u64,
    /// k3s's `token`. For a device that joins, it also pins the cluster's authority.
    pub token: String,
    /// k3s's `agent-token`, on servers. It admits agents without giving them the cluster's keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_token: Option<String>,
    /// PEM text by path under k3s's `server/tls`. Empty for a device that joins.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tls: BTreeMap<String, String>,
    /// For a device that joins, and so cannot issue one itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub daemon: Option<Credential>,
}

/// How one node's `hibernald` and the API server know each other, in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Credential {
    /// The certificate of the API server's authority.
    pub server_authority: String,
    /// The daemon's certificate.
    pub certificate: String,
    /// The daemon's key.
    pub key: String,
}

impl Config {
    /// The defaults: a single server that uses DHCP and trusts no key.
    pub fn named(name: &str) -> Self {
        Self {
            format: FORMAT,
            name: name.into(),
            role: Role::default(),
            join: None,
            network: Network::default(),
            tls_names: Vec::new(),
            trusted_keys: Vec::new(),
            update_certificates: Vec::new(),
            channel: None,
            disk_class: DiskClass::default(),
            wireguard: None,
            seed: None,
        }
    }

    /// Every name and address that the API server's certificate must have, each once.
    pub fn server_names(&self) -> Vec<String> {
        let addresses = self.network.address.into_iter().chain(self.wireguard.as_ref().map(|tunnel| tunnel.address));
        let mut names = vec![self.name.clone(), format!("{}.local", self.name)];
        for name in addresses.map(|network| network.addr().to_string()).chain(self.tls_names.iter().cloned()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The trusted keys, as a file for `hibernald --trust`. Empty if there are none.
    pub fn trust_pem(&self) -> String {
        self.trusted_keys.iter().map(TrustedKey::to_pem).collect()
    }
}

impl fmt::Display for DiskClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seed").field("time", &self.time).finish_non_exhaustive()
    }
}

fn current_format() -> u32 {
    FORMAT
}

fn usual_keepalive() -> u16 {
    25
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
