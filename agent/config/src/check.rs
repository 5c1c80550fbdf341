//! The rules that the file's types do not express.

use std::net::{IpAddr, Ipv6Addr};

use hibernal_base::name::is_made_of;
use ipnet::IpNet;

use crate::der::pem_body;
use crate::{
    API_PORT, AUTHORITIES, CLUSTER_NETWORKS, Config, Network, Profile, Proxy, Role, SERVICE_KEY, Security, Seed, Urls,
    WiFi, WireGuard,
};

/// The longest list.
const ITEMS: usize = 64;
/// In bytes. With escapes they must still fit the file.
const LABELS_AND_VALUES: usize = 32 << 10;
/// The start of 2100. A clock that is set past it by mistake could never be set back.
const LATEST_TIME: u64 = 4_102_444_800;

type Checked = Result<(), String>;

macro_rules! require {
    ($holds:expr, $($problem:tt)+) => {
        if !$holds {
            return Err(format!($($problem)+));
        }
    };
}

impl Config {
    /// Names the first field that breaks a rule, and the rule.
    pub fn check(&self) -> Checked {
        let name = &self.name;
        require!(
            is_label(name) && !name.contains(char::is_uppercase) && name != "localhost" && !is_number(name),
            "name: {name:?} cannot be a host name; use up to 63 lower-case letters, digits and inner hyphens"
        );
        self.check_role()?;
        self.network.check()?;
        check_hosts("tlsNames", &self.tls_names)?;
        check_length("trustedKeys", &self.trusted_keys)?;
        check_length("updateCertificates", &self.update_certificates)?;
        // The URL is not shown, because it may hold a password.
        require!(
            self.channel.as_deref().is_none_or(is_web_url),
            "channel: write a URL such as https://updates.example.com/stable, with %-escapes for unusual characters"
        );
        self.wifi.iter().try_for_each(WiFi::check)?;
        self.proxy.iter().try_for_each(Proxy::check)?;
        check_length("certificateAuthorities", &self.certificate_authorities)?;
        check_length("registryMirrors", &Vec::from_iter(&self.registry_mirrors))?;
        self.registry_mirrors.iter().try_for_each(|(registry, urls)| check_mirrors(registry, urls))?;
        self.wireguard.iter().try_for_each(WireGuard::check)?;
        self.labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
        for (key, value) in &self.values {
            hibernal_bundle::values::check_key(key).map_err(|problem| format!("values: {problem}"))?;
            require!(!value.contains('\0'), "values.{key}: a value is text, and has no NUL");
        }
        let size: usize = self.labels.iter().chain(&self.values).map(|(key, value)| key.len() + value.len() + 8).sum();
        require!(
            size <= LABELS_AND_VALUES,
            "labels and values: together they may have {} KiB",
            LABELS_AND_VALUES >> 10
        );
        self.seed.iter().try_for_each(|seed| seed.check(self.join.is_some()))
    }

    /// The host and the port in `join`.
    pub fn join_address(&self) -> Option<&str> {
        self.join.as_ref()?.strip_prefix("https://")
    }

    /// The host alone, without brackets.
    pub fn join_host(&self) -> Option<&str> {
        host_of(self.join_address()?)
    }

    fn check_role(&self) -> Checked {
        let example = format!("https://192.168.1.10:{API_PORT}");
        match &self.join {
            Some(url) => {
                require!(self.join_host().is_some(), "join: {url:?} is not a server's URL, such as {example}");
                require!(self.role != Role::Single, "join: a single server joins nothing; set role to agent or server");
            }
            None => require!(self.role != Role::Agent, "join: an agent needs its server's URL, such as {example}"),
        }
        require!(
            self.role != Role::Server || self.network.address.is_some(),
            "network.address: etcd needs a fixed address; set one, or use role single for a cluster with one server"
        );
        require!(
            self.role == Role::Single || self.profile == Profile::Full,
            "profile: operators-only is for a device that is alone; use the role single, or the profile full"
        );
        Ok(())
    }
}

