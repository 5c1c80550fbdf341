//! The disk that the device booted from, and what tells it from every other disk with the same image.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hibernal_base::file::write_atomically;
use rustix::fs::{major, minor};

use crate::{Root, tool};

/// On the boot partition. The boot script hands the id in it to systemd.
const MACHINE_FILE: &str = "EFI/BOOT/machine.env";
const ROOT_SLOTS: [&str; 2] = ["2", "3"];

/// Whether the block device at the sysfs path `device` is the disk that holds the root, or one of its partitions.
pub fn holds_root(device: &Path) -> Result<bool> {
    let number = fs::metadata("/").context("cannot inspect /")?.dev();
    same_disk(device, Path::new(&format!("/sys/dev/block/{}:{}", major(number), minor(number))))
}

fn same_disk(one: &Path, other: &Path) -> Result<bool> {
    let disk = |device: &Path| -> Result<PathBuf> {
        let mut path = device.canonicalize().with_context(|| format!("there is no block device {device:?}"))?;
        if path.join("partition").exists() {
            path.pop();
        }
        Ok(path)
    };
    Ok(disk(one)? == disk(other)?)
}

/// At first boot, gives the root slots new GUIDs, by which the kernel finds them, and keeps this boot's machine id.
pub(crate) fn individualise(root: &Root, boot: &Path) -> Result<()> {
    let block = grub_environment(root.read("etc/machine-id")?.trim());
    if fs::read_to_string(boot.join(MACHINE_FILE)).is_ok_and(|saved| saved == block) {
        return Ok(());
    }
    for slot in ROOT_SLOTS {
        let guid = root.read("proc/sys/kernel/random/uuid")?;
        let mut sfdisk = Command::new("sfdisk");
        sfdisk.args(["--lock", "--no-reread", "--no-tell-kernel", "--part-uuid"]);
        tool::run(sfdisk.arg(root.path("dev/hibernal/disk")).args([slot, guid.trim()]))?;
    }
    Ok(write_atomically(&boot.join(MACHINE_FILE), block.as_bytes())?)
}

fn grub_environment(machine_id: &str) -> String {
    format!("{:#<1024}", format!("# GRUB Environment Block\nmachine_id={machine_id}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    #[test]
    fn a_second_flashed_disk_is_not_the_boot_disk() {
        let (_folder, root) = scratch();
        for partition in ["sda/sda1", "sda/sda2", "sdaa/sdaa2", "sdb/sdb2"] {
            root.write(&format!("sys/block/{partition}/partition"), "").unwrap();
        }
        let slot = root.path("sys/8:2");
        std::os::unix::fs::symlink("block/sda/sda2", &slot).unwrap();
        for (device, expected) in [("sda", true), ("sda/sda1", true), ("sdaa/sdaa2", false), ("sdb", false)] {
            assert_eq!(same_disk(&root.path("sys/block").join(device), &slot).unwrap(), expected, "{device}");
        }
    }

    #[test]
    fn only_the_first_boot_renews_the_slots_guids() {
        let (_folder, root) = scratch();
        root.write("etc/machine-id", "0123456789abcdef0123456789abcdef\n").unwrap();
        root.write("boot/EFI/BOOT/grub.cfg", "").unwrap();
        root.write("dev/hibernal/disk", &"\0".repeat(1 << 20)).unwrap();
        let disk = root.path("dev/hibernal/disk");
        let partition = "printf 'label: gpt\\n,8\\n,8\\n,8\\n' | sfdisk -q \"$0\"";
        tool::run(Command::new("sh").args(["-c", partition]).arg(&disk)).unwrap();
        let guids =
            || ["1", "2", "3"].map(|n| tool::run(Command::new("sfdisk").arg("--part-uuid").arg(&disk).arg(n)).unwrap());
        fs::create_dir_all(root.path("proc/sys/kernel")).unwrap();
        std::os::unix::fs::symlink("/proc/sys/kernel/random", root.path("proc/sys/kernel/random")).unwrap();

        let flashed = guids();
        individualise(&root, &root.path("boot")).unwrap();
        let first = guids();
        assert!(first[0] == flashed[0] && first[1] != flashed[1] && first[2] != flashed[2] && first[1] != first[2]);
        let saved = root.read(&format!("boot/{MACHINE_FILE}")).unwrap();
        assert!(saved.len() == 1024 && saved.contains("\nmachine_id=0123456789abcdef0123456789abcdef\n#"));
        individualise(&root, &root.path("boot")).unwrap();
        assert_eq!(guids(), first);
    }
}
