//! Kubeconfigs, which are issued from the fleet's copy of a cluster's authorities, and `hibernal kubeconfig`.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hibernal_base::file::write_atomically;
use hibernal_config::{ADMINISTRATORS, API_PORT, Config, Role};
use kube::config::Kubeconfig;
use serde_json::json;
use url::Url;

use super::folder::{Fleet, FleetFlag};
use crate::terminal;

/// The administrator's kubeconfig in a device's folder.
pub const FILE: &str = "kubeconfig";
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const LONGEST: Duration = Duration::from_secs(50 * YEAR.as_secs());

/// Issue a new kubeconfig for a device, without contacting it
#[derive(clap::Args)]
pub struct Args {
    /// The devices whose kubeconfigs to renew [default: every server in the fleet]
    devices: Vec<String>,
    /// Where the device is now [default: as in its present kubeconfig]
    #[arg(long, value_name = "URL", value_parser = parse_server)]
    server: Option<Url>,
    /// Write to this new file, and leave the fleet's kubeconfigs as they are
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Issue it to this user, who has only the rights that RBAC gives [default: an administrator]
    #[arg(long, requires = "out", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// The user's group
    #[arg(long, requires = "user")]
    group: Option<String>,
    /// How long it works. To be able to revoke it, use `hibernal access grant`
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = humantime::parse_duration)]
    valid_for: Duration,
}

/// Whom a kubeconfig is for, and for how long.
pub struct Holder<'a> {
    /// Who they are to Kubernetes.
    pub user: &'a str,
    /// Their group.
    pub group: Option<&'a str>,
    /// From now.
    pub valid_for: Duration,
}

/// The holder of a fleet's own kubeconfigs.
pub const ADMINISTRATOR: Holder = Holder { user: "hibernal-admin", group: Some(ADMINISTRATORS), valid_for: YEAR };

/// Issues what `args` asks for, and prints each file's path.
pub fn run(fleet: &FleetFlag, args: &Args) -> Result<()> {
    let fleet = fleet.open()?;
    let mut devices = args.devices.iter().map(|name| known(&fleet, name)).collect::<Result<Vec<_>>>()?;
    if devices.is_empty() {
        devices = fleet.devices()?.into_iter().filter(|device| device.role != Role::Agent).collect();
    }
    ensure!(!devices.is_empty(), "the fleet has no devices; make one with `hibernal flash`");
    ensure!(devices.len() == 1 || (args.out.is_none() && args.server.is_none()), "--out and --server need one device");
    let holder = match &args.user {
        Some(user) => Holder { user, group: args.group.as_deref(), valid_for: args.valid_for },
        None => Holder { valid_for: args.valid_for, ..ADMINISTRATOR },
    };
    for device in &devices {
        let own = fleet.path(&device.name, FILE);
        let text = issue(&fleet, device, args.server.clone().or_else(|| server_in(&own)).as_ref(), &holder)?;
        if let Some(out) = &args.out {
            ensure!(!out.exists(), "{} exists; choose another --out, or move it away", out.display());
        }
        let path = args.out.as_ref().unwrap_or(&own);
        write_atomically(path, text.as_bytes())?;
        terminal::print(&path.display().to_string())?;
    }
    if args.out.is_none() { gather(&fleet) } else { Ok(()) }
}

/// A server that the fleet has.
pub fn known(fleet: &Fleet, name: &str) -> Result<Config> {
    let device = fleet.flashed(name)?;
    ensure!(device.role != Role::Agent, "{name} is an agent, which has no API server; name a server of its cluster");
    Ok(device)
}

/// Replaces a device's kubeconfig in the fleet, and returns its path.
pub fn renew(fleet: &Fleet, device: &Config, server: Option<&Url>) -> Result<PathBuf> {
    let path = fleet.path(&device.name, FILE);
    write_atomically(&path, issue(fleet, device, server, &ADMINISTRATOR)?.as_bytes())?;
    gather(fleet)?;
    Ok(path)
}

