//! Reads how much memory there is: the budget, the cgroups that the daemon is in, and the machine.

use std::fs::{File, read_to_string};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use hibernal_scheduler::Memory;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The most page cache that is set aside for the code that is running.
const CODE_ROOM: u64 = 16 << 20;

/// The number after `key` on its line, in a file such as `meminfo` or `memory.stat`.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

fn number(path: &Path) -> Option<u64> {
    read_to_string(path).ok()?.trim().parse().ok()
}

/// The daemon's resident size, and the part of it that files back.
fn resident_and_shared() -> Option<(u64, u64)> {
    static STATM: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());
    let mut text = [0; 128];
    let length = STATM.as_ref()?.read_at(&mut text, 0).ok()?;
    let mut sizes = str::from_utf8(&text[..length]).ok()?.split(' ').skip(1);
    let mut bytes = || Some(sizes.next()?.parse::<u64>().ok()? * rustix::param::page_size() as u64);
    bytes().zip(bytes())
}

/// The daemon's resident size, file-backed pages included.
pub fn resident() -> u64 {
    resident_and_shared().map_or(0, |(resident, _)| resident)
}

/// The part of that which no file backs.
pub fn anonymous() -> u64 {
    resident_and_shared().map_or(0, |(resident, shared)| resident.saturating_sub(shared))
}

/// A limit, and what is used of it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Bound {
    limit: u64,
    usage: u64,
}

impl Bound {
    fn headroom(&self) -> i128 {
        i128::from(self.limit) - i128::from(self.usage)
    }

    /// Counts some page cache as used, because without any the kernel would do nothing but read code back.
    fn with_room_for_code(self) -> Self {
        Self { usage: self.usage + CODE_ROOM.min(self.limit / 5), ..self }
    }

    fn of_machine() -> Option<Self> {
        let text = read_to_string("/proc/meminfo").ok()?;
        let (total, available) = (field(&text, "MemTotal:")? << 10, field(&text, "MemAvailable:")? << 10);
        Some(Self { limit: total, usage: total.saturating_sub(available) })
    }

    /// Page cache does not count: the kernel reclaims it, and stalls show when that hurts.
    fn of_cgroup(folder: &Path) -> Option<Self> {
        let (limit, usage, prefix) = match number(&folder.join("memory.limit_in_bytes")) {
            // Version 1 spells "no limit" as a huge number.
            Some(limit) => (Some(limit).filter(|limit| *limit < 1 << 60)?, "memory.usage_in_bytes", "total_"),
            None => (
                ["memory.max", "memory.high"].iter().filter_map(|name| number(&folder.join(name))).min()?,
                "memory.current",
                "",
            ),
        };
        let stat = read_to_string(folder.join("memory.stat")).ok()?;
        let cache: u64 =
            ["active_file", "inactive_file"].iter().filter_map(|key| field(&stat, &format!("{prefix}{key}"))).sum();
        Some(Self { limit, usage: number(&folder.join(usage))?.saturating_sub(cache) })
    }
}

/// The folders of the memory cgroups that `membership` (`/proc/self/cgroup`) puts a process in, innermost first.
fn cgroups(membership: &str, root: &Path) -> Vec<PathBuf> {
    let entries = || membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let legacy = entries().find(|(controllers, _)| controllers.split(',').any(|name| name == "memory"));
    let (root, path) = match (legacy, entries().find(|(controllers, _)| controllers.is_empty())) {
        (Some((_, path)), _) => (root.join("memory"), path),
        (None, Some((_, path))) => (root.to_owned(), path),
        (None, None) => return Vec::new(),
    };
    Path::new(path.trim_start_matches('/')).ancestors().map(|path| root.join(path)).collect()
}

fn own_cgroups() -> Vec<PathBuf> {
    cgroups(&read_to_string("/proc/self/cgroup").unwrap_or_default(), Path::new(CGROUP_ROOT))
}

/// The bounds that the kernel enforces.
fn enforced(cgroups: &[PathBuf]) -> impl Iterator<Item = Bound> {
    cgroups.iter().filter_map(|folder| Bound::of_cgroup(folder)).chain(Bound::of_machine())
}

/// The bound with the least room left.
fn tightest(cgroups: &[PathBuf], budget: Option<u64>) -> Option<Bound> {
    let budget = budget.map(|limit| Bound { limit, usage: resident() });
    enforced(cgroups).map(Bound::with_room_for_code).chain(budget).min_by_key(Bound::headroom)
}

/// PSI's `some avg10`.
fn stall_percent(pressure: &str) -> Option<f32> {
    pressure.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()
}

pub(crate) fn read(budget: Option<u64>) -> Memory {
    let cgroups = own_cgroups();
    let bound = tightest(&cgroups, budget);
    let files =
        cgroups.first().map(|own| own.join("memory.pressure")).into_iter().chain(["/proc/pressure/memory".into()]);
    Memory {
        limit: bound.map(|bound| bound.limit),
        usage: bound.map_or(0, |bound| bound.usage),
        stall_percent: files.filter_map(|file| stall_percent(&read_to_string(file).ok()?)).fold(0.0, f32::max),
    }
}

/// Whether a cgroup or the machine leaves so little room that the page cache of code competes for it.
pub fn is_cramped() -> bool {
    enforced(&own_cgroups()).any(|bound| bound.limit < 1 << 30)
}

/// How much a child process could take.
pub fn available() -> u64 {
    enforced(&own_cgroups()).map(|bound| bound.limit.saturating_sub(bound.usage)).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(files: &[(&str, &str)]) -> Option<Bound> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        Bound::of_cgroup(folder.path())
    }

    #[test]
    fn both_cgroup_versions_give_the_limit_and_what_cannot_be_reclaimed() {
        let stat = ("memory.stat", "anon 50\ninactive_file 20\nactive_file 10\ntotal_inactive_file 40\n");
        let (current, usage) = (("memory.current", "90\n"), ("memory.usage_in_bytes", "90\n"));
        let high = [stat, current, ("memory.max", "max\n"), ("memory.high", "200\n")];
        assert_eq!(bound(&high), Some(Bound { limit: 200, usage: 60 }));
        assert_eq!(bound(&[stat, current, ("memory.max", "max\n")]), None);
        assert_eq!(bound(&[stat, usage, ("memory.limit_in_bytes", "300\n")]), Some(Bound { limit: 300, usage: 50 }));
        assert_eq!(bound(&[stat, usage, ("memory.limit_in_bytes", "9223372036854771712\n")]), None);
    }

    #[test]
    fn a_fifth_of_a_small_limit_is_kept_for_code() {
        let usage = |mebibytes: u64| Bound { limit: mebibytes << 20, usage: 0 }.with_room_for_code().usage >> 20;
        assert_eq!([40, 80, 4000].map(usage), [8, 16, 16]);
    }

    #[test]
    fn every_enclosing_cgroup_is_found() {
        let found = |membership| cgroups(membership, Path::new("/cg"));
        assert_eq!(found("0::/a/b.service\n"), ["/cg/a/b.service", "/cg/a", "/cg"].map(PathBuf::from));
        assert_eq!(found("5:cpu:/x\n4:memory:/a\n0::/\n"), ["/cg/memory/a", "/cg/memory"].map(PathBuf::from));
    }

    #[test]
    fn pressure_is_the_ten_second_average() {
        assert_eq!(stall_percent("some avg10=12.50 avg60=1.00 avg300=0.10 total=5\nfull avg10=3.00"), Some(12.5));
    }
}