impl Network {
    fn check(&self) -> Checked {
        if let Some(name) = &self.interface {
            require!(
                name.len() < 16 && is_made_of(name, "-_."),
                "network.interface: {name:?} is not a name such as eth0"
            );
        }
        self.address.iter().try_for_each(|address| check_address("network.address", address))?;
        match (self.address, self.gateway) {
            (None, Some(_)) => return Err("network.gateway: set network.address too, or leave both to DHCP".into()),
            (Some(address), Some(gateway)) => {
                let link_local = matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local());
                require!(
                    (address.contains(&gateway) || link_local) && gateway != address.addr(),
                    "network.gateway: {gateway} is not another host in {}",
                    address.trunc()
                );
            }
            (_, None) => {}
        }
        check_length("network.dns", &self.dns)?;
        check_hosts("network.ntp", &self.ntp)
    }
}

impl WiFi {
    fn check(&self) -> Checked {
        let (ssid, country) = (&self.ssid, &self.country);
        require!((1..=32).contains(&ssid.len()), "wifi.ssid: a network's name has 1 to 32 bytes, not {}", ssid.len());
        require!(
            country.len() == 2 && country.bytes().all(|letter| letter.is_ascii_alphabetic()),
            "wifi.country: {country:?} is not a country's two letters, such as DE or US"
        );
        match (self.password.as_ref().map(String::len), self.security) {
            (None, Security::Auto) | (Some(8..=63), _) | (Some(1..=128), Security::Wpa3) => Ok(()),
            (None, _) => Err("wifi.password: give it, or leave wifi.security out for an open network".into()),
            (Some(_), _) => Err("wifi.password: it needs 8 to 63 bytes, or up to 128 with security: wpa3".into()),
        }
    }
}

impl Proxy {
    fn check(&self) -> Checked {
        // The URL is not shown, because it may hold a password.
        require!(
            is_web_url(&self.url),
            "proxy.url: write a URL such as http://proxy.example.com:3128, with %-escapes for unusual characters"
        );
        check_length("proxy.except", &self.except)?;
        for entry in &self.except {
            require!(
                is_host(entry.strip_prefix('.').unwrap_or(entry)) || entry.parse::<IpNet>().is_ok(),
                "proxy.except: {entry:?} is not like example.com, which covers its subdomains, or 192.168.0.0/16"
            );
        }
        Ok(())
    }
}

/// A selector must be able to name it.
fn check_label(key: &str, value: &str) -> Checked {
    require!(
        key.len() <= 253 && is_made_of(key, "-_./"),
        "labels: {key:.80?} is not a label's key; use letters, digits, '-', '_', '.' and '/'"
    );
    let is_odd = |c| hibernal_base::drives_terminal(c) || ",=!()\t".contains(c);
    require!(
        value.chars().count() <= 63 && value.trim() == value && !value.contains(is_odd),
        "labels.{key}: {value:.80?} is not a label's value; use one line of up to 63 characters, without , = ! ( )"
    );
    Ok(())
}

fn check_mirrors(registry: &str, Urls(urls): &Urls) -> Checked {
    require!(
        registry == "*" || host_of(registry).is_some() || is_host(registry),
        "registryMirrors: {registry:?} is not a registry's name, such as docker.io, registry.example.com:5000 or \"*\""
    );
    check_length("registryMirrors", urls)?;
    require!(
        !urls.is_empty() && urls.iter().all(|url| is_web_url(url) && !url.contains(['@', '?'])),
        "registryMirrors: give {registry} URLs such as https://mirror.example.com, with no login"
    );
    Ok(())
}

impl WireGuard {
    fn check(&self) -> Checked {
        check_address("wireguard.address", &self.address)?;
        let (endpoint, allowed) = (&self.peer.endpoint, &self.peer.allowed_ips);
        require!(
            host_of(endpoint).is_some(),
            "wireguard.peer.endpoint: {endpoint:?} is not a host and a port, such as vpn.example.com:51820"
        );
        require!(self.peer.keepalive > 0, "wireguard.peer.keepalive: with 0 the device would never open the tunnel");
        check_length("wireguard.peer.allowedIPs", allowed)?;
        require!(
            allowed.iter().all(|network| network.prefix_len() > 0),
            "wireguard.peer.allowedIPs: the tunnel cannot be the default route; list the networks that reach the device"
        );
        require!(
            allowed.iter().any(|network| *network != IpNet::from(self.address.addr())),
            "wireguard.peer.allowedIPs: list the networks that reach the device, or widen wireguard.address's prefix"
        );
        Ok(())
    }
}

