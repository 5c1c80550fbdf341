//! The first step of every boot. What it writes is in `/run`, so a new release makes its own from the same
//! configuration.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::root::{CONFIG, make_folder};
use crate::{Root, certificates, disk, first_boot, network, services, tool};

/// Sets the clock and the host name, and writes the settings of networkd, k3s and `hibernald`.
pub fn run(root: &Root) -> Result<()> {
    // A device that has its configuration runs, whatever has become of its boot partition.
    if let Err(error) = visit_boot_partition(root) {
        root.notify("boot-partition", &format!("cannot use the boot partition: {error:#}"))?;
    }
    if !root.path(CONFIG).exists() {
        return Ok(());
    }
    apply(root).or_else(|error| {
        root.notify("configuration", &format!("cannot apply the configuration: {error:#}"))?;
        Err(error)
    })
}

fn visit_boot_partition(root: &Root) -> Result<()> {
    let (device, boot) = (root.path("dev/hibernal/boot"), root.path("run/hibernal/boot"));
    make_folder(&boot)?;
    // FAT has no journal. The checker also fails when it has repaired something, and mounting tells the rest.
    if let Err(error) = tool::run(Command::new("fsck.vfat").args(["-a", "-w"]).arg(&device)) {
        eprintln!("the boot partition was not clean: {error:#}");
    }
    let options = "nodev,nosuid,noexec,noatime,umask=077,utf8";
    tool::run(Command::new("mount").args(["-t", "vfat", "-o", options]).arg(device).arg(&boot))?;
    let adopted = first_boot::adopt(root, &boot, SystemTime::now());
    let individualised = disk::individualise(root, &boot);
    tool::run(Command::new("umount").arg(&boot))?;
    adopted.and(individualised)
}

fn apply(root: &Root) -> Result<()> {
    let config = root.config()?;
    certificates::drop_empty_files(root)?;
    // systemd has already moved the clock up to the image's build time, and timesyncd to the last saved time.
    let floor = config.seed.as_ref().map_or(0, |seed| seed.time);
    if SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() < floor {
        let time = Timespec { tv_sec: floor.try_into()?, tv_nsec: 0 };
        clock_settime(ClockId::Realtime, time).context("cannot set the clock")?;
    }
    rustix::system::sethostname(config.name.as_bytes()).context("cannot set the host name")?;
    for (name, text) in network::files(&config) {
        root.write_for("systemd-network", &format!("run/systemd/network/{name}"), &text)?;
    }
    let data = rustix::fs::statvfs(root.path("var")).context("cannot measure the data partition")?;
    services::write(root, &config, data.f_blocks * data.f_frsize)
}
