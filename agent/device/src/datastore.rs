//! A single server's SQLite datastore, which a power cut can damage on a disk that lies about its writes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use hibernal_base::file::persist;
use hibernal_config::Role;

use crate::root::{make_folder, remove};
use crate::{Root, tool};

const FOLDER: &str = "var/lib/rancher/k3s/server/db";
const BACKUP: &str = "var/lib/hibernal/device/state.db";
/// The database comes last: a journal that outlived it would be replayed into the next one.
const FILES: [&str; 3] = ["state.db-wal", "state.db-shm", "state.db"];
/// What k3s keeps about one disk and its keys. It refuses to start, or refuses nodes, if these are another's, and it
/// makes them again if they are missing.
const BOUND_TO_THE_DISK: [&str; 4] = [
    "/bootstrap/*",
    "/registry/secrets/kube-system/k3s-serving",
    "/registry/secrets/kube-system/*.node-password.k3s",
    "/registry/configmaps/kube-system/extension-apiserver-authentication",
];

/// Where kine is to keep its data. These are its defaults but for `_synchronous`: with `NORMAL` it acknowledges writes
/// that a power cut then loses.
pub(crate) fn endpoint() -> String {
    let options = "_journal_mode=WAL&_busy_timeout=30000&_synchronous=FULL&_txlock=immediate&_stmt_cache_size=20";
    format!("sqlite:///{FOLDER}/state.db?{options}&cache=shared")
}

/// Run before each start of the control plane.
pub(crate) fn prepare(root: &Root) -> Result<()> {
    if check(root)? {
        // If it is running, it has seen changes that are now undone, and has bundles to install again.
        let restart = tool::systemctl(&["--no-block", "try-restart", crate::daemon::UNIT]);
        restart.map(drop).unwrap_or_else(|error| eprintln!("{error:#}"));
    }
    Ok(())
}

/// Sets a damaged datastore aside, and puts the last backup in its place. Returns whether it did.
fn check(root: &Root) -> Result<bool> {
    let (folder, backup) = (root.path(FOLDER), root.path(BACKUP));
    make_folder(&folder)?;
    let database = folder.join("state.db");
    let damage = match fs::metadata(&database) {
        Ok(file) if file.len() > 0 => damage(&database)?,
        _ => backup.exists().then(|| "it is empty".into()),
    };
    let Some(damage) = damage else { return Ok(false) };
    let kept = set_aside(&folder, "damaged")?;
    let outcome = if backup.exists() && self::damage(&backup)?.is_none() {
        copy(&backup, &database)?;
        format!("the backup of {:.0} is restored", jiff::Timestamp::try_from(backup.metadata()?.modified()?)?)
    } else {
        "there is no backup, so the cluster starts empty".into()
    };
    root.notify("datastore", &format!("the datastore was damaged ({damage}) and is kept in {kept:?}; {outcome}"))?;
    Ok(true)
}

/// Run at any time. A damaged datastore never replaces the backup.
pub fn back_up(root: &Root) -> Result<()> {
    snapshot(root, &root.path(BACKUP))
}

/// Makes a new backup, and opens it.
pub(crate) fn export(root: &Root) -> Result<File> {
    match root.config()?.role {
        Role::Single => back_up(root)?,
        Role::Server => bail!("its datastore is etcd, of which the other servers and k3s's snapshots are the copies"),
        Role::Agent => bail!("an agent has no datastore; name its server"),
    }
    File::open(root.path(BACKUP)).context("cannot open the datastore's backup")
}

/// Replaces the file `to` with a checked copy of the datastore, which may be in use.
pub(crate) fn snapshot(root: &Root, to: &Path) -> Result<()> {
    let folder = to.parent().expect("a file is in a folder");
    let partial = folder.join("state.db.partial");
    make_folder(folder)?;
    let lock = File::open(folder).with_context(|| format!("cannot open {folder:?}"))?;
    lock.lock().context("cannot wait for another backup")?;
    remove(&partial)?;
    let copy = || {
        // Reading the table keeps an emptied datastore from passing for a sound one.
        let statements = "SELECT count(*) FROM kine; VACUUM INTO 'state.db.partial'";
        tool::run(sqlite(&root.path(FOLDER).join("state.db"), statements).current_dir(folder))?;
        require_sound(&partial)?;
        anyhow::Ok(persist(&partial, to)?)
    };
    let outcome = copy().context("cannot back up the datastore");
    remove(&partial).and(outcome)
}

/// Run while the datastore is closed. Puts a copy of `from` in its place, and in that of its backup, which may be of
/// a later Kubernetes. What was there stays in `replaced`.
pub(crate) fn restore(root: &Root, from: &Path) -> Result<()> {
    require_sound(from)?;
    // First, so that after a power cut `check` finishes the work.
    copy(from, &root.path(BACKUP))?;
    set_aside(&root.path(FOLDER), "replaced")?;
    copy(from, &root.path(FOLDER).join("state.db"))
}

/// Restores another disk's datastore from `file`, which it changes.
pub(crate) fn adopt(root: &Root, file: &Path) -> Result<()> {
    require_sound(file)?;
    let bound = BOUND_TO_THE_DISK.map(|pattern| format!("name GLOB '{pattern}'")).join(" OR ");
    tool::run(&mut sqlite(file, &format!("PRAGMA secure_delete=ON; DELETE FROM kine WHERE {bound}")))?;
    restore(root, file)
}

fn require_sound(database: &Path) -> Result<()> {
    // SQLite would make a missing file, and finds nothing wrong with an empty one.
    ensure!(database.metadata().is_ok_and(|file| file.len() > 0), "{database:?} is missing or empty");
    damage(database)?.map_or(Ok(()), |damage| bail!("the datastore is damaged ({damage})"))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let partial = to.with_added_extension("partial");
    make_folder(to.parent().expect("a file is in a folder"))?;
    fs::copy(from, &partial).with_context(|| format!("cannot copy {from:?} to {partial:?}"))?;
    Ok(persist(&partial, to)?)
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

/// Moves the database's files into the folder `name`. What was there stays for one more turn, as `name.old`.
fn set_aside(folder: &Path, name: &str) -> Result<PathBuf> {
    let (kept, older) = (folder.join(name), folder.join(format!("{name}.old")));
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
        let kept = set_aside(&root.path(FOLDER), "damaged").unwrap();
        check(&root).unwrap();
        assert_eq!(query(&root, "SELECT count(*) FROM kine"), "500");
        assert_eq!(fs::read(kept.join("state.db")).unwrap(), b"rubbish");
    }

    #[test]
    fn a_restored_snapshot_is_also_what_later_damage_leads_back_to() {
        let (_folder, root) = scratch();
        let (database, older) = (populate(&root), root.path("older/state.db"));
        snapshot(&root, &older).unwrap();
        query(&root, "DELETE FROM kine");
        back_up(&root).unwrap();
        assert!(restore(&root, &root.path("older/none.db")).is_err());
        restore(&root, &older).unwrap();
        assert_eq!(query(&root, "SELECT count(*) FROM kine"), "501");
        fs::write(database, "").unwrap();
        assert!(check(&root).unwrap());
        assert_eq!(query(&root, "SELECT count(*) FROM kine"), "501");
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
