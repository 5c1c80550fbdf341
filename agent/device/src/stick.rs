//! USB sticks. Each is mounted in the sideload folder so that `hibernald` can read bundles and write results.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::root::{DAEMON_USER, SIDELOAD, User, make_folder};
use crate::{Root, tool};

const GUARDS: &str = "nodev,nosuid,noexec,nosymfollow,noatime";

/// Mounts the block device `name`. A stick that cannot be mounted is a matter for the console, and no error.
pub fn mount(root: &Root, name: &str) -> Result<()> {
    let folder = mount_point(root, name)?;
    make_folder(&folder)?;
    attach(root, name, &folder)
        .or_else(|error| root.notify(&topic(name), &format!("cannot read the USB stick {name}: {error:#}")))
}

/// Undoes [`mount`], also when the stick has been pulled out.
pub fn unmount(root: &Root, name: &str) -> Result<()> {
    let folder = mount_point(root, name)?;
    // Only an empty folder with nothing mounted on it can be removed.
    if fs::remove_dir(&folder).is_err_and(|error| error.kind() != std::io::ErrorKind::NotFound) {
        detach(&folder)?;
        fs::remove_dir(&folder)?;
    }
    root.withdraw(&topic(name))
}

fn topic(name: &str) -> String {
    format!("stick-{name}")
}

pub(crate) fn mount_point(root: &Root, name: &str) -> Result<PathBuf> {
    let plain = hibernal_base::name::is_made_of(name, "");
    ensure!(plain, "{name:?} is not the name of a block device, such as sdb1");
    Ok(root.path(SIDELOAD).join(name))
}

fn attach(root: &Root, name: &str, folder: &Path) -> Result<()> {
    let (device, user) = (root.path("dev").join(name), root.user(DAEMON_USER)?);
    let kind = tool::run(Command::new("blkid").args(["-p", "-o", "value", "-s", "TYPE"]).arg(&device))?;
    let (driver, options) = recipe(&kind, user)?;
    // Windows leaves NTFS unclean when it hibernates, and such a stick can still be read.
    let mount_at = |target: &Path| {
        let mount = |mode| {
            let options = format!("{mode},{options}");
            tool::run(Command::new("mount").args(["-t", driver, "-o", &options]).arg(&device).arg(target))
        };
        mount("rw").or_else(|_| mount("ro")).map(drop)
    };
    if driver != "ext4" {
        return mount_at(folder);
    }
    // ext4 has owners of its own. Whoever owns the top folder appears as the daemon, and the stick stays as it is.
    let staging = root.path("run/hibernal/sticks").join(name);
    make_folder(&staging)?;
    mount_at(&staging)?;
    let shown = staging.metadata().map_err(Into::into).and_then(|top| {
        let map = format!("bind,{GUARDS},X-mount.idmap=u:{}:{}:1 g:{}:{}:1", top.uid(), user.uid, top.gid(), user.gid);
        tool::run(Command::new("mount").args(["-o", &map]).arg(&staging).arg(folder))
    });
    detach(&staging).and(shown.map(drop))
}

fn detach(folder: &Path) -> Result<()> {
    tool::run(Command::new("umount").arg("--lazy").arg(folder)).map(drop)
}

/// The driver and the options for a file system, as blkid names it.
fn recipe(kind: &str, User { uid, gid }: User) -> Result<(&'static str, String)> {
    let owned = format!("{GUARDS},uid={uid},gid={gid},umask=077");
    Ok(match kind {
        "vfat" => ("vfat", format!("{owned},utf8,flush")),
        "exfat" => ("exfat", format!("{owned},iocharset=utf8")),
        "ntfs" => ("ntfs3", format!("{owned},iocharset=utf8")),
        // A stick's own superblock could ask for a panic.
        "ext2" | "ext3" | "ext4" => ("ext4", format!("{GUARDS},errors=remount-ro")),
        _ => bail!("its file system is {kind:?}; format it as FAT, exFAT, NTFS or ext4"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    #[test]
    fn nothing_on_a_stick_can_be_run_or_followed() {
        for kind in ["vfat", "exfat", "ntfs", "ext2", "ext4"] {
            let (_, options) = recipe(kind, User { uid: 900, gid: 901 }).unwrap();
            assert!(options.starts_with("nodev,nosuid,noexec,nosymfollow"), "{kind}");
            assert_eq!(options.contains("uid=900,gid=901"), !kind.starts_with("ext"), "{kind}");
        }
        assert!(recipe("btrfs", User { uid: 900, gid: 901 }).unwrap_err().to_string().contains("format it as"));
    }

    #[test]
    fn an_unreadable_stick_is_on_the_console_until_it_is_pulled() {
        let (_folder, root) = scratch();
        root.write("dev/sdb1", "no file system").unwrap();
        mount(&root, "sdb1").unwrap();
        assert!(root.notices()[0].starts_with("cannot read the USB stick sdb1"));
        unmount(&root, "sdb1").unwrap();
        assert!(root.notices().is_empty() && !root.path(SIDELOAD).join("sdb1").exists());
    }

    #[test]
    fn a_name_cannot_lead_out_of_the_sideload_folder() {
        let (_folder, root) = scratch();
        for name in ["", "..", "../daemon", "first-boot"] {
            assert!(mount(&root, name).is_err() && unmount(&root, name).is_err(), "{name:?}");
        }
    }
}
