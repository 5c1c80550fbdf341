//! Bringing the running services into line with the settings. Only those that a change concerns are restarted.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use hibernal_config::Config;
use hibernal_config::live::{self, Fields};

use crate::root::{SETTINGS_IN_EFFECT, files_in, remove};
use crate::{Root, access, configure, daemon, k3s, tool};

/// Exists while rights wait for the API server.
const NOTE: &str = "run/hibernal/settings-note";
/// networkd acts after it has answered, and a confirmation must not arrive by the old address.
const SETTLING: Duration = Duration::from_secs(5);
const ACCESS_UNIT: &str = "hibernal-access.service";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Service {
    Tunnel,
    Network,
    WiFi,
    ControlPlane,
    Daemon,
    Rights,
}

/// What must start again. Without `old` settings, as after an attempt that was interrupted, everything must.
pub(super) fn concerned(old: Option<&Config>, new: &Config) -> Vec<Service> {
    use Service::*;
    let Some(old) = old else { return vec![Tunnel, Network, WiFi, ControlPlane, Daemon, Rights] };
    // A device that is alone runs Kubernetes on an address that never changes.
    let place =
        |it: &Config| it.admits_peers().then(|| (it.network.address, it.network.interface.clone(), it.wifi.is_some()));
    // Its own networks are among the proxy's exceptions.
    let networks =
        |it: &Config| it.proxy.as_ref().map(|_| (it.network.address, it.wireguard.as_ref().map(|it| it.address)));
    let has_moved = place(old) != place(new) || networks(old) != networks(new);
    let mut services = if has_moved { vec![ControlPlane, Daemon] } else { Vec::new() };
    for name in live::differences(old, new) {
        services.extend_from_slice(match name {
            "network" => &[Network],
            "wifi" => &[Network, WiFi],
            "wireguard" => &[Tunnel, Network],
            "certificateAuthorities" | "proxy" | "registryMirrors" => &[ControlPlane, Daemon],
            "tlsNames" => &[ControlPlane],
            "channel" | "diskClass" | "trustedKeys" => &[Daemon],
            "access" => &[Rights],
            _ => &[],
        });
    }
    services.sort();
    services.dedup();
    services
}

pub(super) fn bring_about(root: &Root) -> Result<()> {
    let new = root.config()?;
    let old = root.read_json::<Fields>(SETTINGS_IN_EFFECT)?.and_then(|old| live::with(&new, &old).ok());
    let services = concerned(old.as_ref(), &new);
    remove(&root.path(SETTINGS_IN_EFFECT))?;
    configure::write_files(root, &new)?;
    crate::os::write_keyring(root)?;
    // Rights come first, while the API server is up.
    if services.contains(&Service::Rights) {
        remove(&root.path(NOTE))?;
        if let Err(error) = access::attempt(root) {
            root.write(NOTE, &format!("rights will change once the API server answers ({error:#})"))?;
            tool::systemctl(&["--no-block", "restart", ACCESS_UNIT])?;
        }
    }
    let units = [(Service::Daemon, daemon::UNIT), (Service::ControlPlane, k3s::UNIT)];
    let units: Vec<_> = units.into_iter().filter(|(service, _)| services.contains(service)).map(|it| it.1).collect();
    units.iter().try_for_each(|unit| tool::systemctl(&["stop", unit]).map(drop))?;
    if services.contains(&Service::Network) {
        restart_network(root, &services)?;
    }
    // With a wrong address k3s would never finish starting.
    units.iter().rev().try_for_each(|unit| tool::systemctl(&["--no-block", "start", unit]).map(drop))?;
    configure::note_in_effect(root, &new)
}

fn restart_network(root: &Root, services: &[Service]) -> Result<()> {
    let networkctl = |arguments: &[&str]| tool::run(Command::new("networkctl").args(arguments));
    // networkd leaves a device that exists as it is.
    if services.contains(&Service::Tunnel) && root.path("sys/class/net/wg0").exists() {
        networkctl(&["delete", "wg0"])?;
    }
    networkctl(&["reload"])?;
    let radios = files_in(&root.path("sys/class/net")).into_iter().filter(|link| link.join("phy80211").exists());
    for radio in radios.filter(|_| services.contains(&Service::WiFi)) {
        let name = radio.file_name().unwrap_or_default().to_string_lossy();
        tool::systemctl(&["restart", &format!("hibernal-wifi@{name}.service")])?;
    }
    std::thread::sleep(SETTLING);
    Ok(())
}

/// What is still to come of the last change.
pub(super) fn note(root: &Root) -> Option<String> {
    let is_waiting =
        || tool::systemctl(&["show", "--value", "-p", "ActiveState,Job", ACCESS_UNIT]).is_ok_and(|it| it != "inactive");
    root.read(NOTE).ok().filter(|_| is_waiting())
}
