//! A factory reset.
//!
//! The order is a file, and the next boot does the erasing before anything else uses the data partition. The order
//! goes last, so after a power cut the erasing starts again, and nothing ever runs on what is left in between.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_config::Role;

use crate::root::{CONFIG, SETTINGS, flush, remove};
use crate::{Root, first_boot, os, tool};

/// `hibernal-reset.service` runs only if this exists.
const ORDER: &str = "var/lib/hibernal/device/reset";
const FORGET: &str = "forget\n";
/// The order itself, what is in the slots, and the time, which must not go back.
const ALWAYS_KEPT: [&str; 3] = [ORDER, "var/lib/hibernal/device/os/record.json", "var/lib/systemd/timesync"];
/// k3s admits a node of a known name only with the password that it first came with.
const IDENTITY: [&str; 3] = [CONFIG, SETTINGS, "var/lib/rancher/node"];

/// Orders a reset, and restarts the device once the answer has had time to leave.
pub(crate) fn request(root: &Root, forget: bool) -> Result<()> {
    let _lock = os::lock(root)?;
    order(root, forget)?;
    // An order that waited for some later restart would erase what was installed since.
    tool::reboot_soon().or_else(|error| remove(&root.path(ORDER)).and(Err(error)))
}

fn order(root: &Root, forget: bool) -> Result<()> {
    ensure!(
        forget || root.config()?.role != Role::Server,
        "an etcd member cannot come back empty under its old identity; reset it with --forget, and configure it again"
    );
    root.write(ORDER, if forget { FORGET } else { "keep\n" })
}

/// Carries out the order, if there is one.
pub fn finish(root: &Root) -> Result<()> {
    if !root.path(ORDER).try_exists()? {
        return Ok(());
    }
    let forget = root.read(ORDER)? == FORGET;
    let kept = ALWAYS_KEPT.iter().chain(if forget { &[][..] } else { &IDENTITY });
    erase(&root.path("var"), &kept.map(|path| root.path(path)).collect::<Vec<_>>())?;
    // A configuration that cannot be read must not keep the device from booting as far as to say so.
    if let Ok(config) = root.config() {
        first_boot::seed_authorities(root, &config)?;
    }
    flush(root)?;
    remove(&root.path(ORDER))?;
    flush(root)?;
    root.notify("reset", "the device has been reset")
}

/// Empties a folder of all but the `kept` paths. Links are not followed.
fn erase(folder: &Path, kept: &[PathBuf]) -> Result<()> {
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))? {
        let entry = entry?;
        let path = entry.path();
        if kept.contains(&path) {
            continue;
        } else if !entry.file_type()?.is_dir() {
            remove(&path)?;
        } else if kept.iter().any(|kept| kept.starts_with(&path)) || entry.file_name() == "lost+found" {
            erase(&path, kept)?;
        } else {
            fs::remove_dir_all(&path).with_context(|| format!("cannot delete {path:?}"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use hibernal_config::{Config, Seed};

    use super::*;
    use crate::root::{TLS, scratch};

    const DATA: [&str; 8] = [
        "var/lib/rancher/k3s/server/db/state.db",
        "var/lib/rancher/k3s/server/tls/client-ca.key",
        "var/lib/hibernal/device/state.db",
        "var/lib/hibernal/device/os/kubernetes-1.34/state.db",
        "var/lib/hibernal/daemon/bundles/site/record.json",
        "var/lib/hibernal/daemon/.hidden",
        "var/log/journal/a/system.journal",
        "var/lost+found/#12",
    ];

    fn used_device(root: &Root, role: Role) -> Config {
        let seed = Some(Seed::generate("shed", SystemTime::now()).unwrap());
        let mut config = Config { role, seed, ..Config::named("shed") };
        config.network.address = Some("192.0.2.7/24".parse().unwrap());
        root.write(CONFIG, &config.to_yaml()).unwrap();
        for path in DATA.into_iter().chain(["var/lib/rancher/node/password", "outside/file"]) {
            root.write(path, "used").unwrap();
        }
        std::os::unix::fs::symlink(root.path("outside"), root.path("var/lib/hibernal/daemon/link")).unwrap();
        config
    }

    fn used(root: &Root) -> Vec<&'static str> {
        DATA.into_iter().filter(|path| root.read(path).is_ok_and(|text| text == "used")).collect()
    }

    #[test]
    fn a_reset_leaves_the_device_as_it_was_flashed_however_far_an_earlier_try_came() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..8 {
            let (_folder, root) = scratch();
            let config = used_device(&root, Role::Single);
            finish(&root).unwrap();
            assert_eq!(used(&root), DATA);

            order(&root, false).unwrap();
            DATA.iter().filter(|_| random.bool()).for_each(|path| remove(&root.path(path)).unwrap());
            finish(&root).unwrap();
            assert_eq!((used(&root), root.config().unwrap()), (vec![], config.clone()));
            assert_eq!(root.read(&format!("{TLS}/client-ca.key")).unwrap(), config.seed.unwrap().tls["client-ca.key"]);
            assert!(root.path("var/lib/rancher/node/password").exists() && root.path("outside/file").exists());
            assert!(!root.path(ORDER).exists());
        }
    }

    #[test]
    fn an_etcd_member_is_reset_only_if_it_forgets_its_keys() {
        let (_folder, root) = scratch();
        used_device(&root, Role::Server);
        assert!(order(&root, false).unwrap_err().to_string().contains("--forget"));
        assert!(!root.path(ORDER).exists());
        order(&root, true).unwrap();
        finish(&root).unwrap();
        assert!(used(&root).is_empty() && !root.path(CONFIG).exists() && !root.path("var/lib/rancher").exists());
    }
}
