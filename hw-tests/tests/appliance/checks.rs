//! What must hold inside any running device.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use hibernal_hw_tests::repository;

use crate::machine::Machine;
use crate::ring::patiently;

/// Waits for the end of the boot. No unit may have failed, not even once.
pub async fn no_unit_has_failed(machine: &mut Machine) -> Result<()> {
    machine.run("systemctl is-system-running --wait || { systemctl --failed; false; }").await?;
    let failures = machine.run("journalctl -b --no-pager -o cat _PID=1 | grep 'Failed with result' || true").await?;
    ensure!(failures.is_empty(), "{failures}");
    Ok(())
}

/// Every socket that waits for packets must be in the table of ports in docs/provisioning.md.
pub async fn only_documented_ports_listen(machine: &mut Machine) -> Result<()> {
    let manual = std::fs::read_to_string(repository().join("docs/provisioning.md"))?;
    let mut seen = BTreeSet::new();
    for line in machine.run("netstat -lntu | tail -n +3").await?.lines() {
        let [protocol, _, _, local, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let (address, port) = local.rsplit_once(':').unwrap_or_default();
        let reach = match address {
            _ if address.starts_with("127.") || address == "::1" => "loopback",
            "203.0.113.254" => "internal",
            _ => "network",
        };
        let row = format!("| {port}/{protocol} | {reach} |");
        let is_its = |row: &str| row.contains(&format!(" {port}/{protocol}")) && row.contains(&format!("| {reach} |"));
        ensure!(manual.lines().any(is_its), "this listens and is not documented as `{row}`: {line}");
        seen.insert(row);
    }
    ensure!(seen.contains("| 6443/tcp | network |"), "the API server is not among {seen:?}");
    println!("{seen:?}");
    Ok(())
}

/// The class that the daemon gave its disk.
pub async fn disk_class_is(machine: &mut Machine, class: &str) -> Result<()> {
    let find = "journalctl -b --no-pager -o cat -u hibernald | grep 'classed the swap disk' | tail -n 1 | grep .";
    let line = patiently("the daemon classes its disk", async || machine.run(find).await).await?;
    println!("{line}");
    ensure!(line.contains(&format!("class={class}")), "expected {class}: {line}");
    Ok(())
}
