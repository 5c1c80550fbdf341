//! Where things are on a device.

use std::fs::{self, Permissions};
use std::io;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hibernal_base::file::write_atomically;
use hibernal_config::{Config, live};
use serde::de::DeserializeOwned;

/// The configuration that the device adopted. Its presence is what makes a device configured.
pub(crate) const CONFIG: &str = "var/lib/hibernal/device/hibernal.yaml";
/// The changes to it that were kept, under `fields`.
pub(crate) const SETTINGS: &str = "var/lib/hibernal/device/settings.json";
/// The change that is on trial, under `fields`. A restart loses it.
pub(crate) const SETTINGS_ON_TRIAL: &str = "run/hibernal/settings-on-trial.json";
/// The settings that the running services were started with.
pub(crate) const SETTINGS_IN_EFFECT: &str = "run/hibernal/settings-in-effect.json";
/// Names this system, and with it the k3s that it has.
pub(crate) const RELEASE: &str = "usr/lib/hibernal/release";
/// The folder that `hibernald.service` tells the daemon about.
pub(crate) const SHARED: &str = "run/hibernal";
pub(crate) const SIDELOAD: &str = "var/lib/hibernal/sideload";
/// k3s's data folder.
pub(crate) const K3S: &str = "var/lib/rancher/k3s";
pub(crate) const TLS: &str = "var/lib/rancher/k3s/server/tls";
/// The user that `hibernald` runs as.
pub(crate) const DAEMON_USER: &str = "hibernal";
/// One file for each thing that the console should say.
const NOTICES: &str = "run/hibernal/notices";

/// A device's file system.
pub struct Root(PathBuf);

/// A user's numeric ids.
#[derive(Clone, Copy)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl Root {
    /// The file system whose root is the folder `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.join(relative)
    }

    pub(crate) fn read(&self, relative: &str) -> Result<String> {
        fs::read_to_string(self.path(relative)).with_context(|| format!("cannot read /{relative}"))
    }

    /// Writes a file, whole or not at all, that only its owner can read.
    pub(crate) fn write(&self, relative: &str, text: &str) -> Result<()> {
        let path = self.path(relative);
        make_folder(path.parent().expect("a file is in a folder"))?;
        Ok(write_atomically(&path, text.as_bytes())?)
    }

    /// Writes a file that everybody can read from the moment that it exists.
    pub(crate) fn write_public(&self, relative: &str, text: &str) -> Result<()> {
        let path = self.path(relative);
        make_folder(path.parent().expect("a file is in a folder"))?;
        let fill = |file: &mut fs::File| {
            file.write_all(text.as_bytes()).and(file.set_permissions(Permissions::from_mode(0o644)))
        };
        Ok(hibernal_base::file::replace(&path, ".tmp", fill)?)
    }

    /// Writes a file that only the user `name` can read.
    pub(crate) fn write_for(&self, name: &str, relative: &str, text: &str) -> Result<()> {
        self.write(relative, text)?;
        self.give(name, &self.path(relative))
    }

    pub(crate) fn give(&self, name: &str, path: &Path) -> Result<()> {
        let User { uid, gid } = self.user(name)?;
        chown(path, Some(uid), Some(gid)).with_context(|| format!("cannot give {path:?} to {name}"))
    }

    pub(crate) fn user(&self, name: &str) -> Result<User> {
        let parse = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
            [user, _, uid, gid, ..] if user == name => Some(User { uid: uid.parse().ok()?, gid: gid.parse().ok()? }),
            _ => None,
        };
        self.read("etc/passwd")?.lines().find_map(parse).with_context(|| format!("/etc/passwd has no user {name}"))
    }

    /// What a file holds, or nothing if it is absent.
    pub(crate) fn read_json<T: DeserializeOwned>(&self, relative: &str) -> Result<Option<T>> {
        match fs::read(self.path(relative)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => {
                let json = read.with_context(|| format!("cannot read /{relative}"))?;
                serde_json::from_slice(&json).with_context(|| format!("/{relative} is damaged"))
            }
        }
    }

    /// The configuration, with the changes to it.
    pub(crate) fn config(&self) -> Result<Config> {
        #[derive(serde::Deserialize)]
        struct Changes {
            fields: live::Fields,
        }
        let mut config = Config::read(&self.path(CONFIG))?;
        // In this order, a trial that is confirmed meanwhile is not missed.
        let (trial, kept) = (self.read_json(SETTINGS_ON_TRIAL)?, self.read_json(SETTINGS)?);
        for Changes { fields } in kept.into_iter().chain(trial) {
            config = live::with(&config, &fields).map_err(anyhow::Error::msg)?;
        }
        Ok(config)
    }

    /// Waits for the lock that is the file `relative`, and holds it until the result is dropped.
    pub(crate) fn lock(&self, relative: &str) -> Result<fs::File> {
        let lock = self.lock_file(relative)?;
        lock.lock().with_context(|| format!("cannot lock /{relative}"))?;
        Ok(lock)
    }

    pub(crate) fn lock_file(&self, relative: &str) -> Result<fs::File> {
        make_folder(&self.path(SHARED))?;
        let lock = fs::File::create(self.path(relative)).with_context(|| format!("cannot make /{relative}"))?;
        lock.set_permissions(Permissions::from_mode(0o600))?;
        Ok(lock)
    }

    /// Logs `text`, and shows it on the console until it is withdrawn or the device restarts.
    pub(crate) fn notify(&self, topic: &str, text: &str) -> Result<()> {
        eprintln!("{text}");
        self.write_public(&format!("{NOTICES}/{topic}"), text)
    }

    pub(crate) fn withdraw(&self, topic: &str) -> Result<()> {
        remove(&self.path(NOTICES).join(topic))
    }

    pub(crate) fn notices(&self) -> Vec<String> {
        files_in(&self.path(NOTICES)).into_iter().filter_map(|path| fs::read_to_string(path).ok()).collect()
    }
}

pub(crate) fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make the folder {path:?}"))
}

/// Deletes a file, unless it is gone already.
pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot delete {path:?}")),
    }
}

/// Writes out all that has been written to the data partition.
pub(crate) fn flush(root: &Root) -> Result<()> {
    rustix::fs::syncfs(fs::File::open(root.path("var"))?).context("cannot flush the data partition")
}

/// A folder's entries in order, without hidden ones such as the `._*` files of macOS. A missing folder has none.
pub(crate) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// A scratch device, on which every account is the user who runs the test.
#[cfg(test)]
pub(crate) fn scratch() -> (tempfile::TempDir, Root) {
    let folder = tempfile::tempdir().unwrap();
    let root = Root::new(folder.path());
    let ids = format!("{}:{}", rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    root.write("etc/passwd", &format!("hibernal:*:{ids}:::\nsystemd-network:*:{ids}:::\n")).unwrap();
    (folder, root)
}
