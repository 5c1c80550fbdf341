//! Memory cgroups, version 1 or 2, that the benchmark makes and removes.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::usage::MIB;

/// The files that hold the usage and the limit, in version 2 and in version 1.
const FILES: [(&str, &str); 2] = [("memory.current", "memory.max"), ("memory.usage_in_bytes", "memory.limit_in_bytes")];

/// A new child cgroup. Drop it after its processes.
pub struct Cgroup {
    folder: PathBuf,
    usage: &'static str,
    limit: &'static str,
}

impl Cgroup {
    /// Makes a child of `parent`, or else of this process's own cgroup.
    pub fn create(parent: Option<&Path>) -> Result<Self> {
        let parent = match parent {
            Some(parent) => parent.to_owned(),
            None => own_cgroup(&fs::read_to_string("/proc/self/cgroup")?).context("this process is in no cgroup")?,
        };
        let advice = || {
            format!(
                "cannot make a memory cgroup in {}; run as root, with `--cgroup /sys/fs/cgroup` under cgroup v2",
                parent.display()
            )
        };
        let folder = parent.join(format!("hibernal-bench-{:08x}", fastrand::u32(..)));
        fs::create_dir(&folder).with_context(advice)?;
        let Some((usage, limit)) = FILES.into_iter().find(|(usage, _)| folder.join(usage).exists()) else {
            fs::remove_dir(&folder)?;
            return Err(anyhow::Error::msg(advice()));
        };
        Ok(Self { folder, usage, limit })
    }

    /// Words that run the command after them inside this cgroup, as the same process.
    pub fn wrapper(&self) -> Vec<OsString> {
        let script = r#"echo $$ > "$0" && exec "$@""#;
        vec!["sh".into(), "-c".into(), script.into(), self.folder.join("cgroup.procs").into()]
    }

    /// Limits the cgroup's memory, page cache included.
    pub fn limit(&self, mebibytes: usize) -> Result<()> {
        let file = self.folder.join(self.limit);
        fs::write(&file, (mebibytes << 20).to_string()).with_context(|| format!("cannot write {}", file.display()))
    }

    /// What the cgroup is charged, in MiB.
    pub fn usage(&self) -> Result<f64> {
        Ok(fs::read_to_string(self.folder.join(self.usage))?.trim().parse::<f64>()? / MIB)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A killed process's own children may need a moment to go.
        for _ in 0..50 {
            if fs::remove_dir(&self.folder).is_ok() {
                return;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        eprintln!("bench: {} is still in use; remove it with rmdir", self.folder.display());
    }
}

/// The folder of the memory cgroup that the text of `/proc/self/cgroup` names.
fn own_cgroup(membership: &str) -> Option<PathBuf> {
    let path_under = |controller: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    let version_1 = path_under("memory").map(|path| format!("/sys/fs/cgroup/memory{path}"));
    version_1.or_else(|| path_under("").map(|path| format!("/sys/fs/cgroup{path}"))).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_controller_is_found_in_either_version() {
        assert_eq!(own_cgroup("5:cpu:/\n4:memory:/a/b\n0::/c\n"), Some("/sys/fs/cgroup/memory/a/b".into()));
        assert_eq!(own_cgroup("0::/user.slice/a:b.scope\n"), Some("/sys/fs/cgroup/user.slice/a:b.scope".into()));
        assert_eq!(own_cgroup("5:cpu:/\n"), None);
    }
}
