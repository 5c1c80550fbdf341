//! The privileged half of an OS update. `hibernald` decides when; these steps decide whether, and do it.

mod order;
mod rauc;
mod steps;
mod storage;
mod trial;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_bundle::os::{RELEASE_FILE, Release};
use hibernal_config::{Certificate, Role};
use hibernal_privileged::{Reply, Report, Staged, Trial};

use self::order::Slot;
use self::steps::{Baseline, Device};
use self::storage::Disk;
pub use self::trial::judge;
use crate::root::{SHARED, make_folder};
use crate::{Root, interfaces, k3s, tool};

const LOCK: &str = "run/hibernal/os.lock";
const TOPIC: &str = "os-update";

/// Keeps other steps from changing the system until the result is dropped. Fails during an update or a trial.
pub(crate) fn lock(root: &Root) -> Result<File> {
    let lock = root.lock_file(LOCK)?;
    lock.try_lock().ok().context("an OS update is being written or is on trial; try again when that has ended")?;
    Ok(lock)
}

pub(crate) fn release_in(system: &Path) -> Result<Release> {
    let path = system.join(RELEASE_FILE);
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
    serde_json::from_str(&text).with_context(|| format!("{path:?} is damaged"))
}

fn open(root: &Root) -> Result<Device<Disk<'_>>> {
    let arguments = root.read("proc/cmdline")?;
    let slot = arguments.split_whitespace().find_map(|word| Slot::named(word.strip_prefix("rauc.slot=")?));
    let slot = slot.context("the boot loader named no slot")?;
    let storage = Disk { root, role: root.config().ok().map(|config| config.role) };
    Ok(Device { record: storage.record(), running: release_in(&root.path(""))?, slot, storage })
}

fn report(device: &Device<Disk>) -> Report {
    let Device { storage, record, running, slot } = device;
    let trial = record.switch.as_ref().map(|switch| Trial {
        version: switch.to.version,
        waiting_for: switch.waiting_for.clone().unwrap_or_default(),
    });
    Report {
        running: running.clone(),
        slot: slot.to_string(),
        server: storage.role != Some(Role::Agent),
        trial,
        staged: record.staged.clone(),
        previous: device.previous().cloned(),
        failure: record.failure.clone(),
        given_up: record.given_up,
    }
}

fn write_report(root: &Root, report: &Report) -> Result<()> {
    root.write_public(&format!("{SHARED}/{}", Report::FILE), &serde_json::to_string(report)?)
}

/// Tells the daemon and the console how things stand.
fn publish(device: &Device<Disk>) -> Result<()> {
    let (root, report) = (device.storage.root, report(device));
    write_report(root, &report)?;
    match (report.trial, report.failure) {
        (Some(trial), _) => root.notify(TOPIC, &format!("version {} is on trial", trial.version)),
        (_, Some(failure)) => {
            root.notify(TOPIC, &format!("version {} was rolled back: {}", failure.version, failure.reason))
        }
        (None, None) => root.withdraw(TOPIC),
    }
}

/// Runs one step, and publishes what it left, also if it failed half-way.
fn change(root: &Root, step: impl FnOnce(&mut Device<Disk>) -> Result<()>) -> Result<()> {
    let _lock = lock(root)?;
    let outcome = step(&mut open(root)?);
    outcome.and(publish(&open(root)?))
}

fn staged_root(root: &Root) -> PathBuf {
    root.path(SHARED).join(Report::STAGED_ROOT)
}

/// Mounts the other slot, so that the daemon can ask its `hibernald` for compiled code.
fn mount(root: &Root, running: Slot, expected: &Release) -> Result<()> {
    let folder = staged_root(root);
    make_folder(&folder)?;
    unmount(root);
    let mut mount = Command::new("mount");
    mount.args(["-t", "squashfs", "-o", "ro,nodev,nosuid"]).arg(root.path(running.other().device()));
    tool::run(mount.arg(&folder))?;
    // The file could have been exchanged since its manifest was read.
    let found = release_in(&folder)?;
    ensure!(found == *expected, "the other slot holds version {}, not {}", found.version, expected.version);
    Ok(())
}

fn unmount(root: &Root) {
    // It fails if nothing is mounted. RAUC cannot open a slot that still is.
    let _ = tool::run(Command::new("umount").arg(staged_root(root)));
}

/// Run at each boot, before the control plane: finds out what became of a switch, and gives an older Kubernetes its
/// datastore back.
pub fn start(root: &Root) -> Result<()> {
    write_keyring(root)?;
    let trial = root.read("proc/cmdline")?.split_whitespace().any(|word| word == "hibernal.trial");
    let _lock = root.lock(LOCK)?;
    let mut device = open(root)?;
    let started = device.start(trial);
    if let Some(staged) = device.record.staged.as_ref().filter(|_| !trial) {
        // The daemon then finds no compiler there, and says so.
        mount(root, device.slot, &staged.release).unwrap_or_else(|error| eprintln!("{error:#}"));
    }
    publish(&device).and(started)
}

/// Tells RAUC which certificates to trust.
pub(crate) fn write_keyring(root: &Root) -> Result<()> {
    let certificates = root.config().map(|config| config.update_certificates).unwrap_or_default();
    root.write(rauc::KEYRING, &certificates.iter().map(Certificate::to_pem).collect::<String>())
}

pub(crate) fn install(root: &Root, file: &Path, urgent: bool, retry: bool, reply: &mut Reply) -> Result<()> {
    change(root, |device| {
        let release = rauc::inspect(root, file)?;
        if !device.wants(&release, retry)? {
            let state = if release == device.running { "running" } else { "staged" };
            reply.progress(100, &format!("version {} is {state} already", release.version));
            return Ok(());
        }
        reply.progress(0, &format!("verifying version {}", release.version));
        rauc::verify(root, file)?;
        let (slot, doing) =
            (device.slot, format!("writing version {} to slot {}", release.version, device.slot.other()));
        device.install(Staged { release: release.clone(), urgent }, |_| {
            unmount(root);
            rauc::install(file, |percent| reply.progress(percent, &doing))?;
            mount(root, slot, &release)
        })?;
        reply.progress(100, &format!("version {} is staged in slot {}", release.version, slot.other()));
        Ok(())
    })
}

pub(crate) fn stage_previous(root: &Root, may_restore: bool) -> Result<()> {
    change(root, |device| {
        if let Some(previous) = device.previous() {
            mount(root, device.slot, previous)?;
        }
        device.stage_previous(device.storage.role != Some(Role::Agent), may_restore)
    })
}

pub(crate) fn cancel(root: &Root) -> Result<()> {
    change(root, |device| device.cancel().inspect(|()| unmount(root)))
}

pub(crate) fn switch(root: &Root) -> Result<()> {
    change(root, |device| {
        // The backup takes a while, and a daemon that restarts meanwhile must not give up its turn.
        let next = device.record.staged.as_ref().map(|staged| staged.release.version);
        let trial = next.map(|version| Trial { version, waiting_for: String::new() });
        write_report(root, &Report { trial, ..report(device) })?;
        device.switch(Baseline {
            had_address: !interfaces::addresses().is_empty(),
            had_ready_node: k3s::node_is_ready(root),
        })
    })?;
    tool::systemctl(&["--no-block", "reboot"]).map(drop)
}
