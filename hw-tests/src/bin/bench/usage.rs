//! What processes use, read from `/proc`, and the page cache of their files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::files_under;
use rustix::fs::{Advice, fadvise};

use crate::cgroup::Cgroup;
use crate::results::Memory;
use crate::units::{MIB, field};

/// The entry of a [`profile`] for the daemon's own executable.
pub const PROGRAM: &str = "program";

/// The memory of `processes` and all their descendants.
pub fn memory(processes: &[u32], cgroup: Option<&Cgroup>) -> Result<Memory> {
    let mut memory = Memory { cgroup: cgroup.map(Cgroup::usage).transpose()?, ..Memory::default() };
    for pid in with_descendants(processes)? {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        let pss = field(&rollup, "Pss:");
        // A child may end at any time.
        ensure!(pss.is_some() || !processes.contains(&pid), "process {pid} has ended");
        memory.pss += pss.unwrap_or(0.0) / 1024.0;
        memory.anonymous += field(&rollup, "Pss_Anon:").unwrap_or(0.0) / 1024.0;
    }
    Ok(memory)
}

/// Repeats `read` until PSS has stopped moving, for at most 20 s. Allocators give memory back some time after use.
pub async fn settled(read: impl Fn() -> Result<Memory>) -> Result<Memory> {
    const STEADY_SECONDS: usize = 3;
    let mut readings = vec![read()?];
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let now = read()?;
        let steady = readings.iter().rev().take_while(|earlier| (earlier.pss - now.pss).abs() <= now.pss * 0.005);
        if steady.count() >= STEADY_SECONDS || readings.len() >= 20 {
            return Ok(now);
        }
        readings.push(now);
    }
}

/// The PSS of `hibernald` in MiB, by kind of mapping.
pub fn profile(pid: u32, data_dir: &Path) -> Result<BTreeMap<String, f64>> {
    Ok(sum_mappings(&fs::read_to_string(format!("/proc/{pid}/smaps"))?, data_dir))
}

fn sum_mappings(smaps: &str, data_dir: &Path) -> BTreeMap<String, f64> {
    let mut profile = BTreeMap::new();
    let mut kind = String::new();
    for line in smaps.lines() {
        if let Some(kibibytes) = field(line, "Pss:") {
            *profile.entry(kind.clone()).or_default() += kibibytes / 1024.0;
        } else if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            let file = line.find('/').map(|start| Path::new(&line[start..]));
            kind = match file.map(|file| (file, file.strip_prefix(data_dir))) {
                None => "anonymous".into(),
                Some((_, Ok(inside))) if inside.iter().count() > 1 => {
                    format!("data: {}", inside.iter().next().unwrap_or_default().display())
                }
                Some((_, Ok(_))) => "data".into(),
                Some((file, _)) if file.ends_with("hibernald") => PROGRAM.into(),
                Some(_) => "other files".into(),
            };
        }
    }
    profile
}

/// The CPU time of a process and the children that it has waited for.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let fields = stat(pid).with_context(|| format!("process {pid} has ended"))?;
    let ticks: u64 = fields[11..15].iter().map(|field| field.parse::<u64>()).sum::<Result<_, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// The `write_bytes` of a process and the children that it has waited for, in MiB.
pub fn written(pid: u32) -> Result<f64> {
    let io = fs::read_to_string(format!("/proc/{pid}/io"))?;
    Ok(field(&io, "write_bytes:").context("the kernel does not count writes")? / MIB)
}

/// Drops the files under `folder` from the page cache. Pages that a process has mapped in stay.
pub fn evict(folder: &Path) -> Result<()> {
    for path in files_under(folder) {
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        file.sync_data()?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

/// The fields of `/proc/PID/stat` after the program's name.
fn stat(pid: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}

fn with_descendants(processes: &[u32]) -> Result<Vec<u32>> {
    let parents: Vec<(u32, u32)> = fs::read_dir("/proc")?
        .filter_map(|entry| {
            let pid = entry.ok()?.file_name().to_str()?.parse().ok()?;
            Some((pid, stat(pid)?.get(1)?.parse().ok()?))
        })
        .collect();
    let mut family = processes.to_vec();
    let mut next = 0;
    while let Some(&member) = family.get(next) {
        family.extend(parents.iter().filter(|(_, parent)| *parent == member).map(|(child, _)| *child));
        next += 1;
    }
    Ok(family)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn children_are_counted() -> Result<()> {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn()?;
        let family = with_descendants(&[std::process::id()]);
        child.wait()?;
        assert!(family?.contains(&child.id()));
        assert!(memory(&[child.id()], None).is_err(), "an ended process must not count as using nothing");
        Ok(())
    }

    #[test]
    fn mappings_are_summed_by_kind() {
        let mapping = |file: &str| format!("7f00-7f01 rw-p 0 00:00 0  {file}\nPss:  512 kB\nPss_Dirty:  4 kB\n");
        let files = ["", "[heap]", "/d/code/a.cwasm", "/d/#7 (deleted)", "/bin/hibernald", "/lib/libc.so.6"];
        let profile = sum_mappings(&files.map(mapping).concat(), Path::new("/d"));
        let expected = [("anonymous", 1.0), ("data: code", 0.5), ("data", 0.5), ("program", 0.5), ("other files", 0.5)];
        assert_eq!(profile, expected.map(|(kind, size)| (kind.to_owned(), size)).into());
    }
}
