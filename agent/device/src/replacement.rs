//! The first boot of a disk that was flashed with another's backup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_bundle::os::Version;
use hibernal_config::backup::{self, DATASTORE, Description};
use hibernal_config::{Config, Role};

use crate::root::{DAEMON_USER, make_folder};
use crate::{Root, datastore, os};

const STAGING: &str = "var/lib/hibernal/device/unpacking";
const DAEMON_DATA: &str = "var/lib/hibernal/daemon";

/// Unpacks the backup. It can be repeated, and one that is refused leaves nothing behind.
pub(crate) fn restore(root: &Root, archive: &Path, config: &Config) -> Result<()> {
    ensure!(config.role == Role::Single, "only a device with the role single can start from a backup");
    let staging = root.path(STAGING);
    let _ = fs::remove_dir_all(&staging);
    let outcome = unpack(root, archive, &staging).and_then(|()| {
        datastore::adopt(root, &staging.join(DATASTORE))?;
        for name in ["bundles", "modules", "code"].into_iter().filter(|name| staging.join(name).exists()) {
            let target = root.path(DAEMON_DATA).join(name);
            let _ = fs::remove_dir_all(&target);
            make_folder(&root.path(DAEMON_DATA))?;
            fs::rename(staging.join(name), &target).with_context(|| format!("cannot write {target:?}"))?;
        }
        rustix::fs::syncfs(File::open(&staging)?).context("cannot flush the data partition")
    });
    let _ = fs::remove_dir_all(&staging);
    outcome
}

fn unpack(root: &Root, archive: &Path, staging: &Path) -> Result<()> {
    let begin = |description: &Description| {
        let then: Version = description.kubernetes.parse().map_err(anyhow::Error::msg)?;
        let now = os::release_in(&root.path(""))?.kubernetes;
        ensure!(
            then.0 == now.0 && matches!(now.1.checked_sub(then.1), Some(0 | 1)),
            "it is of Kubernetes {then}, and this image has {now}; flash an image of that minor version or the next"
        );
        Ok(())
    };
    backup::read(File::open(archive)?, begin, |(), name, _, content| {
        let path = staging.join(name);
        make_folder(path.parent().expect("a file is in a folder"))?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        io::copy(content, &mut file).with_context(|| format!("cannot unpack {name}"))?;
        let mut daemons = path.ancestors().take_while(|path| name != DATASTORE && *path != staging);
        daemons.try_for_each(|path| root.give(DAEMON_USER, path))
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::SystemTime;

    use hibernal_bundle::os::RELEASE_FILE;

    use super::*;
    use crate::root::{CONFIG, files_in, scratch};
    use crate::{first_boot, tool};

    const DATABASE: &str = "var/lib/rancher/k3s/server/db/state.db";

    /// Flashes a backup of that Kubernetes with `datastore` in it, spoils it, and boots.
    fn boot(root: &Root, kubernetes: &str, datastore: Option<&[u8]>, spoil: fn(&mut Vec<u8>)) {
        let rows =
            "('/registry/configmaps/default/a'), ('/bootstrap/1f'), ('/registry/secrets/kube-system/k3s-serving'),
            ('/registry/secrets/kube-system/shed.node-password.k3s')";
        let (sound, fill) = (
            root.path("sound.db"),
            format!("CREATE TABLE IF NOT EXISTS kine AS SELECT column1 AS name FROM (VALUES {rows})"),
        );
        tool::run(Command::new("sqlite3").arg(&sound).arg(fill)).unwrap();
        let datastore = datastore.map_or_else(|| fs::read(sound).unwrap(), Vec::from);
        let description = Description { device: "shed".into(), time: 1, kubernetes: kubernetes.into() };
        let mut writer = backup::Writer::new(Vec::new(), &description).unwrap();
        for (name, content) in [(DATASTORE, &datastore[..]), ("modules/a.wasm", b"m"), ("bundles/b/record.json", b"r")]
        {
            writer.add(name, content.len() as u64, content).unwrap();
        }
        let mut bytes = writer.finish().unwrap();
        spoil(&mut bytes);
        root.write(RELEASE_FILE, r#"{"version": "1.0.0", "board": "x86_64", "kubernetes": "1.34.3"}"#).unwrap();
        root.write("boot/hibernal.yaml", "name: shed\n").unwrap();
        fs::write(root.path("boot").join(backup::FILE), bytes).unwrap();
        first_boot::adopt(root, &root.path("boot"), SystemTime::now()).unwrap();
    }

    #[test]
    fn a_new_disk_has_the_objects_bundles_and_modules_but_not_the_old_disks_keys() {
        let (_folder, root) = scratch();
        boot(&root, "1.33.9", None, |_| ());
        let names = tool::run(Command::new("sqlite3").arg(root.path(DATABASE)).arg("SELECT name FROM kine")).unwrap();
        assert_eq!(names, "/registry/configmaps/default/a");
        assert_eq!(root.read(&format!("{DAEMON_DATA}/modules/a.wasm")).unwrap(), "m");
        assert_eq!(root.read(&format!("{DAEMON_DATA}/bundles/b/record.json")).unwrap(), "r");
        assert!(root.path(CONFIG).exists() && !root.path(STAGING).exists() && files_in(&root.path("boot")).is_empty());
    }

    #[test]
    fn a_backup_that_cannot_be_used_is_explained_and_nothing_of_it_stays() {
        type Case = (&'static str, Option<&'static [u8]>, fn(&mut Vec<u8>), &'static str);
        let cases: [Case; 4] = [
            ("1.35.0", None, |_| (), "of Kubernetes 1.35.0"),
            ("1.32.0", None, |_| (), "of Kubernetes 1.32.0"),
            ("1.34.0", Some(&[7; 4096]), |_| (), "not a database"),
            ("1.34.0", None, |bytes| bytes.truncate(bytes.len() - 3), "cannot restore backup.tar.gz"),
        ];
        for (kubernetes, datastore, spoil, cause) in cases {
            let (_folder, root) = scratch();
            boot(&root, kubernetes, datastore, spoil);
            let explanation = root.read("boot/hibernal-error.txt").unwrap();
            assert!(explanation.contains(cause), "{explanation}");
            assert!([CONFIG, DATABASE, DAEMON_DATA, STAGING].iter().all(|path| !root.path(path).exists()));
            assert!(root.path("boot").join(backup::FILE).exists());
        }
    }
}
