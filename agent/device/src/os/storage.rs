//! Where a device keeps its boot order, its record, and the datastore from before a switch.
//!
//! ```text
//! /var/lib/hibernal/device/os/record.json
//! /var/lib/hibernal/device/os/kubernetes-1.34/{state.db,token}
//! ```

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use hibernal_bundle::os::Version;
use hibernal_config::Role;

use super::order::Order;
use super::steps::{Record, Storage};
use crate::root::{files_in, make_folder};
use crate::{Root, datastore, tool};

const FOLDER: &str = "var/lib/hibernal/device/os";
const RECORD: &str = "var/lib/hibernal/device/os/record.json";
/// k3s encrypts its bootstrap data in the datastore with this, so the two belong together.
const TOKEN: &str = "var/lib/rancher/k3s/server/token";
const BOOT: &str = "run/hibernal/boot-order";

pub(super) struct Disk<'a> {
    pub(super) root: &'a Root,
    /// `None` on a device that has no configuration.
    pub(super) role: Option<Role>,
}

impl Disk<'_> {
    /// A missing or damaged record only costs explanations: the boot order is elsewhere.
    pub(super) fn record(&self) -> Record {
        self.root.read(RECORD).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    fn on_boot_partition<T>(&self, options: &str, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let boot = self.root.path(BOOT);
        make_folder(&boot)?;
        let mut mount = Command::new("mount");
        mount.args(["-t", "vfat", "-o", &format!("{options},nodev,nosuid,noexec,noatime,umask=077")]);
        tool::run(mount.arg(self.root.path("dev/hibernal/boot")).arg(&boot))?;
        let outcome = work(&boot);
        tool::run(Command::new("umount").arg(&boot))?;
        outcome
    }

    fn copy_token(&self, from: &str, to: &str) -> Result<()> {
        if self.root.path(from).exists() { self.root.write(to, &self.root.read(from)?) } else { Ok(()) }
    }
}

fn backup(kubernetes: Version) -> String {
    format!("{FOLDER}/kubernetes-{}.{}", kubernetes.0, kubernetes.1)
}

impl Storage for Disk<'_> {
    fn order(&mut self) -> Result<Option<Order>> {
        self.on_boot_partition("ro", |boot| Ok(Order::read(boot)))
    }

    fn set_order(&mut self, order: Order) -> Result<()> {
        self.on_boot_partition("rw", |boot| order.write(boot))
    }

    fn set_record(&mut self, record: &Record) -> Result<()> {
        self.root.write(RECORD, &serde_json::to_string(record)?)
    }

    fn back_up(&mut self, running: Version, next: Version) -> Result<()> {
        let kept = [running, next].map(|kubernetes| self.root.path(backup(kubernetes)));
        for stale in files_in(&self.root.path(FOLDER)).iter().filter(|path| path.is_dir() && !kept.contains(path)) {
            fs::remove_dir_all(stale).with_context(|| format!("cannot delete {stale:?}"))?;
        }
        self.copy_token(TOKEN, &format!("{}/token", backup(running)))?;
        match self.role {
            Some(Role::Single) => {
                make_folder(&kept[0])?;
                datastore::snapshot(self.root, &kept[0].join("state.db"))
            }
            // The other servers hold the same data, so a snapshot that fails need not stop the update.
            Some(Role::Server) => {
                for step in [&["save"][..], &["prune", "--snapshot-retention=2"]] {
                    let mut k3s = Command::new("k3s");
                    if let Err(error) = tool::run(k3s.arg("etcd-snapshot").args(step).arg("--name=before-os-update")) {
                        eprintln!("{error:#}");
                    }
                }
                Ok(())
            }
            Some(Role::Agent) | None => Ok(()),
        }
    }

    fn has_backup(&self, kubernetes: Version) -> bool {
        self.root.path(backup(kubernetes)).join("state.db").exists()
    }

    fn restore(&mut self, kubernetes: Version) -> Result<()> {
        let folder = backup(kubernetes);
        self.copy_token(&format!("{folder}/token"), TOKEN)?;
        datastore::restore(self.root, &self.root.path(folder).join("state.db"))
    }
}
