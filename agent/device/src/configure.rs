//! The first step of every boot. What it writes is in `/run`, so a new release makes its own from the same
//! configuration.

use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use hibernal_config::{Config, live};

use crate::root::{CONFIG, SETTINGS_IN_EFFECT, make_folder, remove};
use crate::{Root, clock, daemon, disk, first_boot, k3s, network, tool, web, wifi};

/// Sets the clock and the host name, and writes the settings of the network, k3s and `hibernald`.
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
    // systemd has already moved the clock up to the image's build time, and timesyncd to the last saved time.
    clock::advance_to(UNIX_EPOCH + Duration::from_secs(config.seed.as_ref().map_or(0, |seed| seed.time)))?;
    rustix::system::sethostname(config.name.as_bytes()).context("cannot set the host name")?;
    write_files(root, &config)?;
    note_in_effect(root, &config)
}

pub(crate) fn note_in_effect(root: &Root, config: &Config) -> Result<()> {
    root.write(SETTINGS_IN_EFFECT, &serde_json::to_string(&live::fields(config, &live::ALL))?)
}

/// Writes the settings of the other services, and deletes those that no longer apply.
pub(crate) fn write_files(root: &Root, config: &Config) -> Result<()> {
    let (path, files) = (|name| format!("run/systemd/network/{name}"), network::files(config));
    for name in network::OPTIONAL.into_iter().filter(|name| files.iter().all(|(written, _)| written != name)) {
        remove(&root.path(path(name)))?;
    }
    for (name, text) in &files {
        root.write_for("systemd-network", &path(name), text)?;
    }
    match &config.wifi {
        Some(settings) => root.write(wifi::FILE, &wifi::supplicant(settings))?,
        None => remove(&root.path(wifi::FILE))?,
    }
    web::write_authorities(root, config)?;
    k3s::enable(root, config)?;
    let data = rustix::fs::statvfs(root.path("var")).context("cannot measure the data partition")?;
    daemon::enable(root, config, data.f_blocks * data.f_frsize)
}
