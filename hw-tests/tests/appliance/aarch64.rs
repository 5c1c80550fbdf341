//! The aarch64 image, which has no control plane, against an API server on this machine. Needs root.

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{ControlPlane, Port, dist};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::ring::patiently;
use crate::workstation::Workstation;
use crate::{checks, ring, sticks};

#[tokio::test]
async fn the_cross_built_daemon_runs_a_precompiled_ring() -> Result<()> {
    let workstation = Workstation::new().await?;
    let image = dist("images/hibernal-aarch64-test-bare.img")?;
    // SAFETY: only unsharing file descriptors is unsound. Whatever this thread starts from now on is in the namespace.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("making a network namespace, which needs root")?;
    workstation.run("ip link set lo up").await?;
    let (cluster, port) = (ControlPlane::start().await?, Port::reserve()?);
    workstation.run(&format!("hibernal flash '{}' disk.img --name shed", image.display())).await?;
    ring::bundle(&workstation, "fleet/signing.key", "aarch64").await?;
    sticks::make(&workstation, "ring", "fat", true).await?;

    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(cluster.kubeconfig())?)?;
    workstation.write("fleet/kubeconfig", kubeconfig.to_string())?;
    // QEMU's NAT shows the host's loopback address as 10.0.2.2.
    let server = &mut kubeconfig["clusters"][0]["cluster"];
    server["server"] = json!(cluster.url().replace("127.0.0.1", "10.0.2.2"));
    server["tls-server-name"] = json!("localhost");

    let session = async |machine: &mut Machine| {
        checks::no_unit_has_failed(machine).await?;
        ensure!(machine.run("uname -m").await? == "aarch64");
        // This API server has no route to the management API.
        let redirect = format!(
            "echo '{kubeconfig}' >/run/hibernal/hibernald.kubeconfig
            sed -i 's/--manage-addr=[^ ]*//' /run/hibernal/hibernald.env
            systemctl restart hibernald"
        );
        machine.run(&redirect).await?;
        ring::answers(&workstation).await?;
        sticks::plug(machine, "ring").await?;
        sticks::installed(machine, "ring").await?;
        ring::reconciles(&workstation).await?;

        let asleep = async || {
            let swap_ins = metric(machine, "hibernal_swap_ins_total").await?;
            ensure!(metric(machine, "hibernal_operator_resident").await? == 0.0, "it is resident");
            Ok(swap_ins)
        };
        let swap_ins = patiently("the operator is swapped out", asleep).await?;
        ring::reconciles(&workstation).await?;
        ensure!(metric(machine, "hibernal_swap_ins_total").await? > swap_ins, "it did not wake");
        let restarts =
            workstation.run("kubectl get wasmoperator ring -n hibernal-test -o jsonpath={.status.restarts}").await?;
        ensure!(restarts == "0", "it was restarted {restarts} times");
        let log = machine.run("journalctl -b --no-pager -o cat -u hibernald").await?;
        ensure!(!log.contains("compil"), "the device compiled the module: {log}");
        checks::no_unit_has_failed(machine).await
    };
    Machine::new(&workstation, &port, "--online", "").await?.session(session).await
}

async fn metric(machine: &mut Machine, name: &str) -> Result<f64> {
    let read = format!("wget -qO- http://127.0.0.1:9479/metrics | awk '/^{name}[{{]/ {{ print $2 }}'");
    Ok(machine.run(&read).await?.parse()?)
}
