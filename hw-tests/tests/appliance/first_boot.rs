//! A device's first two boots. This is `make test-appliance`.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use hibernal_config::Config;
use hibernal_hw_tests::Port;
use serde_json::json;

use crate::machine::{Machine, NO_PODS, image};
use crate::ring::patiently;
use crate::workstation::Workstation;
use crate::{checks, ring, sticks};

/// A board without a battery.
const NO_CLOCK: &str = "-rtc base=1970-01-02T00:00:00";
/// A disk that says it spins, and takes as long over a write as one that does.
const SPINNING: &str = "-set device.disk.rotation_rate=7200 -set drive.drive.throttling.iops-write=100";

#[tokio::test]
async fn a_flashed_device_runs_a_sticks_operator_and_again_after_a_reboot() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    let flashed = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    workstation.small_bundle("first", "fleet/signing.key").await?;
    workstation.write_on_windows("shed.yaml", "name: shed\n")?;
    let flags = format!("--config shed.yaml {NO_PODS} --bundle first.hib --server {}", port.address());
    workstation.run(&format!("hibernal flash {} disk.img {flags}", image()?)).await?;
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    sticks::make(&workstation, "ring", "fat", true).await?;
    workstation.run("hibernal init thief; mkdir loot; hibernal configure loot --fleet thief --name shed").await?;

    let machine = Machine::new(&workstation, &port, "", NO_CLOCK).await?;
    machine
        .session(async |machine| {
            ring::answers(&workstation).await?;
            ensure!(machine.run("date +%s").await?.parse::<u64>()? >= flashed, "the clock is before the flashing");
            let first = "kubectl get --raw /api/v1/namespaces/default/configmaps/first";
            patiently("the first bundle is installed", async || workstation.run(first).await).await?;
            sticks::plug(machine, "ring").await?;
            sticks::installed(machine, "ring").await?;
            ring::works(&workstation).await?;
            for text in ["shed", "10.0.2.15", "Health:        ok", "Last sideload: ok", "hibernal-test"] {
                machine.shows(text).await?;
            }
            sticks::pull(machine, &["ring"]).await?;
            checks::only_documented_ports_listen(machine).await?;
            checks::no_unit_has_failed(machine).await
        })
        .await?;

    let boot = workstation.boot_partition("disk.img").await?;
    no_secret_is_left(&workstation).await?;
    workstation.run(&format!("mcopy -i {boot} loot/hibernal.yaml ::")).await?;
    workstation.small_bundle("stolen", "thief/signing.key").await?;
    sticks::make(&workstation, "stolen", "ext4", false).await?;

    let mut machine = Machine::new(&workstation, &port, "", &format!("{NO_CLOCK} {SPINNING}")).await?;
    machine.monitor("set_link", json!({"name": "nic", "up": false})).await?;
    machine
        .session(async |machine| {
            let started = "journalctl -b --no-pager -u hibernald | grep HIBERNAL-RING-ID";
            patiently("the operator starts with no network", async || machine.run(started).await).await?;
            checks::disk_class_is(machine, "hdd").await?;
            machine.monitor("set_link", json!({"name": "nic", "up": true})).await?;
            sticks::plug(machine, "stolen").await?;
            ring::answers(&workstation).await?;
            ring::works(&workstation).await?;

            // The thief's configuration changed nothing, and the thief's kubeconfig shows that TLS is verified.
            let outcome = sticks::outcome(machine, "stolen").await?;
            ensure!(outcome["ok"] == false && outcome.to_string().contains("not trusted"), "{outcome}");
            let thief = format!("kubectl --kubeconfig thief/kubeconfig -s https://{} get namespaces", port.address());
            workstation.refuses(&thief, "unknown authority").await?;
            checks::no_unit_has_failed(machine).await
        })
        .await
}

/// Searches every sector of the boot partition, free ones too.
async fn no_secret_is_left(workstation: &Workstation) -> Result<()> {
    let seed = Config::read(&workstation.path("fleet/devices/shed/hibernal.yaml"))?.seed.context("no seed")?;
    let keys = seed.tls.iter().filter(|(path, _)| path.ends_with(".key")).filter_map(|(_, pem)| pem.lines().nth(2));
    let secrets: Vec<_> = keys.chain([seed.token.as_str()]).collect();
    workstation.write("secrets", secrets.join("\n"))?;
    let search = "eval \"$(sfdisk -qlo start,sectors disk.img | awk 'NR == 2 { print \"s=\" $1, \"n=\" $2 }')\"
        dd if=disk.img of=boot.img bs=1M skip=$((s * 512)) count=$((n * 512)) iflag=skip_bytes,count_bytes conv=sparse
        fsck.vfat -n boot.img >&2
        tr -d '\\0' <boot.img | grep -acFf secrets || true";
    ensure!(workstation.run(search).await? == "0", "a secret is still on the boot partition");
    Ok(())
}
