//! Taking over the configuration from the boot partition, once.
//!
//! Power may fail at any point. Storing the configuration is the one step that counts: before it the next boot
//! starts again, and after it the next boot finishes the cleaning up.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use hibernal_base::file::{persist, write_atomically};
use hibernal_config::{BUNDLES_DIR, Config, ERROR_FILE, FILE, Seed, backup, find};

use crate::root::{CONFIG, DAEMON_USER, SIDELOAD, TLS, files_in, make_folder, remove};
use crate::{Root, replacement};

/// Exists from just before the configuration is stored until the boot partition holds no secret.
const UNWIPED: &str = "var/lib/hibernal/device/unwiped";
const TOPIC: &str = "configuration";

/// Adopts the configuration in the folder `boot` unless the device has one. What a person must put right is said on
/// the console and in a file beside theirs, and is no error.
pub(crate) fn adopt(root: &Root, boot: &Path, now: SystemTime) -> Result<()> {
    if !root.path(CONFIG).try_exists()? {
        match find(boot).and_then(|found| found.map(|path| Config::read(&path)).transpose()) {
            Ok(Some(config)) => {
                if let Some(Err(error)) = backup_in(boot).map(|file| replacement::restore(root, &file, &config)) {
                    return explain(root, boot, &format!("not configured: cannot restore {}: {error:#}", backup::FILE));
                }
                store(root, boot, config, now)?;
            }
            Ok(None) => {
                let advice = format!("not configured: put {FILE} on the partition HIBERNAL, and restart");
                return root.notify(TOPIC, &advice);
            }
            Err(error) => {
                let cause = error.to_string().replace(&format!("{}/", boot.display()), "");
                return explain(root, boot, &format!("not configured: {cause}"));
            }
        }
    }
    if root.path(UNWIPED).exists() {
        wipe(boot)?;
        remove(&root.path(UNWIPED))?;
        rustix::fs::sync();
    }
    match find(boot) {
        Ok(None) => remove(&boot.join(ERROR_FILE)),
        _ => {
            explain(root, boot, &format!("{FILE} is ignored: the device is configured already; flash it to start anew"))
        }
    }
}

fn explain(root: &Root, boot: &Path, problem: &str) -> Result<()> {
    root.notify(TOPIC, problem)?;
    // With CRLF, for Notepad.
    Ok(write_atomically(&boot.join(ERROR_FILE), format!("{problem}\r\n").as_bytes())?)
}

fn store(root: &Root, boot: &Path, mut config: Config, now: SystemTime) -> Result<()> {
    if config.seed.is_none() {
        config.seed = Some(Seed::generate(&config.name, now)?);
    }
    seed_authorities(root, &config)?;
    let folder = first_bundles(root);
    make_folder(&folder)?;
    for bundle in bundles_in(&boot.join(BUNDLES_DIR)) {
        let (partial, copy) = (folder.join(".partial"), folder.join(bundle.file_name().expect("it was listed")));
        fs::copy(&bundle, &partial).with_context(|| format!("cannot copy {bundle:?} to the data partition"))?;
        root.give(DAEMON_USER, &partial)?;
        persist(&partial, &copy)?;
    }
    root.write(UNWIPED, "")?;
    root.write(CONFIG, &config.to_yaml())
}

pub(crate) fn seed_authorities(root: &Root, config: &Config) -> Result<()> {
    let mut files = config.seed.iter().flat_map(|seed| &seed.tls);
    files.try_for_each(|(path, text)| root.write(&format!("{TLS}/{path}"), text))
}

fn backup_in(boot: &Path) -> Option<PathBuf> {
    Some(boot.join(backup::FILE)).filter(|file| file.is_file())
}

/// Overwrites and deletes the configuration, and the bundles and the backup, which may hold Secrets.
fn wipe(boot: &Path) -> Result<()> {
    for path in find(boot)?.into_iter().chain(bundles_in(&boot.join(BUNDLES_DIR))).chain(backup_in(boot)) {
        let overwrite = || {
            let mut file = File::options().write(true).open(&path)?;
            io::copy(&mut io::repeat(0).take(file.metadata()?.len()), &mut file)?;
            file.sync_all()
        };
        overwrite().with_context(|| format!("cannot overwrite {path:?}"))?;
        remove(&path)?;
    }
    Ok(())
}

/// Deletes the first bundles that have a result, so that one that was later removed or replaced does not come back.
pub fn drop_finished_bundles(root: &Root) -> Result<()> {
    for bundle in bundles_in(&first_bundles(root)) {
        if bundle.with_added_extension("result").exists() {
            remove(&bundle)?;
        }
    }
    Ok(())
}

fn first_bundles(root: &Root) -> PathBuf {
    root.path(SIDELOAD).join("first-boot")
}

