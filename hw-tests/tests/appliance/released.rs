//! A fleet and a device that the first release's own programs made, taken over by today's. This is in `make test-fleet`.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Port, dist};

use crate::checks;
use crate::machine::{LEAN, Machine};
use crate::node::ROOMY;
use crate::ring::{self, patiently};
use crate::systems::{self, NEXT};
use crate::workstation::Workstation;

#[tokio::test]
async fn the_first_releases_device_gains_fleet_management_by_an_os_update() -> Result<()> {
    let (workstation, port, rescue) = (Workstation::new().await?, Port::reserve()?, Port::reserve()?);
    let released = dist("released/33794a9")?;
    let (cli, image) = (format!("'{}/hibernal'", released.display()), released.join("test.img"));
    workstation.run(&format!("rm -r fleet; {cli} init")).await?;
    ring::bundle_with(&cli, &workstation, "fleet/signing.key", "x86_64").await?;
    let flags = format!("--name shed --bundle ring.hib --server {}", port.address());
    workstation.run(&format!("{cli} flash '{}' disk.img {flags}", image.display())).await?;
    let update = systems::make(&workstation, NEXT, &[]).await?;
    let story = async |machine: &mut Machine| {
        machine.forward(&rescue, ":9482").await?;
        ring::managed(&workstation).await?;
        workstation.small_bundle("before", "fleet/signing.key").await?;
        patiently("the old system takes today's bundle", async || workstation.run("hibernal push before.hib").await)
            .await?;
        println!("{}", workstation.run("hibernal fleet ls --timeout 60s").await?);
        workstation.refuses("hibernal config apply --label site=north", "too old for this").await?;

        let said = workstation.run(&format!("hibernal rollout {update} --all-contexts")).await?;
        ensure!(said.contains(&format!("runs {NEXT} in slot B")), "{said}");
        ring::managed(&workstation).await?;
        ring::works(&workstation).await?;
        workstation.run(&format!("kubectl get configmap before; {cli} ls bundles | grep hibernal-test")).await?;
        it_has_gained_fleet_management(&workstation, machine, &rescue).await?;
        checks::no_unit_has_failed(machine).await
    };
    Machine::new(&workstation, &port, "", &format!("{LEAN} {ROOMY}")).await?.session(story).await
}

async fn it_has_gained_fleet_management(workstation: &Workstation, machine: &mut Machine, rescue: &Port) -> Result<()> {
    workstation.run("hibernal config apply --label site=north").await?;
    let listed = workstation.run("hibernal fleet ls -l site=north --timeout 60s").await?;
    ensure!(listed.contains(NEXT) && listed.contains("before:1"), "{listed}");

    workstation.run("hibernal access grant ada --role viewer --context shed").await?;
    let viewed = async || workstation.run("KUBECONFIG=ada.kubeconfig hibernal device status").await;
    patiently("a viewer sees the device", viewed).await?;

    let rescue = format!("--rescue {}", rescue.address());
    workstation.run(&format!("hibernal keys rotate {rescue}")).await?;
    workstation.small_bundle("after", "fleet/signing.key").await?;
    patiently("the new key's bundle installs", async || workstation.run("hibernal push after.hib").await).await?;

    machine.run("systemctl stop k3s").await?;
    workstation.run(&format!("hibernal device logs -u k3s {rescue} | grep -i stopped")).await.map(drop)
}
