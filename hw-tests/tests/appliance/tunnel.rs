//! A device that is written with dd, configured by a file, and reached only through its own tunnel. Needs root.

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Port, Process, eventually};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::json;

use crate::machine::{Machine, image};
use crate::workstation::Workstation;
use crate::{checks, operators, ring, sticks};

/// QEMU's NAT shows the host's loopback address as 10.0.2.2.
const SETTINGS: &str = "name: shed
profile: operators-only
network: {address: 10.0.2.77/24, gateway: 10.0.2.2}
wireguard:
  address: 10.99.0.2/24
  peer: {publicKey: HUB, endpoint: '10.0.2.2:51820'}
";

#[tokio::test]
async fn a_device_configured_by_a_file_is_managed_through_its_tunnel() -> Result<()> {
    let workstation = Workstation::new().await?;
    leave_the_network(&workstation).await?;
    let port = Port::reserve()?;
    workstation.run(&format!("dd if={} of=disk.img bs=1M conv=sparse; truncate -s 4G disk.img", image()?)).await?;
    let boot = workstation.boot_partition("disk.img").await?;
    let hub = workstation.run("umask 077; wg genkey | tee hub.key | wg pubkey").await?;
    workstation.write("shed.yaml", SETTINGS.replace("HUB", &hub))?;
    workstation.run("mkdir files; hibernal configure files --config shed.yaml").await?;
    let right = workstation.read("files/hibernal.yaml")?;
    let save = async |text: &str| {
        workstation.write_on_windows("saved", text)?;
        workstation
            .run(&format!("mcopy -oi {boot} saved ::Hibernal.YAML.txt; mcopy -oi {boot} hub.key ::._hibernal.yaml"))
            .await
    };

    save(&right.replace("10.0.2.77/24", "10.0.2.77")).await?;
    let explanation = "\"10.0.2.77\" is not an address with a prefix length";
    Machine::new(&workstation, &port, "", "").await?.session(async |machine| machine.shows(explanation).await).await?;
    let note = workstation.run(&format!("mtype -i {boot} ::hibernal-error.txt")).await?;
    ensure!(note.contains(explanation), "the file beside it says {note:?}");

    save(&right).await?;
    let _hub = start_hub(&workstation).await?;
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    let mut machine = Machine::new(&workstation, &port, "--online", "").await?;
    let close = json!({"command-line": format!("hostfwd_remove net tcp:{}", port.address())});
    machine.monitor("human-monitor-command", close).await?;
    machine
        .session(async |machine| {
            ring::answers(&workstation).await?;
            workstation
                .refuses("kubectl --kubeconfig fleet/devices/shed/vm.kubeconfig get namespaces", "refused")
                .await?;
            ring::works_when_pushed(&workstation).await?;
            machine.shows("10.0.2.77").await?;
            sticks::each_kind_installs(&workstation, machine, true).await?;
            sticks::each_kind_installs(&workstation, machine, false).await?;
            operators::the_reloader_runs_from_the_image(&workstation, machine).await?;
            operators::an_exposed_port_wakes_its_operator(&workstation, machine).await?;
            checks::no_unit_has_failed(machine).await?;
            checks::disk_class_is(machine, "ssd").await
        })
        .await?;
    let left = workstation.run(&format!("mdir -bi {boot}")).await?.to_lowercase();
    ensure!(!left.contains("/hibernal.yaml") && !left.contains("error"), "the boot partition still has {left}");
    Ok(())
}

/// Moves this thread, and whatever it starts from now on, to a network that has only loopback.
pub async fn leave_the_network(workstation: &Workstation) -> Result<()> {
    // SAFETY: only unsharing file descriptors is unsound.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("making a network namespace, which needs root")?;
    workstation.run("ip link set lo up").await.map(drop)
}

/// The tunnel's other end, in user space because not every kernel has WireGuard.
async fn start_hub(workstation: &Workstation) -> Result<Process> {
    // Its control socket is named after the interface, outside the namespace.
    let name = format!("hub{}", std::process::id());
    let hub =
        Process::spawn(workstation.command(&format!("exec wireguard-go -f {name}"))?, &workstation.path("hub.log"))?;
    let listen = format!("wg set {name} listen-port 51820 private-key hub.key");
    eventually("the hub", async || workstation.run(&listen).await).await?;
    workstation
        .run(&format!(
            "wg addconf {name} fleet/devices/shed/wireguard-peer.conf
        ip address add 10.99.0.1/24 dev {name}
        ip link set {name} up"
        ))
        .await?;
    Ok(hub)
}
