//! What k3s needs in order to run unattended.

pub(crate) mod bundled_images;
mod credentials;
mod images;
mod node;
mod programs;
mod settings;
#[cfg(test)]
pub(crate) mod tests;

use std::net::UdpSocket;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use hibernal_config::{Config, Profile, Role};

pub use self::credentials::renewal_due;
pub use self::node::check_node;
pub(crate) use self::node::node_is_ready;
use self::settings::Situation;
use crate::{Root, clock, datastore, interfaces, tool};

/// Its unit starts only if this exists.
pub(crate) const ENV: &str = "run/hibernal/k3s.env";
/// `hibernal-zram.service` starts only if this exists.
const ZRAM: &str = "run/hibernal/zram";
pub(crate) const UNIT: &str = "hibernal-control-plane.service";

/// Run at each boot of a configured device.
pub(crate) fn enable(root: &Root, config: &Config) -> Result<()> {
    if config.profile == Profile::OperatorsOnly {
        root.write(ZRAM, "")?;
    }
    root.write(ENV, &settings::environment(config))
}

/// Run before each start of k3s.
pub fn prepare(root: &Root) -> Result<()> {
    let config = root.config()?;
    let situation = Situation { interface: await_interface(&config), has_peers: node::note_start(root, &config)? };
    clock::follow_server(root, &config).unwrap_or_else(|error| eprintln!("{error:#}"));
    settings::files(&config, &situation)
        .iter()
        .try_for_each(|(path, value)| root.write(path, &format!("{value:#}\n")))?;
    credentials::mend(root, SystemTime::now())?;
    if config.role != Role::Agent {
        datastore::prepare(root)?;
    }
    images::offer(root)?;
    // Any command that runs one of its own programs makes k3s unpack them.
    programs::unpack(root, || tool::run(command().args(["ctr", "--help"])).map(drop))
}

pub(crate) fn is_active() -> bool {
    tool::systemctl(&["is-active", UNIT]).is_ok()
}

/// Runs containerd's client, on the images and containers of Pods.
fn ctr(arguments: &[&str]) -> Result<String> {
    tool::run(command().args(["ctr", "--namespace=k8s.io"]).args(arguments))
}

/// k3s, or what stands in for it in the test image.
fn command() -> Command {
    Command::new(std::env::var_os("HIBERNAL_K3S").unwrap_or("k3s".into()))
}

/// The interface that leads to the other nodes. Left to itself, k3s takes that of the default route, which may be the dummy.
fn await_interface(config: &Config) -> String {
    let facing_server = || {
        let connected =
            |any| UdpSocket::bind(any).ok().filter(|it| it.connect(config.join_address().unwrap_or_default()).is_ok());
        Some(["0.0.0.0:0", "[::]:0"].into_iter().find_map(connected)?.local_addr().ok()?.ip())
    };
    let find = || match config.network.address {
        _ if !config.admits_peers() => Some(interfaces::STEADY_INTERFACE.into()),
        Some(address) => interfaces::holding(address.addr()),
        None => interfaces::holding(facing_server()?),
    };
    find().unwrap_or_else(|| {
        eprintln!("waiting for an address by which the other nodes can be reached");
        loop {
            std::thread::sleep(Duration::from_secs(2));
            if let Some(interface) = find() {
                return interface;
            }
        }
    })
}
