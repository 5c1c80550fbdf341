//! What an administrator is told about a device. None of it needs Kubernetes or `hibernald`.

use std::process::Command;

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use hibernal_base::inert;
use hibernal_config::sealed::{self, Purpose};
use serde_json::{Value, json};

use crate::console::Status;
use crate::{Root, clock, daemon, k3s, settings, tool};

const MOST_LINES: u32 = 10_000;

pub(crate) fn status(root: &Root) -> Result<Value> {
    let mut status = serde_json::to_value(Status::gather(root))?;
    let state =
        |unit| tool::systemctl(&["show", "--value", "-p", "SubState", unit]).unwrap_or_else(|it| it.to_string());
    status["kubernetes"] = state(k3s::UNIT).into();
    status["hibernald"] = state(daemon::UNIT).into();
    status["uptimeSeconds"] = clock::uptime_seconds().into();
    status["time"] = format!("{:.0}", jiff::Timestamp::now()).into();
    status["dataAvailableBytes"] =
        json!(rustix::fs::statvfs(root.path("var")).ok().map(|it| it.f_bavail * it.f_frsize));
    Ok(status)
}

/// The last `lines` of the system's log, which cannot drive a terminal.
pub(crate) fn journal(unit: Option<&str>, lines: u32, previous: bool) -> Result<String> {
    ensure!(lines <= MOST_LINES, "at most {MOST_LINES} lines can be asked for");
    ensure!(unit.is_none_or(|unit| hibernal_base::name::is_made_of(unit, "-_.@")), "{unit:.80?} is not a unit's name");
    let mut command = Command::new("journalctl");
    command.args([
        "--no-pager",
        "--no-hostname",
        "--output=short-iso",
        if previous { "--boot=-1" } else { "--boot=0" },
    ]);
    command.arg(format!("--lines={lines}")).args(unit.map(|unit| format!("--unit={unit}")));
    Ok(tool::run(&mut command)?.lines().map(|line| inert(line) + "\n").collect())
}

/// A gzip-compressed tar archive that only the fleet can open. A part that cannot be had holds the cause.
pub(crate) fn support_bundle(root: &Root) -> Result<Vec<u8>> {
    let parts = [
        ("status.json", status(root).map(|status| format!("{status:#}"))),
        ("settings.json", settings::state(root).and_then(|state| Ok(serde_json::to_string_pretty(&state)?))),
        ("os.json", root.read("run/hibernal/os.json")),
        ("journal.txt", journal(None, MOST_LINES, false)),
        ("journal-previous-boot.txt", journal(None, MOST_LINES, true)),
        ("units.txt", tool::systemctl(&["list-units", "--type=service", "--no-pager"])),
        ("network.txt", tool::run(Command::new("networkctl").args(["status", "--all", "--no-pager"]))),
        ("memory.txt", root.read("proc/meminfo")),
        ("metrics.txt", daemon::get("/metrics")),
    ];
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in parts {
        let (text, mut header) = (text.unwrap_or_else(|error| format!("{error:#}\n")), tar::Header::new_gnu());
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, name, text.as_bytes())?;
    }
    Ok(sealed::seal(&root.config()?, Purpose::Support, archive.into_inner()?.finish()?)?)
}
