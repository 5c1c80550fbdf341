//! A single server's SQLite datastore, which a power cut can damage on a disk that lies about its writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use hibernal_bundle::persist;

use crate::root::{make_folder, remove};
use crate::{Root, tool};

const FOLDER: &str = "var/lib/rancher/k3s/server/db";
const BACKUP: &str = "var/lib/hibernal/device/state.db";
/// The database comes last: a journal that outlived it would be replayed into the next one.
const FILES: [&str; 3] = ["state.db-wal", "state.db-shm", "state.db"];

/// Run while the datastore is closed. Sets a damaged one aside, and puts the last backup in its place.
pub fn check(root: &Root) -> Result<()> {
    let (folder, backup) = (root.path(FOLDER), root.path(BACKUP));
    let database = folder.join("state.db");
    let damage = match fs::metadata(&database) {
        Ok(file) if file.len() > 0 => damage(&database)?,
        _ => backup.exists().then(|| "it is empty".into()),
    };
    let Some(damage) = damage else { return Ok(()) };
    let kept = set_aside(&folder)?;
    let outcome = if backup.exists() && self::damage(&backup)?.is_none() {
        let partial = folder.join("state.db.partial");
        fs::copy(&backup, &partial).context("cannot restore the datastore's backup")?;
        persist(&partial, &database)?;
        format!("the backup of {:.0} is restored", jiff::Timestamp::try_from(backup.metadata()?.modified()?)?)
    } else {
        "there is no backup, so the cluster starts empty".into()
    };
    root.notify("datastore", &format!("the datastore was damaged ({damage}) and is kept in {kept:?}; {outcome}"))
}

/// Run at any time. A damaged datastore never replaces the backup.
pub fn back_up(root: &Root) -> Result<()> {
    let (backup, partial) = (root.path(BACKUP), root.path(BACKUP).with_added_extension("partial"));
    let folder = backup.parent().expect("a file is in a folder");
    make_folder(folder)?;
    remove(&partial)?;
    let copy = || {
        // Reading the table keeps an emptied datastore from passing for a sound one.
        let statements = "SELECT count(*) FROM kine; VACUUM INTO 'state.db.partial'";
        tool::run(sqlite(&root.path(FOLDER).join("state.db"), statements).current_dir(folder))?;
        match damage(&partial)? {
            None => Ok(persist(&partial, &backup)?),
            Some(damage) => bail!("it is damaged ({damage})"),
        }
    };
    let outcome = copy().context("cannot back up the datastore");
    remove(&partial).and(outcome)
}

fn sqlite(database: &Path, statement: &str) -> Command {
    let mut command = Command::new("sqlite3");
    command.args(["-batch", "-init", "/dev/null", "-cmd", ".timeout 60000"]).arg(database).arg(statement);
    command
}

/// What is wrong with a database, if anything. Being unable to look, as on a full disk, is an error and not damage.
fn damage(database: &Path) -> Result<Option<String>> {
    const SIGNS: [&str; 2] = ["malformed", "not a database"];
    match tool::run(&mut sqlite(database, "PRAGMA integrity_check(1)")) {
        Ok(verdict) if verdict == "ok" => Ok(None),
        Ok(verdict) => Ok(verdict.lines().last().map(Into::into)),
        Err(error) => match SIGNS.into_iter().find(|sign| error.to_string().contains(sign)) {
            Some(sign) => Ok(Some(sign.into())),
            None => Err(error.context(format!("cannot check {database:?}"))),
        },
    }
}

/// Moves the database's files into `damaged`. What was there stays for one more turn, as `damaged.old`.
fn set_aside(folder: &Path) -> Result<PathBuf> {
    let (kept, older) = (folder.join("damaged"), folder.join("damaged.old"));
    if kept.join("state.db").exists() && folder.join("state.db").exists() {
        let _ = fs::remove_dir_all(&older);
        fs::rename(&kept, &older).with_context(|| format!("cannot rename {kept:?}"))?;
    }
    make_folder(&kept)?;
    for name in FILES.into_iter().filter(|name| folder.join(name).exists()) {
        persist(&folder.join(name), &kept.join(name))?;
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    fn query(root: &Root, statement: &str) -> String {
        tool::run(&mut sqlite(&root.path(FOLDER).join("state.db"), statement)).unwrap()
    }

    /// Writes 500 rows, backs them up, and writes one more.
    fn populate(root: &Root) -> PathBuf {
        make_folder(&root.path(FOLDER)).unwrap();
        query(root, "PRAGMA journal_mode=WAL; CREATE TABLE kine AS SELECT randomblob(99) FROM generate_series(1, 500)");
        back_up(root).unwrap();
        query(root, "INSERT INTO kine VALUES (1)");
        root.path(FOLDER).join("state.db")
    }

    #[test]
    fn a_sound_or_new_datastore_is_left_alone() {
        let (_folder, root) = scratch();
        check(&root).unwrap();
        populate(&root);
        check(&root).unwrap();
        assert_eq!(query(&root, "SELECT count(*) FROM kine"), "501");
        assert!(root.notices().is_empty());
    }

    #[test]
    fn each_kind_of_damage_is_kept_and_the_backup_restored() {
        let kinds: [fn(&mut Vec<u8>); 4] =
            [|file| file[..100].fill(7), |file| file[8192..16384].fill(0), |file| file.truncate(20_000), Vec::clear];
        for spoil in kinds {
            let (_folder, root) = scratch();
            let database = populate(&root);
            let mut bytes = fs::read(&database).unwrap();
            spoil(&mut bytes);
            fs::write(&database, &bytes).unwrap();
            assert!(back_up(&root).is_err());
            check(&root).unwrap();
            assert_eq!(query(&root, "SELECT count(*) FROM kine"), "500");
            assert_eq!(fs::read(root.path(FOLDER).join("damaged/state.db")).unwrap(), bytes);
            assert!(root.notices()[0].ends_with("is restored"), "{:?}", root.notices());
        }
    }

    #[test]
    fn an_interrupted_restore_is_finished_and_the_damaged_copy_stays() {
        let (_folder, root) = scratch();
        fs::write(populate(&root), "rubbish").unwrap();
        let kept = set_aside(&root.path(FOLDER)).unwrap();
        check(&root).unwrap();
        assert_eq!(query(&root, "SELECT count(*) FROM kine"), "500");
        assert_eq!(fs::read(kept.join("state.db")).unwrap(), b"rubbish");
    }

    #[test]
    fn without_a_backup_the_cluster_starts_empty_and_says_so() {
        let (_folder, root) = scratch();
        root.write(&format!("{FOLDER}/state.db"), &"rubbish".repeat(999)).unwrap();
        check(&root).unwrap();
        assert!(!root.path(FOLDER).join("state.db").exists());
        assert!(root.notices()[0].ends_with("starts empty"));
    }
}
