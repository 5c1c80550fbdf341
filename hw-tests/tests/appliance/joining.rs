//! A second machine, flashed as an agent, on a network that has only the two.

use anyhow::{Result, ensure};
use hibernal_hw_tests::Port;
use serde_json::json;

use crate::machine::{LEAN, Machine, image};
use crate::node::{ROOMY, is_ready};
use crate::ring::{self, patiently};
use crate::workstation::Workstation;
use crate::{checks, operators};

/// A second network card, on the socket `cable`.
const SERVER: &str = "-netdev stream,id=cable,server=on,addr.type=unix,addr.path=cable \
    -device virtio-net-pci,netdev=cable,addr=9,romfile=";
/// With no gateway, the only default route is the dummy interface's.
const SETTINGS: &str = "name: shed\nnetwork: {interface: enp0s9, address: 192.0.2.1/24}";
/// It has no battery for its clock.
const AGENT: &str = "-netdev stream,id=cable,server=off,addr.type=unix,addr.path=cable -set device.nic.netdev=cable \
    -set device.nic.mac=52:54:00:12:34:99 -rtc base=1970-01-02T00:00:00";

#[tokio::test]
async fn an_agent_joins_runs_an_operator_and_gives_it_up_when_it_loses_power() -> Result<()> {
    let (workstation, port, unused) = (Workstation::new().await?, Port::reserve()?, Port::reserve()?);
    let (image, server) = (image()?, port.address());
    workstation.write("shed.yaml", SETTINGS)?;
    workstation.run(&format!("hibernal flash {image} disk.img --config shed.yaml --server {server}")).await?;
    workstation.run(&format!("hibernal flash {image} barn.img --name barn --address 192.0.2.2/24 --join shed")).await?;
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    let story = async |shed: &mut Machine| {
        // The first card leads only to the workstation.
        shed.shows("192.0.2.1").await?;
        shed.run("ip address add 10.0.2.15/24 dev enp0s2 && ip link set enp0s2 up").await?;
        let mut barn =
            Machine::named("barn", "barn.img", &workstation, &unused, "", &format!("{LEAN} {AGENT}")).await?;
        if let Err(error) = the_agent_works(&workstation, shed, &mut barn).await {
            return Err(barn.explain(error).await);
        }
        drop(barn);
        runs_on(&workstation, "shed").await
    };
    Machine::new(&workstation, &port, "", &format!("{ROOMY} {SERVER}")).await?.session(story).await
}

async fn the_agent_works(workstation: &Workstation, shed: &mut Machine, barn: &mut Machine) -> Result<()> {
    barn.boot().await?;
    is_ready(workstation, "barn").await?;
    checks::no_unit_has_failed(barn).await?;
    barn.run("systemctl start hibernal-node").await?;
    barn.run(r#"grep '"flannel-iface": "e' /etc/rancher/k3s/config.yaml.d/device.yaml"#).await?;
    let (server_time, agent_time): (i64, i64) =
        (shed.run("date +%s").await?.parse()?, barn.run("date +%s").await?.parse()?);
    ensure!((server_time - agent_time).abs() < 90, "the agent's clock is {agent_time}, and the server's {server_time}");

    // The server restarts k3s when it finds that it is no longer alone.
    let restarted =
        "systemctl start hibernal-node; ! grep grace /etc/rancher/k3s/config.yaml.d/* && systemctl is-active k3s";
    patiently("the server watches its nodes closely", async || shed.run(restarted).await).await?;

    let names = "kubectl get leases -n hibernal-system hibernald-shed hibernald-barn";
    patiently("both daemons are members", async || workstation.run(names).await).await?;
    // The next operator then goes to the node that has none.
    operators::push_probe(workstation, "first", json!({"nodeSelector": {"kubernetes.io/hostname": "shed"}})).await?;
    patiently("the bundle is pushed", async || workstation.run("hibernal push ring.hib").await).await?;
    runs_on(workstation, "barn").await?;

    workstation.run("kubectl delete node barn").await?;
    barn.run("systemctl start hibernal-node").await?;
    is_ready(workstation, "barn").await?;
    runs_on(workstation, "barn").await
}

async fn runs_on(workstation: &Workstation, node: &str) -> Result<()> {
    let ask = format!("kubectl get wasmoperator ring -n hibernal-test -o jsonpath={{.status.node}} | grep -x {node}");
    patiently(&format!("the operator is on {node}"), async || workstation.run(&ask).await).await?;
    ring::reconciles(workstation).await
}