impl Seed {
    fn check(&self, joins: bool) -> Checked {
        const ADVICE: &str = "make the file again with `hibernal configure`";
        require!(self.time < LATEST_TIME, "seed.time: {} is after the year 2100; {ADVICE}", self.time);
        for token in std::iter::once(&self.token).chain(&self.agent_token) {
            let plain = is_made_of(token, ":.") && !token.ends_with(':');
            require!(plain && (16..=256).contains(&token.len()), "seed: a token is damaged; {ADVICE}");
        }
        for pem in self.daemon.iter().flat_map(|own| [&own.server_authority, &own.certificate, &own.key]) {
            require!(pem_body(pem).is_some(), "seed.daemon: it is damaged; {ADVICE}");
        }
        if joins {
            require!(self.tls.is_empty(), "seed.tls: a device that joins gets these from its server; {ADVICE}");
            return Ok(());
        }
        let pairs = AUTHORITIES.iter().flat_map(|name| [format!("{name}.crt"), format!("{name}.key")]);
        let expected: Vec<_> = pairs.chain([SERVICE_KEY.into()]).collect();
        for path in &expected {
            let whole = self.tls.get(path).and_then(|text| pem_body(text)).is_some();
            require!(whole, "seed.tls: {path} is missing or damaged; {ADVICE}");
        }
        require!(self.tls.len() == expected.len(), "seed.tls: it has a file that k3s does not read; {ADVICE}");
        Ok(())
    }
}

fn check_length<T>(field: &str, list: &[T]) -> Checked {
    require!(list.len() <= ITEMS, "{field}: {} entries are too many: the limit is {ITEMS}", list.len());
    Ok(())
}

fn check_hosts(field: &str, hosts: &[String]) -> Checked {
    check_length(field, hosts)?;
    for host in hosts {
        require!(is_host(host), "{field}: {host:?} is not a host name or an IP address");
    }
    Ok(())
}

fn check_address(field: &str, network: &IpNet) -> Checked {
    let address = network.addr();
    let has_edges = address.is_ipv4() && network.prefix_len() < 31;
    let edge = has_edges && [network.network(), network.broadcast()].contains(&address);
    let special = address.is_loopback() || address.is_multicast() || address.is_unspecified();
    require!(
        !edge && !special && network.prefix_len() > 0,
        "{field}: {network} is not an address that a host can have"
    );
    for taken in CLUSTER_NETWORKS {
        require!(!taken.contains(&address), "{field}: k3s uses {taken} inside the cluster; choose another network");
    }
    Ok(())
}

/// The host in `HOST:PORT` or `[IPV6]:PORT`.
fn host_of(endpoint: &str) -> Option<&str> {
    let (host, port) = endpoint.rsplit_once(':')?;
    port.parse::<u16>().ok().filter(|number| *number > 0 && is_number(port))?;
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok().then_some(address),
        None => (is_host(host) && !host.contains(':')).then_some(host),
    }
}

fn is_web_url(url: &str) -> bool {
    let Some(rest) = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://")) else { return false };
    let host = rest.split(['/', '?']).next().and_then(|authority| authority.rsplit('@').next()).unwrap_or_default();
    let plain = is_made_of(url, "-._~:/?@[]%&=+");
    plain && url.len() <= 2048 && (host_of(host).is_some() || host_of(&format!("{host}:1")).is_some())
}

fn is_host(text: &str) -> bool {
    let is_name = text.len() <= 253 && text.split('.').all(is_label) && !text.rsplit('.').next().is_some_and(is_number);
    is_name || text.parse::<IpAddr>().is_ok()
}

fn is_label(text: &str) -> bool {
    hibernal_base::name::is_label(&text.to_ascii_lowercase())
}

fn is_number(text: &str) -> bool {
    text.bytes().all(|c| c.is_ascii_digit())
}
