//! The settings of `hibernald`, and asking it how it is.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_config::{Config, Profile};

use crate::interfaces::STEADY_ADDRESS;
use crate::root::DAEMON_USER;
use crate::{Root, access, web};

pub(crate) const UNIT: &str = "hibernald.service";
/// Its unit starts only if this exists.
pub(crate) const ENV: &str = "run/hibernal/hibernald.env";
const TRUST: &str = "run/hibernal/trust.pub";
const VALUES: &str = "run/hibernal/values.json";
const KUBECONFIG: &str = "run/hibernal/hibernald.kubeconfig";
const MANAGE_PORT: u16 = 9480;
const METRICS_PORT: u16 = 9479;
const PEER_PORT: u16 = 9481;
const LARGEST_QUOTA: u64 = 8 << 30;

/// `data_size` is that of the data partition, in bytes.
pub(crate) fn enable(root: &Root, config: &Config, data_size: u64) -> Result<()> {
    let Some(kubeconfig) = access::daemon_kubeconfig(config)? else { return Ok(()) };
    root.write(KUBECONFIG, &kubeconfig)?;
    root.write_for(DAEMON_USER, TRUST, &config.trust_pem())?;
    root.write_for(DAEMON_USER, VALUES, &serde_json::to_string(&config.values)?)?;
    let flags = flags(config, data_size).join(" ");
    root.write(ENV, &format!("HIBERNALD_FLAGS=--values=/{VALUES} {flags}\n{}", web::proxy_environment(config)))
}

fn flags(config: &Config, data_size: u64) -> Vec<String> {
    let address = match config.network.address {
        // Nothing on the network needs to reach this daemon.
        _ if !config.admits_peers() => STEADY_ADDRESS,
        Some(address) => address.addr(),
        // The daemon then announces whatever address its Node has.
        None => Ipv4Addr::UNSPECIFIED.into(),
    };
    let manage = SocketAddr::new(address, MANAGE_PORT);
    // Half of the partition is always left for k3s, which deletes images and evicts Pods when space runs out.
    let quota = (data_size / 4).min(LARGEST_QUOTA);
    let mut flags = vec![
        format!("--node-name={}", config.name),
        format!("--disk-class={}", config.disk_class),
        format!("--peer-addr={}", SocketAddr::new(address, PEER_PORT)),
        format!("--manage-addr={manage}"),
        format!("--swap-quota={quota}"),
        format!("--store-quota={quota}"),
    ];
    flags.extend((!config.trusted_keys.is_empty()).then(|| format!("--trust=/{TRUST}")));
    flags.extend(config.channel.iter().map(|url| format!("--channel={url}")));
    flags.extend((config.profile == Profile::OperatorsOnly).then(|| "--no-pods".into()));
    flags.extend(web::authorities(config).map(|path| format!("--download-ca={path}")));
    for (registry, urls) in &config.registry_mirrors {
        flags.extend(urls.0.iter().map(|url| format!("--registry-mirror={registry}={url}")));
    }
    flags
}

pub(crate) fn is_ready() -> bool {
    get("/readyz").is_ok()
}

/// The body of a successful answer at its metrics port.
pub(crate) fn get(path: &str) -> Result<String> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, METRICS_PORT)).context("hibernald is not running")?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).context("hibernald does not answer")?;
    let body = answer.split_once("\r\n\r\n").filter(|(head, _)| head.starts_with("HTTP/1.1 200"));
    Ok(body.context("hibernald is not ready")?.1.to_owned())
}

#[cfg(test)]
mod tests {
    use hibernal_config::Role;

    use super::*;
    use crate::k3s::tests::{SITE, device};
    use crate::root::scratch;

    #[test]
    fn every_node_runs_the_daemon() {
        for (settings, port) in [("role: server", 6443), ("role: server\nJOIN", 6443), ("role: agent\nJOIN", 6444)] {
            let ((_folder, root), config) = (scratch(), device(&format!("{settings}\nADDRESS")));
            enable(&root, &config, 1 << 30).unwrap();
            assert!(root.read(ENV).unwrap().contains("--manage-addr=192.0.2.7:9480"));
            assert!(root.read(KUBECONFIG).unwrap().contains(&format!("https://127.0.0.1:{port}")));
            assert_eq!(config.role == Role::Agent, port == 6444);
        }
    }

    #[test]
    fn swap_and_modules_leave_half_of_the_partition() {
        let flags = |size| flags(&device(""), size)[3..].join(" ");
        let manage = "--manage-addr=203.0.113.254:9480";
        assert_eq!(flags(4_000_000_000), format!("{manage} --swap-quota=1000000000 --store-quota=1000000000"));
        assert_eq!(flags(1 << 40), format!("{manage} --swap-quota=8589934592 --store-quota=8589934592"));
    }

    #[test]
    fn it_follows_the_profile_and_the_sites_proxy_authorities_and_mirrors() {
        let (_folder, root) = scratch();
        enable(&root, &device(&format!("profile: operators-only\nADDRESS\n{SITE}")), 1 << 30).unwrap();
        let environment = root.read(ENV).unwrap();
        let flags =
            "--no-pods --download-ca=/run/hibernal/authorities.pem --registry-mirror=*=https://mirror.example\n";
        for part in ["--manage-addr=203.0.113.254:", flags, "\nHTTPS_PROXY=http://proxy.example:3128\n"] {
            assert!(environment.contains(part), "{environment}");
        }
    }
}
