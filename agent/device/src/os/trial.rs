//! The verdict on a new system: keep it, or go back.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::steps::Baseline;
use super::{LOCK, open, publish};
use crate::{Root, daemon, interfaces, k3s, tool};

const POLL: Duration = Duration::from_secs(3);
/// How long everything must stay healthy, without a restart.
const STEADY: Duration = Duration::from_secs(30);
const UNITS: [(&str, &str); 2] = [(k3s::UNIT, "the control plane"), (daemon::UNIT, "hibernald")];

/// Marks the running slot good once it is healthy. If it is not within `patience`, restarts into the old one.
pub fn judge(root: &Root, patience: Duration) -> Result<()> {
    let _lock = root.lock(LOCK)?;
    let mut device = open(root)?;
    let before = device.record.switch.as_ref().map(|switch| switch.before).unwrap_or_default();
    let (began, mut steady, mut noted) = (Instant::now(), None, Vec::new());
    loop {
        let lacking = match health(root, before) {
            Ok(runs) => {
                let since = steady.filter(|(known, _)| *known == runs).map_or_else(Instant::now, |(_, since)| since);
                if since.elapsed() >= STEADY {
                    device.keep()?;
                    eprintln!("version {} is healthy, and slot {} is marked good", device.running.version, device.slot);
                    return publish(&device);
                }
                steady = Some((runs, since));
                format!("the control plane and hibernald have not yet stayed up for {} s", STEADY.as_secs())
            }
            Err(lacking) => {
                steady = None;
                lacking
            }
        };
        // What became healthy at the last moment may still prove itself.
        if began.elapsed() >= patience + if steady.is_some() { 2 * STEADY } else { Duration::ZERO } {
            let verdict = format!("it was not healthy after {} s: {lacking}", patience.as_secs());
            eprintln!("{verdict}");
            device.give_up(&verdict)?;
            return tool::systemctl(&["--no-block", "reboot"]).map(drop).context(verdict);
        }
        // A crash loop repeats itself, and need not wear the disk.
        if !noted.contains(&lacking) {
            device.note(&lacking).and_then(|()| publish(&device)).unwrap_or_else(|error| eprintln!("{error:#}"));
            noted.push(lacking);
        }
        std::thread::sleep(POLL);
    }
}

/// Something that changes when a unit restarts, or what is wrong.
fn health(root: &Root, before: Baseline) -> Result<String, String> {
    let mut runs = String::new();
    for (unit, name) in UNITS {
        let mut show = Command::new("systemctl");
        show.args(["show", "--property=ActiveState,InvocationID,Result,ExecMainStatus", unit]);
        runs += &running(name, &tool::run(&mut show).map_err(|error| error.to_string())?)?;
    }
    if !daemon::is_ready() {
        Err("hibernald runs, but has not reached the API server".into())
    } else if before.had_address && interfaces::addresses().is_empty() {
        Err("the device has no network address, and had one before".into())
    } else if before.had_ready_node && !k3s::node_is_ready(root) {
        Err("the Node is not Ready, and was before".into())
    } else {
        Ok(runs)
    }
}

/// Reads what `systemctl show` says of a unit.
fn running(name: &str, shown: &str) -> Result<String, String> {
    let field = |key: &str| shown.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or("");
    match (field("ActiveState"), field("Result")) {
        ("active", _) => Ok(field("InvocationID").into()),
        (_, "success") => Err(format!("{name} has not started")),
        (_, "exit-code") => Err(format!("{name} exited with status {}", field("ExecMainStatus"))),
        (_, result) => Err(format!("{name} failed ({result})")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_active_unit_runs_and_the_others_say_why_not() {
        let read = |state, result| {
            running("it", &format!("Result={result}\nExecMainStatus=3\nActiveState={state}\nInvocationID=ab12"))
        };
        assert_eq!(read("active", "success"), Ok("ab12".into()));
        assert_eq!(read("inactive", "success"), Err("it has not started".into()));
        assert_eq!(read("activating", "exit-code"), Err("it exited with status 3".into()));
        assert_eq!(read("failed", "watchdog"), Err("it failed (watchdog)".into()));
    }
}
