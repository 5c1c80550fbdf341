//! USB sticks of each kind.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::ring::patiently;
use crate::workstation::Workstation;

/// The folders at which the device mounts sticks, as a shell pattern.
const MOUNTED: &str = "/var/lib/hibernal/sideload/sd*";

/// Makes the stick `name` with `format` as its file system, and `name.hib` on it unless it is exFAT.
pub async fn make(workstation: &Workstation, name: &str, format: &str, partitioned: bool) -> Result<()> {
    let fill = match format {
        "fat" => format!("mkfs.vfat volume; mcopy -i volume {name}.hib ::"),
        "ntfs" => format!("mkntfs -qFf volume; ntfscp volume {name}.hib {name}.hib"),
        "ext4" => format!("mkdir {name}.d; cp {name}.hib {name}.d; mke2fs -qt ext4 -d {name}.d volume"),
        _ => format!("mkfs.{format} volume"),
    };
    let wrap = match partitioned {
        true => format!("dd if=volume of={name}.stick bs=1M seek=1 conv=sparse; echo 2048,,c | sfdisk -q {name}.stick"),
        false => format!("mv volume {name}.stick"),
    };
    workstation.run(&format!("rm -f volume; truncate -s 32M volume; {fill}; {wrap}")).await.map(drop)
}

pub async fn plug(machine: &mut Machine, name: &str) -> Result<()> {
    let node = format!("stick-{:08x}", fastrand::u32(..));
    let file = json!({"driver": "file", "filename": format!("{name}.stick")});
    machine.monitor("blockdev-add", json!({"driver": "raw", "node-name": node, "file": file})).await?;
    let device = json!({"driver": "usb-storage", "id": name, "bus": "usb.0", "drive": node, "removable": true});
    machine.monitor("device_add", device).await.map(drop)
}

/// Pulls a stick out without warning, and waits until the device has let go of every stick.
pub async fn pull(machine: &mut Machine, names: &[&str]) -> Result<()> {
    for name in names {
        machine.monitor("device_del", json!({"id": name})).await?;
    }
    patiently("the sticks are unmounted", async || machine.run("! grep sideload/sd /proc/mounts").await).await.map(drop)
}

/// Waits for the outcome that the device writes beside `name.hib`.
pub async fn outcome(machine: &mut Machine, name: &str) -> Result<Value> {
    let read = async || Ok(serde_json::from_str(&machine.run(&format!("cat {MOUNTED}/{name}.hib.result")).await?)?);
    patiently(&format!("{name}.hib has a result"), read).await
}

pub async fn installed(machine: &mut Machine, name: &str) -> Result<()> {
    let outcome = outcome(machine, name).await?;
    ensure!(outcome["ok"] == true, "{name}.hib: {outcome}");
    Ok(())
}

/// Installs a bundle from each file system, with or without a partition table, all plugged in at once.
pub async fn each_kind_installs(workstation: &Workstation, machine: &mut Machine, partitioned: bool) -> Result<()> {
    let formats = ["exfat", "fat", "ntfs", "ext4"];
    let names = formats.map(|format| format!("{format}-{}", if partitioned { "partition" } else { "whole" }));
    for (name, format) in names.iter().zip(formats) {
        workstation.small_bundle(name, "fleet/signing.key").await?;
        make(workstation, name, format, partitioned).await?;
        plug(machine, name).await?;
        if format == "exfat" {
            // No tool writes exFAT without mounting it, so the device's own kernel fills this stick.
            let bytes = workstation.run(&format!("base64 -w0 {name}.hib")).await?;
            // The folder is there before the mount, and whoever enters it too soon stays under the stick.
            let enter = format!("mountpoint {MOUNTED} && cd {MOUNTED}");
            let fill = format!("{enter} && echo {bytes} | busybox base64 -d >new && mv new {name}.hib");
            patiently("the exFAT stick is mounted", async || machine.run(&fill).await).await?;
        }
    }
    for name in &names {
        installed(machine, name).await?;
    }
    workstation.run(&format!("kubectl get configmap {}", names.join(" "))).await?;
    pull(machine, &names.each_ref().map(String::as_str)).await
}
