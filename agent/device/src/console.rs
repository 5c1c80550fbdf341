//! What a person with a screen or a serial cable sees.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use serde_json::Value;

use crate::root::RELEASE;
use crate::{Root, clock, daemon, interfaces, k3s, tool};

const PERIOD: Duration = Duration::from_secs(10);
const BOOT_SECONDS: i64 = 600;
/// In characters.
const LONGEST_LINE: usize = 600;

/// The device's state.
#[derive(Default, PartialEq, serde::Serialize)]
pub struct Status {
    release: String,
    name: String,
    addresses: Vec<IpAddr>,
    problems: Vec<String>,
    sideload: Option<String>,
}

/// Prints the status on every console whenever it changes.
pub fn run(root: &Root) -> ! {
    let mut shown = None;
    loop {
        let status = Some(Status::gather(root));
        if let Some(status) = status.as_ref().filter(|_| status != shown) {
            for name in root.read("sys/class/tty/console/active").unwrap_or_default().split_whitespace() {
                // A serial port with nothing on it must not hold up the screen.
                let mut options = File::options();
                options.write(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
                let console = options.open(root.path("dev").join(name));
                if let Err(error) = console.and_then(|mut console| console.write_all(format!("\n{status}").as_bytes()))
                {
                    eprintln!("cannot write to {name}: {error}");
                }
            }
        }
        shown = status;
        std::thread::sleep(PERIOD);
    }
}

impl Status {
    /// Looks at the running system.
    pub fn gather(root: &Root) -> Self {
        let mut status = Self { addresses: interfaces::addresses(), ..Self::from_files(root) };
        match tool::systemctl(&["list-units", "--state=failed", "--plain", "--no-legend"]) {
            Ok(failed) => {
                let units = failed.lines().filter_map(|line| line.split_whitespace().next());
                status.problems.extend(units.map(|unit| format!("{unit} has failed")));
            }
            Err(error) => status.problems.push(error.to_string()),
        }
        let uptime = clock::uptime_seconds();
        if root.path(k3s::ENV).exists() && !k3s::is_active() {
            status.problems.push(waiting(uptime, "Kubernetes is not running"));
        } else if root.path(daemon::ENV).exists() && !daemon::is_ready() {
            status.problems.push(waiting(uptime, "hibernald is not ready"));
        }
        if rustix::fs::statvfs(root.path("var")).is_ok_and(|data| data.f_bavail < data.f_blocks / 10) {
            status.problems.push("the data partition is nearly full".into());
        }
        status
    }

    fn from_files(root: &Root) -> Self {
        let text = |path| root.read(path).unwrap_or_default().trim().to_owned();
        let mut problems = root.notices();
        if !text("sys/fs/cgroup/cgroup.controllers").split(' ').any(|name| name == "memory") {
            problems.push("the kernel's memory cgroup is off, and k3s needs it".into());
        }
        let outcome = serde_json::from_str::<Value>(&text("var/lib/hibernal/daemon/last-sideload.json")).ok();
        let sideload = outcome.map(|outcome| {
            let verdict = if outcome["ok"] == true { "ok" } else { "FAILED" };
            format!("{verdict}: {}", outcome["reason"].as_str().unwrap_or_default())
        });
        let (release, name) = (text(RELEASE), text("proc/sys/kernel/hostname"));
        Self { release, name, addresses: Vec::new(), problems, sideload }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Hibernal {}", self.release)?;
        let mut row = |label: &str, text: &str| {
            let inert = text.chars().take(LONGEST_LINE).map(|c| if c.is_control() { ' ' } else { c });
            writeln!(f, "  {label:<15}{}", inert.collect::<String>())
        };
        row("Name:", &format!("{0} ({0}.local)", self.name))?;
        let addresses = self.addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ");
        row("Address:", if addresses.is_empty() { "none" } else { &addresses })?;
        row("Health:", self.problems.first().map_or("ok", String::as_str))?;
        self.problems.iter().skip(1).try_for_each(|problem| row("", problem))?;
        row("Last sideload:", self.sideload.as_deref().unwrap_or("none"))
    }
}

/// A part that is not up is a problem only once a boot has had its time.
fn waiting(uptime_seconds: i64, problem: &str) -> String {
    if uptime_seconds < BOOT_SECONDS { "starting, which takes a few minutes" } else { problem }.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    #[test]
    fn the_console_shows_name_address_version_health_and_the_last_sideload() {
        let (_folder, root) = scratch();
        root.write("usr/lib/hibernal/release", "1.2.3 for rpi4\n").unwrap();
        root.write("proc/sys/kernel/hostname", "shed\n").unwrap();
        root.write("sys/fs/cgroup/cgroup.controllers", "cpu memory pids\n").unwrap();
        root.write("var/lib/hibernal/daemon/last-sideload.json", r#"{"ok": false, "reason": "a\u001b[2Jb"}"#).unwrap();
        let status = Status { addresses: vec![[192, 0, 2, 7].into()], ..Status::from_files(&root) };
        let expected = "Hibernal 1.2.3 for rpi4
  Name:          shed (shed.local)
  Address:       192.0.2.7
  Health:        ok
  Last sideload: FAILED: a [2Jb
";
        assert_eq!(status.to_string(), expected);
    }

    #[test]
    fn a_boot_is_not_shown_as_a_fault() {
        assert_eq!([30, 900].map(|uptime| waiting(uptime, "down")), ["starting, which takes a few minutes", "down"]);
    }

    #[test]
    fn a_missing_memory_cgroup_and_every_notice_are_shown() {
        let (_folder, root) = scratch();
        root.write("sys/fs/cgroup/cgroup.controllers", "cpu pids\n").unwrap();
        root.notify("configuration", "line 3:\nwrong").unwrap();
        let text = Status::from_files(&root).to_string();
        assert!(
            text.contains("Health:        line 3: wrong\n                 the kernel's memory cgroup is off"),
            "{text}"
        );
    }
}
