//! Changing the settings of a running device.
//!
//! A risky change is stored only in `/run` until it is confirmed. So whatever happens to the device, the next boot has
//! the settings that last worked. The serial is on the disk before that, so no change is taken twice.

mod effect;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Result, ensure};
use hibernal_config::Config;
use hibernal_config::live::{self, Fields, Phase, State};
use hibernal_config::signed::Envelope;
use serde::{Deserialize, Serialize};

use crate::root::{CONFIG, SETTINGS, SETTINGS_IN_EFFECT, SETTINGS_ON_TRIAL, remove};
use crate::{Root, clock, os, tool};

const LOCK: &str = "run/hibernal/settings.lock";
const TOPIC: &str = "settings";
/// The settings that the first release knows. They are also written to its file, in case the device is rolled back to it.
const FIRST_RELEASE: [&str; 7] =
    ["channel", "diskClass", "network", "tlsNames", "trustedKeys", "updateCertificates", "wireguard"];

/// Both slots' systems read this, so a field may be added but never changed or required.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    /// The last change's.
    serial: u64,
    /// Whether that went on trial, and was never confirmed.
    unconfirmed: bool,
    /// What has been changed since flashing.
    fields: Fields,
}

#[derive(Serialize, Deserialize)]
struct Trial {
    /// In seconds since the boot.
    deadline: i64,
    fields: Fields,
}

fn stored(root: &Root, config: &Config) -> Result<Stored> {
    Ok(root.read_json(SETTINGS)?.unwrap_or(Stored { serial: live::first_serial(config), ..Stored::default() }))
}

fn trial(root: &Root) -> Result<Option<Trial>> {
    root.read_json(SETTINGS_ON_TRIAL)
}

pub(crate) fn state(root: &Root) -> Result<State> {
    let _lock = root.lock(LOCK)?;
    read_state(root)
}

fn read_state(root: &Root) -> Result<State> {
    let config = root.config()?;
    let Stored { serial, unconfirmed, .. } = stored(root, &config)?;
    let phase = match (trial(root)?, unconfirmed) {
        _ if root.read_json(SETTINGS_IN_EFFECT)? != Some(live::fields(&config, &live::ALL)) => Phase::Applying,
        (Some(_), _) => Phase::Trial,
        (None, true) => Phase::Undone,
        (None, false) => Phase::Kept,
    };
    Ok(State { serial, phase, note: effect::note(root), settings: live::shown(&config) })
}

/// Stores a change that the fleet has signed, and has it put into effect.
pub(crate) fn change(
    root: &Root,
    envelope: &Envelope,
    serial: u64,
    fields: Fields,
    seconds: Option<u32>,
) -> Result<State> {
    // The restarts would count against a system on trial.
    let _no_update = os::lock(root)?;
    store(root, envelope, serial, fields, seconds.map(|seconds| clock::uptime_seconds() + i64::from(seconds)))?;
    tool::systemctl(&["--no-block", "restart", "hibernal-settings.service"])?;
    state(root)
}

fn store(root: &Root, envelope: &Envelope, serial: u64, fields: Fields, deadline: Option<i64>) -> Result<()> {
    let (_lock, old) = (root.lock(LOCK)?, root.config()?);
    let mut stored = stored(root, &old)?;
    ensure!(
        serial > stored.serial,
        "the device has had this change or a later one, or was flashed since; make a new one"
    );
    ensure!(trial(root)?.is_none(), "another change is on trial; confirm it, or wait until it has gone back");
    let unknown = fields.keys().find(|name| !live::ALL.contains(&name.as_str()));
    ensure!(unknown.is_none(), "this system cannot change {}; update it first", unknown.expect("there is one"));
    let new = live::with(&old, &fields).map_err(anyhow::Error::msg)?;
    live::check_change(&old, &new).map_err(anyhow::Error::msg)?;
    ensure!(
        envelope.is_signed_by(&new.update_certificates),
        "no update key that signed this change would be trusted after it, so nothing could follow it"
    );
    stored.serial = serial;
    match deadline.filter(|_| live::is_risky(&old, &new)) {
        Some(deadline) => {
            root.write(SETTINGS, &serde_json::to_string(&Stored { unconfirmed: true, ..stored })?)?;
            root.write(SETTINGS_ON_TRIAL, &serde_json::to_string(&Trial { deadline, fields })?)?;
            root.notify(TOPIC, "new settings are on trial")
        }
        None => keep(root, stored, fields),
    }
}

fn keep(root: &Root, mut stored: Stored, fields: Fields) -> Result<()> {
    stored.fields.extend(fields);
    root.write(SETTINGS, &serde_json::to_string(&Stored { unconfirmed: false, ..stored })?)?;
    remove(&root.path(SETTINGS_ON_TRIAL))?;
    let (flashed, known) = (Config::read(&root.path(CONFIG))?, live::fields(&root.config()?, &FIRST_RELEASE));
    root.write(CONFIG, &live::with(&flashed, &known).map_err(anyhow::Error::msg)?.to_yaml())?;
    root.withdraw(TOPIC)
}

/// Keeps the change with this `serial`, which whoever asks has seen to work.
pub(crate) fn confirm(root: &Root, serial: u64) -> Result<State> {
    let _lock = root.lock(LOCK)?;
    let state = read_state(root)?;
    ensure!(state.serial == serial, "the device's last change is another one");
    ensure!(state.phase != Phase::Applying, "the change is not in effect yet");
    ensure!(state.phase != Phase::Undone, "the change was not confirmed in time, and has gone back");
    if let Some(trial) = trial(root)? {
        keep(root, stored(root, &root.config()?)?, trial.fields)?;
    }
    read_state(root)
}

/// Puts the stored settings into effect. If they are on trial, waits, and takes them back unless they are confirmed.
pub fn apply(root: &Root) -> Result<()> {
    // The answer to the request has to leave first.
    std::thread::sleep(Duration::from_secs(2));
    effect::bring_about(root)?;
    while trial(root)?.is_some() {
        if expire(root, clock::uptime_seconds())? {
            return effect::bring_about(root);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

/// Ends a trial whose time is up, and says whether it did.
fn expire(root: &Root, uptime_seconds: i64) -> Result<bool> {
    let _lock = root.lock(LOCK)?;
    let is_over = trial(root)?.is_some_and(|trial| uptime_seconds >= trial.deadline);
    if is_over {
        remove(&root.path(SETTINGS_ON_TRIAL))?;
        root.notify(TOPIC, "new settings were not confirmed, and have gone back")?;
    }
    Ok(is_over)
}