/// Removes the kubeconfig of a device that is no longer a server.
pub fn withdraw(fleet: &Fleet, device: &str) -> Result<()> {
    let path = fleet.path(device, FILE);
    if path.exists() {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    gather(fleet)
}

/// The text of a kubeconfig with a new key. It is JSON, which every YAML reader takes in the same way.
pub fn issue(fleet: &Fleet, device: &Config, server: Option<&Url>, holder: &Holder) -> Result<String> {
    ensure!((Duration::from_secs(1)..=LONGEST).contains(&holder.valid_for), "--valid-for must be from 1s to 18250d");
    let seed = fleet.founder(device)?.seed.context("the device's record has no seed")?;
    let identity =
        seed.authority("client-ca")?.client(holder.user, holder.group, SystemTime::now() + holder.valid_for)?;
    let usual = usual_server(device);
    let name = &device.name;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {
            "server": server.map_or(usual.as_str(), |url| url.as_str().trim_end_matches('/')),
            // The certificate is checked against the name, so it holds at any address.
            "tls-server-name": name,
            "certificate-authority-data": BASE64_STANDARD.encode(seed.file("server-ca.crt")?),
        }}],
        "users": [{"name": name, "user": {
            "client-certificate-data": BASE64_STANDARD.encode(identity.certificate),
            "client-key-data": BASE64_STANDARD.encode(identity.key),
        }}],
    });
    Ok(format!("{kubeconfig:#}\n"))
}

/// Writes the fleet's kubeconfig from the devices'. The current context stays while its device does.
fn gather(fleet: &Fleet) -> Result<()> {
    let _lock = fleet.lock()?;
    let mut all = Kubeconfig::default();
    for path in fleet.names().iter().map(|name| fleet.path(name, FILE)).filter(|path| path.exists()) {
        match Kubeconfig::read_from(&path).and_then(|one| all.clone().merge(one)) {
            Ok(more) => all = more,
            Err(_) => {
                terminal::note(&format!("warning: {} is damaged; `hibernal kubeconfig` renews it", path.display()))
            }
        }
    }
    let before = Kubeconfig::read_from(fleet.kubeconfig()).ok().and_then(|before| before.current_context);
    all.current_context = before.filter(|name| all.contexts.iter().any(|c| c.name == *name)).or(all.current_context);
    Ok(write_atomically(&fleet.kubeconfig(), (serde_json::to_string_pretty(&all)? + "\n").as_bytes())?)
}

/// Where a device is unless the user says otherwise.
pub fn usual_server(device: &Config) -> String {
    let tunnel = device.wireguard.as_ref().map(|tunnel| in_url(tunnel.address.addr()));
    format!("https://{}:{API_PORT}", tunnel.unwrap_or_else(|| local_host(device)))
}

/// The address in the fleet's kubeconfig for `device`, if the user chose it. Any other follows the settings.
pub fn chosen_server(fleet: &Fleet, device: &Config) -> Option<Url> {
    server_in(&fleet.path(&device.name, FILE)).filter(|url| usual_server(device).parse().as_ref() != Ok(url))
}

/// The address in a device's kubeconfig.
pub fn server_in(kubeconfig: &Path) -> Option<Url> {
    Kubeconfig::read_from(kubeconfig).ok()?.clusters.pop()?.cluster?.server?.parse().ok()
}

/// How a device's own network reaches it, as the host of a URL.
pub fn local_host(device: &Config) -> String {
    device.network.address.map_or_else(|| format!("{}.local", device.name), |network| in_url(network.addr()))
}

fn in_url(address: IpAddr) -> String {
    if address.is_ipv6() { format!("[{address}]") } else { address.to_string() }
}

/// Reads `--server`: a URL, or a host with or without a port.
pub fn parse_server(text: &str) -> Result<Url, String> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
    let url = match text.parse() {
        Ok(address) => format!("https://{}:{API_PORT}", in_url(address)),
        Err(_) if text.contains("://") => text.into(),
        Err(_) if has_port => format!("https://{text}"),
        Err(_) => format!("https://{text}:{API_PORT}"),
    };
    let bare = |url: &Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
    let url = url.parse().ok().filter(|url: &Url| url.scheme() == "https" && bare(url));
    url.ok_or_else(|| format!("expected a host, or a URL such as https://192.168.1.10:{API_PORT}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_a_host_or_an_https_url() {
        for (text, url) in [
            ("shed.example.com", "https://shed.example.com:6443/"),
            ("10.0.0.1:7443", "https://10.0.0.1:7443/"),
            ("fd00::1", "https://[fd00::1]:6443/"),
            ("[fd00::1]", "https://[fd00::1]:6443/"),
            ("https://shed", "https://shed/"),
        ] {
            assert_eq!(parse_server(text).unwrap().as_str(), url);
        }
        for text in ["", "http://shed", "https://me@shed", "shed/api", "shed:port"] {
            assert!(parse_server(text).is_err(), "{text}");
        }
    }
}
