//! Bundles and OS updates in a folder, such as a mounted USB stick.
//!
//! The folder is polled, because inotify says nothing when a file system is mounted over what it watches.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hibernal_api::manage::Outcome;
use hibernal_base::file::{FileError, write_atomically};
use hibernal_bundle::os::{EXTENSION, Release};
use hibernal_bundle::{Trust, read_index};
use hibernal_modules::disk::blocking;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::admission::Retry;
use crate::record::Route;
use crate::{Installer, OsUpdates};

const IDLE_POLL: Duration = Duration::from_secs(2);
/// How long a file must keep its size and time before it counts as copied.
const STILL: Duration = Duration::from_secs(1);
/// A stick may be mounted this late after a boot. Taking it for newly plugged in would try a failed system for ever.
const MOUNTING: Duration = Duration::from_secs(120);
/// How many entries of one folder are looked at.
const ENTRIES: usize = 2000;
/// How many folders inside the sideload folder are looked into.
const SUBFOLDERS: usize = 32;
/// In the data directory, for the appliance's console: a stick may be read-only.
const LAST_RESULT: &str = "last-sideload.json";

/// Bundle files, each with its size and time.
type Listing = HashMap<PathBuf, (u64, Option<SystemTime>)>;

/// Installs what appears in `folder`, for ever.
pub async fn watch_folder(
    folder: PathBuf,
    data_dir: PathBuf,
    trust: Trust,
    installer: Arc<Installer>,
    os: Arc<OsUpdates>,
) {
    let look = || {
        let folder = folder.clone();
        blocking(move || list(&folder))
    };
    let mut previous = look().await;
    let (mut handled, began) = (Listing::new(), Instant::now());
    // A stick that stayed in over a restart is not a request to try a failed bundle again. Plugging it in is.
    let mut since_start = previous.clone();
    loop {
        sleep(if previous == handled { IDLE_POLL } else { STILL }).await;
        let now = look().await;
        handled.retain(|path, stamp| now.get(path) == Some(stamp));
        since_start.retain(|path, stamp| now.get(path) == Some(stamp));
        let copied =
            now.iter().filter(|(path, stamp)| previous.get(*path) == Some(stamp) && !handled.contains_key(*path));
        let (mut due, trust): (Vec<_>, _) = (copied.map(|(path, _)| path.clone()).collect(), trust.clone());
        if !due.is_empty() {
            due = blocking(move || {
                // By name and then version, so that several versions on one stick are no replays. An OS update
                // comes last, because a bundle may bring the code that it needs.
                due.sort_by_cached_key(|path| {
                    let system = is_system(path).then(|| Release::of_update(path).ok().map(|it| it.version));
                    let index = hibernal_bundle::open_file(path).and_then(|file| read_index(file, &trust)).ok();
                    (system, index.map(|index| (index.name, index.version)), path.clone())
                });
                due
            })
            .await;
        }
        for path in due {
            // It would only be refused, so it waits for the verdict on the system before it.
            if is_system(&path) && os.report().is_ok_and(|report| report.trial.is_some()) {
                continue;
            }
            let stayed = since_start.contains_key(&path) || (is_system(&path) && began.elapsed() < MOUNTING);
            sideload(&path, &data_dir, &installer, &os, if stayed { Retry::No } else { Retry::Yes }).await;
            handled.insert(path.clone(), now[&path]);
        }
        previous = now;
    }
}

async fn sideload(path: &Path, data_dir: &Path, installer: &Installer, os: &OsUpdates, retry: Retry) {
    let device = installer.history.node().to_owned();
    // The first is the newest of any device. The second stays when the stick goes on to the next.
    let results = ["result".to_owned(), format!("{device}.result")].map(|end| path.with_added_extension(end));
    let stale = results.clone();
    // An outcome from another device or another try must not pass for this one's.
    blocking(move || stale.iter().for_each(|path| drop(fs::remove_file(path)))).await;
    let label = format!("{:?}", path.file_name().unwrap_or_default());
    let outcome = match is_system(path) {
        true => os.install(path, false, matches!(retry, Retry::Yes)).await,
        false => installer.install(path, &label, Route::Sideload, retry).await,
    };
    let (bundle, last) = (path.to_owned(), data_dir.join(LAST_RESULT));
    let report = Report { outcome, device, time: format!("{:.0}", jiff::Timestamp::now()) };
    blocking(move || {
        // If the stick is gone, the folder under its mount point is no place for the result.
        for path in [&last].into_iter().chain(results.iter().rev().filter(|_| bundle.exists())) {
            write_result(path, &report).unwrap_or_else(|error| tracing::info!("{:?}", error.to_string()));
        }
    })
    .await;
}

/// What a result file holds. The time is by the device's clock.
#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    outcome: Outcome,
    device: String,
    time: String,
}

fn write_result(path: &Path, outcome: &impl Serialize) -> Result<(), FileError> {
    write_atomically(
        path,
        &[serde_json::to_vec_pretty(outcome).expect("an outcome serializes"), vec![b'\n']].concat(),
    )?;
    // The technician reads it as another user. FAT has no permissions to set, and needs none.
    drop(fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o644)));
    Ok(())
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case(extension))
}

fn is_system(path: &Path) -> bool {
    has_extension(path, EXTENSION)
}

/// The `.hib` and `.raucb` files in `folder` and in the folders directly inside it. Links are not followed.
fn list(folder: &Path) -> Listing {
    // Hidden names include the `._*` files that macOS leaves beside each file, and its trash.
    let visible = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().take(ENTRIES).flatten();
        entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
    };
    let (folders, files): (Vec<_>, Vec<_>) =
        visible(folder).partition(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let deeper = folders.iter().take(SUBFOLDERS).flat_map(|folder| visible(&folder.path()));
    let bundles = files.into_iter().chain(deeper).filter_map(|entry| {
        let path = Some(entry.path()).filter(|path| has_extension(path, "hib") || is_system(path))?;
        let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((path, (metadata.len(), metadata.modified().ok())))
    });
    bundles.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bundles_are_found_however_a_workstation_wrote_the_stick() {
        let stick = tempfile::tempdir().unwrap();
        let found = ["SITE.HIB", "a b.hib", "sda1/OS.RAUCB", "sda1/site.hib"];
        for name in
            found.iter().chain(&["._a b.hib", "a b.hib.result", ".Trashes/old.hib", "sda1/old/deep.hib", "x.hib/y"])
        {
            let path = stick.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        std::os::unix::fs::symlink("SITE.HIB", stick.path().join("link.hib")).unwrap();
        let mut paths: Vec<_> = list(stick.path()).into_keys().collect();
        paths.sort();
        assert_eq!(paths, found.map(|name| stick.path().join(name)));
        assert!(list(&stick.path().join("not mounted")).is_empty());
    }

    #[test]
    fn a_result_replaces_a_link_and_not_its_target() {
        let stick = tempfile::tempdir().unwrap();
        let (target, result) = (stick.path().join("target"), stick.path().join("a.hib.result"));
        fs::write(&target, "precious").unwrap();
        std::os::unix::fs::symlink(&target, &result).unwrap();
        write_result(&result, &Outcome::new(false, "a\x1b[2Jb", None)).unwrap();
        assert_eq!(fs::read_to_string(target).unwrap(), "precious");
        assert_eq!(fs::read_to_string(result).unwrap(), "{\n  \"ok\": false,\n  \"reason\": \"a [2Jb\"\n}\n");
    }
}
