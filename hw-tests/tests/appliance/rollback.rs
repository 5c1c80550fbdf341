//! An update that is kept, and then taken back by hand. The CLI follows the device through both restarts.

use anyhow::{Result, ensure};
use hibernal_hw_tests::Port;

use crate::checks;
use crate::machine::{LEAN, Machine, NO_PODS, image};
use crate::ring;
use crate::systems::{self, FLASHED, NEXT};
use crate::workstation::Workstation;

#[tokio::test]
async fn a_kept_update_is_taken_back_and_the_data_stays() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    let flags = format!("--name shed {NO_PODS} --bundle ring.hib --server {}", port.address());
    workstation.run(&format!("hibernal flash {} disk.img {flags}", image()?)).await?;
    let update = systems::make(&workstation, NEXT, &[]).await?;
    let story = async |machine: &mut Machine| {
        systems::reaches(&workstation, "Idle", FLASHED).await?;
        ring::managed(&workstation).await?;
        workstation.refuses("hibernal os rollback >&2", "holds no earlier version").await?;
        let said = workstation.run(&format!("hibernal os upgrade {update}")).await?;
        ensure!(said.contains(&format!("runs {NEXT} in slot B")), "{said}");

        ring::managed(&workstation).await?;
        workstation.run("kubectl create configmap since-the-update").await?;
        let said = workstation.run("hibernal os rollback").await?;
        ensure!(said.contains(&format!("runs {FLASHED} in slot A")), "{said}");
        machine.run("grep rauc.slot=A /proc/cmdline").await?;
        workstation.run("kubectl get configmap since-the-update").await?;
        ring::works(&workstation).await?;
        let os = systems::reaches(&workstation, "Idle", FLASHED).await?;
        ensure!(os["failure"].is_null() && os["previousVersion"].is_null(), "{os}");
        checks::no_unit_has_failed(machine).await
    };
    Machine::new(&workstation, &port, "", LEAN).await?.session(story).await
}
