//! What the file can say.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Certificate, FORMAT, Key, TrustedKey, scalar};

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
    /// Whether the device runs Pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub profile: Profile,
    /// Addresses and name servers.
    #[serde(default, deserialize_with = "scalar::or_default", skip_serializing_if = "is_default")]
    pub network: Network,
    /// A wireless network to join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wifi: Option<WiFi>,
    /// A proxy for downloads and container images.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    /// Authorities that those may be served under, beside the public ones.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub certificate_authorities: Vec<Certificate>,
    /// The mirrors to try before a registry, by its name. `*` stands for every other registry.
    #[serde(default, deserialize_with = "scalar::or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub registry_mirrors: BTreeMap<String, Urls>,
    /// More names and addresses for the API server's certificate.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub tls_names: Vec<String>,
    /// The keys whose bundles are installed.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub trusted_keys: Vec<TrustedKey>,
    /// The certificates whose OS updates are installed.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub update_certificates: Vec<Certificate>,
    /// The URL of a channel to poll for bundles and OS updates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<String>,
    /// The kind of disk that swap is on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disk_class: DiskClass,
    /// An outbound tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wireguard: Option<WireGuard>,
    /// What selects the device in its fleet.
    #[serde(default, deserialize_with = "scalar::or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// What `${values.KEY}` stands for in a bundle. They may hold any text.
    #[serde(default, deserialize_with = "scalar::or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, String>,
    /// Who may use the cluster. The CLI adds it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Access,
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

/// What a device runs beside the API server and operators.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Profile {
    /// A kubelet, containerd and a network for Pods.
    #[default]
    Full,
    /// None of those.
    OperatorsOnly,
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

/// Addresses and name servers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Network {
    /// The wired interface to configure; without it, every one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// A fixed address; without it, DHCP. With Wi-Fi it is the wireless interface's, unless a wired one is named.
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

/// Whom a server binds to its roles.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Access {
    /// Each person's role, by the user in their certificate.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub people: BTreeMap<String, AccessRole>,
    /// The only nodes whose daemons have rights; without it, all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Vec<String>>,
}

/// A role that ships. It displays as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AccessRole {
    /// Looks at everything but Secrets, settings and the system's log.
    Viewer,
    /// Also runs operators, and updates and restarts devices.
    Operator,
    /// Administers the cluster.
    Admin,
}

/// A wireless network. Its name and password may hold any text.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WiFi {
    /// Its name.
    pub ssid: String,
    /// Its password; without one, the network is open.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    /// Whose radio rules apply, as two letters of ISO 3166.
    pub country: String,
    /// How the password is used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub security: Security,
}

/// How a wireless network's password is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Security {
    /// WPA3 if the network and the adapter have it, and else WPA2.
    #[default]
    Auto,
    /// Only WPA2.
    Wpa2,
    /// Only WPA3.
    Wpa3,
}

/// An HTTP proxy.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// Its URL, which may hold a login.
    pub url: String,
    /// Domains, addresses and networks to reach directly, beside the cluster's own.
    #[serde(default, with = "scalar::list", skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<String>,
}

/// One URL or several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Urls(#[serde(with = "scalar::list")] pub Vec<String>);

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
            profile: Profile::default(),
            network: Network::default(),
            wifi: None,
            proxy: None,
            certificate_authorities: Vec::new(),
            registry_mirrors: BTreeMap::new(),
            tls_names: Vec::new(),
            trusted_keys: Vec::new(),
            update_certificates: Vec::new(),
            channel: None,
            disk_class: DiskClass::default(),
            wireguard: None,
            labels: BTreeMap::new(),
            values: BTreeMap::new(),
            access: Access::default(),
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

    /// Whether other nodes can be in its cluster.
    pub fn admits_peers(&self) -> bool {
        // No other node can rely on a leased address.
        self.role != Role::Single || (self.network.address.is_some() && self.profile == Profile::Full)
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

impl fmt::Display for AccessRole {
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

impl fmt::Debug for WiFi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WiFi").field("ssid", &self.ssid).finish_non_exhaustive()
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").finish_non_exhaustive()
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
