//! The settings of systemd-networkd. A configuration's strings were checked when it was read, so none needs quoting.

use std::fmt::Display;

use hibernal_config::{Config, Network, WireGuard};

const WIRELESS: &str = "25-wireless.network";
const TUNNEL_DEVICE: &str = "30-tunnel.netdev";
const TUNNEL: &str = "30-tunnel.network";
/// The files that only some settings have.
pub(crate) const OPTIONAL: [&str; 3] = [WIRELESS, TUNNEL_DEVICE, TUNNEL];

/// Each file's name and text.
pub(crate) fn files(config: &Config) -> Vec<(&'static str, String)> {
    let (network, dhcp) = (&config.network, Network { address: None, gateway: None, ..config.network.clone() });
    let (wired, wireless) =
        if config.wifi.is_some() && network.interface.is_none() { (&dhcp, network) } else { (network, &dhcp) };
    // What has a kind is virtual, and belongs to k3s.
    let ports = format!("Type=ether\nKind=!*\n{}", lines("Name", &network.interface));
    let mut files = vec![("20-wired.network", link(&ports, wired, 100))];
    if config.wifi.is_some() {
        files.push((WIRELESS, link("Type=wlan\n", wireless, 600)));
    }
    if let Some(tunnel) = &config.wireguard {
        files.push((TUNNEL_DEVICE, tunnel_device(tunnel)));
        files.push((TUNNEL, format!("[Match]\nName=wg0\n[Network]\nAddress={}\n", tunnel.address)));
    }
    files
}

/// One `key=value` line for each value.
fn lines<T: Display>(key: &str, values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| format!("{key}={value}\n")).collect()
}

/// Of two default routes, the one with the lower `metric` is taken.
fn link(matching: &str, network: &Network, metric: u32) -> String {
    let addressing = match network.address {
        // k3s needs its address to exist, with or without a cable.
        Some(address) => format!("Address={address}\nConfigureWithoutCarrier=yes\n"),
        None => "DHCP=yes\n".into(),
    };
    [
        &format!("[Match]\n{matching}[Network]\nMulticastDNS=yes\n{addressing}"),
        &lines("DNS", &network.dns),
        &lines("NTP", &network.ntp),
        &String::from_iter(network.gateway.map(|gateway| format!("[Route]\nGateway={gateway}\nMetric={metric}\n"))),
        &format!("[DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nRouteMetric={metric}\n[DHCPv6]\nUseHostname=no\n"),
    ]
    .map(String::as_str)
    .concat()
}

fn tunnel_device(WireGuard { private_key, peer, .. }: &WireGuard) -> String {
    [
        "[NetDev]\nName=wg0\nKind=wireguard\n[WireGuard]\nRouteTable=main\n",
        &lines("PrivateKey", private_key),
        &format!("[WireGuardPeer]\nPublicKey={}\nEndpoint={}\n", peer.public_key, peer.endpoint),
        &format!("PersistentKeepalive={}\n", peer.keepalive),
        &lines("PresharedKey", peer.preshared_key),
        &lines("AllowedIPs", &peer.allowed_ips),
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::{CONFIG, scratch};

    fn check(settings: &str, file: &str, present: &[&str], absent: &[&str]) {
        let (_folder, root) = scratch();
        root.write(CONFIG, &format!("name: shed\n{settings}")).unwrap();
        let (_, text) = files(&root.config().unwrap()).into_iter().find(|(name, _)| *name == file).unwrap();
        for line in present {
            assert!(text.lines().any(|found| found == *line), "{line} is not in\n{text}");
        }
        for key in absent {
            assert!(!text.lines().any(|found| found.starts_with(key)), "{key} is in\n{text}");
        }
    }

    #[test]
    fn the_default_is_dhcp_on_every_wired_port() {
        check("", "20-wired.network", &["DHCP=yes", "Kind=!*", "MulticastDNS=yes"], &["Name=", "Address="]);
    }

    #[test]
    fn a_fixed_address_needs_no_cable() {
        let settings = "network: {interface: eth1, address: 192.0.2.7/24, gateway: 192.0.2.1, dns: [192.0.2.2, \
                        192.0.2.3], ntp: [time.example]}";
        let lines = ["Name=eth1", "Address=192.0.2.7/24", "Gateway=192.0.2.1", "DNS=192.0.2.3", "NTP=time.example"];
        check(settings, "20-wired.network", &lines, &["DHCP="]);
        check(settings, "20-wired.network", &["ConfigureWithoutCarrier=yes"], &[]);
    }

    #[test]
    fn a_fixed_address_is_the_wireless_interfaces_unless_a_port_is_named() {
        for (port, fixed, leased) in [("", "25-wireless", "20-wired"), (", interface: eth0", "20-wired", "25-wireless")]
        {
            let settings = format!("wifi: {{ssid: a, country: DE}}\nnetwork: {{address: 192.0.2.7/24{port}}}");
            check(&settings, &format!("{fixed}.network"), &["Address=192.0.2.7/24"], &["DHCP="]);
            check(&settings, &format!("{leased}.network"), &["DHCP=yes"], &["Address="]);
        }
    }

    #[test]
    fn the_tunnel_dials_out_and_routes_the_peers_networks() {
        let key = format!("{}=", "A".repeat(43));
        let peer = format!("{{publicKey: {key}, endpoint: 'vpn.example:51820'}}");
        let settings = format!("wireguard: {{address: 10.9.0.2/24, privateKey: {key}, peer: {peer}}}");
        let lines =
            ["Endpoint=vpn.example:51820", "AllowedIPs=10.9.0.0/24", "PersistentKeepalive=25", "RouteTable=main"];
        check(&settings, "30-tunnel.netdev", &lines, &["ListenPort=", "PresharedKey="]);
        check(&settings, "30-tunnel.network", &["Address=10.9.0.2/24"], &[]);
    }
}