fn bundles_in(folder: &Path) -> Vec<PathBuf> {
    let is_bundle =
        |path: &PathBuf| path.is_file() && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("hib"));
    files_in(folder).into_iter().filter(is_bundle).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    fn boot(root: &Root) {
        let _ = fs::remove_dir_all(root.path("run"));
        make_folder(&root.path("boot")).unwrap();
        adopt(root, &root.path("boot"), SystemTime::now()).unwrap();
    }

    fn seeded(name: &str) -> Config {
        Config { seed: Some(Seed::generate(name, SystemTime::now()).unwrap()), ..Config::named(name) }
    }

    #[test]
    fn the_seed_moves_to_the_data_partition_and_its_bytes_are_overwritten() {
        let ((_folder, root), config) = (scratch(), seeded("shed"));
        root.write("boot/hibernal.yaml", &config.to_yaml()).unwrap();
        root.write("boot/bundles/SITE.HIB", "bundle").unwrap();
        root.write("boot/bundles/._SITE.HIB", "junk").unwrap();
        for (name, link) in [("hibernal.yaml", "blocks"), ("bundles/SITE.HIB", "more-blocks")] {
            fs::hard_link(root.path("boot").join(name), root.path(link)).unwrap();
        }
        boot(&root);

        assert_eq!(root.config().unwrap(), config);
        for (path, text) in &config.seed.as_ref().unwrap().tls {
            assert_eq!(&root.read(&format!("{TLS}/{path}")).unwrap(), text);
        }
        assert_eq!(root.read("blocks").unwrap(), "\0".repeat(config.to_yaml().len()));
        assert_eq!(root.read("more-blocks").unwrap(), "\0".repeat(6));
        assert_eq!(files_in(&root.path("boot")), [root.path("boot/bundles")]);
        assert_eq!(files_in(&first_bundles(&root)), [first_bundles(&root).join("SITE.HIB")]);
        assert_eq!(root.notices(), [""; 0]);
    }

    #[test]
    fn a_later_file_changes_nothing_and_is_kept() {
        let ((_folder, root), first, second) = (scratch(), seeded("shed"), seeded("other").to_yaml());
        root.write("boot/hibernal.yaml", &first.to_yaml()).unwrap();
        boot(&root);
        let authority = root.read(&format!("{TLS}/client-ca.crt")).unwrap();
        root.write("boot/hibernal.yaml", &second).unwrap();
        root.write("boot/bundles/late.hib", "bundle").unwrap();
        boot(&root);

        assert_eq!(root.config().unwrap(), first);
        assert_eq!(root.read(&format!("{TLS}/client-ca.crt")).unwrap(), authority);
        assert!(files_in(&first_bundles(&root)).is_empty());
        assert_eq!(root.read("boot/hibernal.yaml").unwrap(), second);
        assert!(root.read("boot/hibernal-error.txt").unwrap().contains("configured already"));
    }

    #[test]
    fn a_wrong_file_is_explained_and_a_mended_one_from_windows_is_adopted() {
        let (_folder, root) = scratch();
        boot(&root);
        assert!(root.notices()[0].starts_with("not configured: put hibernal.yaml"));

        root.write("boot/Hibernal.yaml.txt", "name: shed\nnetwrok: {}\n").unwrap();
        boot(&root);
        let explanation = root.read("boot/hibernal-error.txt").unwrap();
        assert!(explanation.contains("netwrok") && !explanation.contains("/boot/"), "{explanation}");
        assert_eq!(root.notices(), [explanation.trim_end()]);
        assert!(!root.path(CONFIG).exists() && root.path("boot/Hibernal.yaml.txt").exists());

        let utf16: Vec<_> = "\u{feff}name: shed\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        fs::write(root.path("boot/Hibernal.yaml.txt"), utf16).unwrap();
        boot(&root);
        assert!(root.config().unwrap().seed.unwrap().authority("client-ca").is_ok());
        assert!(files_in(&root.path("boot")).is_empty() && root.notices().is_empty());
    }

    #[test]
    fn a_power_cut_before_the_wipe_leaves_no_secret_behind() {
        let ((_folder, root), config) = (scratch(), seeded("shed"));
        root.write("boot/hibernal.yaml", &config.to_yaml()).unwrap();
        store(&root, &root.path("boot"), config.clone(), SystemTime::now()).unwrap();
        boot(&root);
        assert_eq!(root.config().unwrap(), config);
        assert!(files_in(&root.path("boot")).is_empty() && root.notices().is_empty());
    }

    #[test]
    fn a_first_bundle_stays_until_it_has_a_result() {
        let (_folder, root) = scratch();
        for name in ["done.hib", "done.hib.result", "waiting.hib"] {
            root.write(&format!("{SIDELOAD}/first-boot/{name}"), "").unwrap();
        }
        drop_finished_bundles(&root).unwrap();
        assert_eq!(bundles_in(&first_bundles(&root)), [first_bundles(&root).join("waiting.hib")]);
    }
}
