//! The programs that k3s unpacks into its `data` folder. It neither flushes nor checks them, and deletes no old ones.

use std::fs;

use anyhow::{Context, Result};

use crate::Root;
use crate::root::{RELEASE, files_in, flush, remove};

const FOLDER: &str = "var/lib/rancher/k3s/data";
/// Says whose programs are whole on the disk.
const FLUSHED: &str = "var/lib/rancher/k3s/data/.flushed";
/// Users put plugins of their own here. k3s renews its links there only when it unpacks.
const KEPT: &str = "cni";

/// Unless the folder is known to be whole and this system's, empties it and has k3s `extract` into it.
///
/// That can happen only before the first start of a boot, so no container's shim is using what is deleted.
pub(super) fn unpack(root: &Root, extract: impl FnOnce() -> Result<()>) -> Result<()> {
    // A system that keeps no such mark may have run in between, and then has moved the link.
    let state =
        || anyhow::Ok(format!("{}{:?}", root.read(RELEASE)?, root.path(FOLDER).join("current").read_link().ok()));
    if root.read(FLUSHED).ok() == Some(state()?) {
        return Ok(());
    }
    remove(&root.path(FLUSHED))?;
    for path in files_in(&root.path(FOLDER)).iter().filter(|path| !path.ends_with(KEPT)) {
        fs::remove_dir_all(path)
            .or_else(|_| fs::remove_file(path))
            .with_context(|| format!("cannot delete {path:?}"))?;
    }
    extract()?;
    flush(root)?;
    root.write(FLUSHED, &state()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    /// As k3s does it: a folder that exists is taken to be whole.
    fn extract(root: &Root, hash: &str) -> Result<()> {
        let (folder, current) = (root.path(FOLDER).join(hash), root.path(FOLDER).join("current"));
        if !folder.exists() {
            root.write(&format!("{FOLDER}/{hash}/bin/k3s"), "whole")?;
            remove(&current)?;
            std::os::unix::fs::symlink(folder, current)?;
        }
        Ok(())
    }

    fn start(root: &Root, hash: &str) -> Vec<String> {
        root.write(RELEASE, hash).unwrap();
        unpack(root, || extract(root, hash)).unwrap();
        assert_eq!(root.read(&format!("{FOLDER}/current/bin/k3s")).unwrap(), "whole");
        assert!(root.path(FOLDER).join("current").read_link().unwrap().ends_with(hash));
        files_in(&root.path(FOLDER)).iter().map(|path| path.file_name().unwrap().display().to_string()).collect()
    }

    #[test]
    fn programs_that_a_power_cut_emptied_are_unpacked_again_and_whole_ones_are_not() {
        let (_folder, root) = scratch();
        extract(&root, "a").unwrap();
        root.write(&format!("{FOLDER}/a/bin/k3s"), "").unwrap();
        start(&root, "a");
        unpack(&root, || panic!("they are whole")).unwrap();
    }

    #[test]
    fn only_this_systems_programs_stay_after_an_update_or_a_rollback() {
        let (_folder, root) = scratch();
        root.write(&format!("{FOLDER}/cni/multus"), "").unwrap();
        for hash in ["a", "b", "a"] {
            assert_eq!(start(&root, hash), [hash, "cni", "current"]);
        }
        extract(&root, "unmarked").unwrap();
        assert_eq!(start(&root, "a"), ["a", "cni", "current"]);
    }
}
