//! Memory cgroups, version 1 or 2, that the benchmark and the soak test make and remove.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::units::{MIB, field};

/// What the two versions call things.
struct Names {
    usage: &'static str,
    limit: &'static str,
    /// Has the count `oom_kill`.
    events: &'static str,
    /// A file, and what in it forbids swapping and what favours it.
    swap: (&'static str, &'static str, &'static str),
}

const VERSIONS: [Names; 2] = [
    Names {
        usage: "memory.current",
        limit: "memory.max",
        events: "memory.events",
        swap: ("memory.swap.max", "0", "max"),
    },
    Names {
        usage: "memory.usage_in_bytes",
        limit: "memory.limit_in_bytes",
        events: "memory.oom_control",
        swap: ("memory.swappiness", "0", "100"),
    },
];

/// A new child cgroup, which does not swap. Drop it after its processes.
pub struct Cgroup {
    folder: PathBuf,
    names: &'static Names,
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
        let Some(names) = VERSIONS.iter().find(|names| folder.join(names.usage).exists()) else {
            fs::remove_dir(&folder)?;
            return Err(anyhow::Error::msg(advice()));
        };
        let cgroup = Self { folder, names };
        // A kernel without swap has no such file.
        if cgroup.folder.join(names.swap.0).exists() {
            cgroup.write(names.swap.0, names.swap.1)?;
        }
        Ok(cgroup)
    }

    /// Words that run the command after them inside this cgroup, as the same process.
    pub fn wrapper(&self) -> Vec<OsString> {
        let script = r#"echo $$ > "$0" && exec "$@""#;
        vec!["sh".into(), "-c".into(), script.into(), self.folder.join("cgroup.procs").into()]
    }

    /// Limits the cgroup's memory, page cache included.
    pub fn limit(&self, bytes: usize) -> Result<()> {
        self.write(self.names.limit, &bytes.to_string())
    }

    /// Lets it swap.
    pub fn allow_swap(&self) -> Result<()> {
        self.write(self.names.swap.0, self.names.swap.2)
    }

    /// What the cgroup is charged, in MiB.
    pub fn usage(&self) -> Result<f64> {
        Ok(self.read(self.names.usage)?.trim().parse::<f64>()? / MIB)
    }

    /// The bytes that it has in swap.
    pub fn swapped(&self) -> Result<f64> {
        match self.read("memory.swap.current") {
            Ok(bytes) => Ok(bytes.trim().parse()?),
            Err(_) => field(&self.read("memory.stat")?, "swap ").context("the kernel does not count swap"),
        }
    }

    /// How many of its processes the kernel has killed for lack of memory.
    pub fn kills(&self) -> Result<usize> {
        Ok(field(&self.read(self.names.events)?, "oom_kill ").context("the kernel does not count kills")? as usize)
    }

    fn read(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder.join(name))?)
    }

    fn write(&self, name: &str, value: &str) -> Result<()> {
        let file = self.folder.join(name);
        fs::write(&file, value).with_context(|| format!("cannot write {}", file.display()))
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
        eprintln!("{} is still in use; remove it with rmdir", self.folder.display());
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
