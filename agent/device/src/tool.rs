//! Running the system's programs.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs a program to its end and returns what it printed. If it fails, the error has its complaint.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed ({}): {}", output.status, complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub(crate) fn systemctl(arguments: &[&str]) -> Result<String> {
    run(Command::new("systemctl").args(arguments))
}

/// Restarts the device once an answer has had time to leave.
pub(crate) fn reboot_soon() -> Result<()> {
    let mut later = Command::new("systemd-run");
    later.args(["--on-active=5s", "--timer-property=AccuracySec=1s", "systemctl", "--no-block", "reboot"]);
    run(&mut later).map(drop)
}
