//! What a power cut alone does not bring about: damage, a factory reset, and a dead disk.

use anyhow::{Result, ensure};
use hibernal_hw_tests::Guest;

use crate::ring::patiently;
use crate::site::{LIVE, Site, make_release};
use crate::volatile::writes;
use crate::{checks, ring};

/// The device is up, and is left so.
pub async fn phase(site: &mut Site) -> Result<()> {
    site.workstation.run("hibernal backup --out shed.tar.gz").await?;
    let (release, notes) = (site.release, site.notes.clone());
    damage(site).await?;
    reset(site).await?;

    site.disk.fail();
    site.outage("the disk dies").await?;
    site.replace_disk("--name shed --replace --new-keys --restore shed.tar.gz").await?;
    (site.release, site.notes) = (release, notes);
    site.arm(vec![writes(&Guest::Rust(release).marker())], 0);
    site.outage("unpacking the backup").await?;
    site.comes_back().await
}

/// Both the file system and the datastore are damaged, and an install is newer than the datastore's backup.
async fn damage(site: &mut Site) -> Result<()> {
    site.release += 1;
    let bundle = make_release(&site.workstation, site.release).await?;
    site.workstation.run(&format!("hibernal push {bundle}.hib")).await?;
    site.disk.fail();
    site.outage("just after a push").await?;

    // e2fsck forgets an offset when it has replayed a journal, so the partition is taken out of the disk.
    let start = site.partition(4).await?.start;
    site.workstation.run(&format!("dd if={LIVE} of=data bs=1M skip={start} iflag=skip_bytes conv=sparse")).await?;
    let harm = [
        "zap_block -f /lib/rancher/k3s/server/db/state.db -p 7 0",
        "rm /lib/rancher/k3s/server/db/state.db-wal",
        // A name with no file behind it, in a file system that is marked clean
        "clri /lib/hibernal/daemon/last-sideload.json",
    ];
    site.workstation.write("harm", harm.join("\n"))?;
    site.workstation.run("e2fsck -y -E journal_only data || [ $? = 1 ]; debugfs -w -f harm data").await?;
    site.workstation.refuses("e2fsck -fn data >&2", "last-sideload.json").await?;
    site.workstation
        .run(&format!("dd if=data of={LIVE} bs=1M seek={start} oflag=seek_bytes conv=sparse; rm data"))
        .await?;

    site.comes_back().await?;
    site.run("journalctl -b --no-pager -t systemd-fsck | grep last-sideload.json").await?;
    site.run("journalctl -b --no-pager -u hibernald | grep 'the datastore had lost changes'").await?;
    let machine = site.machine().await?;
    machine.shows("the datastore was damaged").await?;
    machine.shows("is restored").await
}

async fn reset(site: &mut Site) -> Result<()> {
    site.workstation.run("hibernal kubeconfig shed --user ada --out ada.yaml").await?;
    for command in ["reset shed --yes", "backup"] {
        site.workstation.refuses(&format!("hibernal --kubeconfig ada.yaml {command}"), "cannot create").await?;
    }
    site.workstation.refuses("hibernal reset shed", "--yes").await?;

    site.workstation.run("hibernal reset shed --yes").await?;
    // The authorities are written when all else has been erased, and the order still stands.
    site.arm(vec![writes("PRIVATE KEY")], 8);
    site.outage("carrying out a reset").await?;
    site.machine().await?;
    ring::answers(&site.workstation).await?;
    let bundles =
        patiently("the daemon answers", async || site.workstation.run("hibernal ls bundles -o json").await).await?;
    ensure!(bundles == "[]", "these are left: {bundles}");
    site.workstation.refuses("kubectl get namespace hibernal-test", "not found").await?;
    site.run("! find /var/lib/hibernal | grep -e wasm -e state.db -e /reset").await?;
    let machine = site.machine().await?;
    machine.shows("the device has been reset").await?;
    checks::no_unit_has_failed(machine).await
}
