//! The container images that k3s brings. It would import them at every start, and never deletes those of older releases.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};

use crate::Root;
use crate::root::{RELEASE, flush, remove};

const ARCHIVE: &str = "/usr/share/k3s/images.tar.zst";
const LINK: &str = "var/lib/rancher/k3s/agent/images/k3s.tar.zst";
/// If this exists, k3s notes its imports in it and does not repeat them.
const CACHE: &str = "var/lib/rancher/k3s/agent/images/.cache.json";
/// Says whose images are whole on the disk.
const FLUSHED: &str = "var/lib/hibernal/device/images-flushed";
/// The digests of the images that k3s has imported, one a line.
const IMPORTED: &str = "var/lib/hibernal/device/images-imported";
/// On the images of the archives that k3s found at its last start.
const PINNED: &str = "io.cattle.k3s.pinned=pinned";

fn are_flushed(root: &Root) -> Result<bool> {
    Ok(root.read(FLUSHED).ok() == Some(root.read(RELEASE)?))
}

/// Has k3s import the images, unless this system's are known to be whole.
pub(super) fn offer(root: &Root) -> Result<()> {
    if !are_flushed(root)? || !root.path(CACHE).exists() {
        remove(&root.path(FLUSHED))?;
        root.write(CACHE, "")?;
        remove(&root.path(LINK))?;
        symlink(ARCHIVE, root.path(LINK)).context("cannot offer k3s its images")?;
    }
    Ok(())
}

/// Run once the Node is Ready, and so after the import, in a system that is there to stay.
pub(super) fn settle(root: &Root) -> Result<()> {
    settle_with(root, super::ctr)
}

/// Each image's name, its digest and its whole row, which ends in its labels, in what `ctr images list` prints.
pub(super) fn rows(listing: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    listing.lines().skip(1).filter_map(|row| Some((row.split(' ').next()?, row.split_whitespace().nth(2)?, row)))
}

fn settle_with(root: &Root, mut ctr: impl FnMut(&[&str]) -> Result<String>) -> Result<()> {
    if are_flushed(root)? {
        return Ok(());
    }
    let (listing, containers) = (ctr(&["images", "list"])?, ctr(&["containers", "list"])?);
    let is_used = |name| containers.split_whitespace().any(|word| word == name);
    let images = || rows(&listing);
    let imported = root.read(IMPORTED).unwrap_or_default();
    let was_imported = |digest| imported.lines().any(|line| line == digest);
    let kept = images().filter(|&(name, digest, row)| row.contains(PINNED) || (was_imported(digest) && is_used(name)));
    let kept: BTreeSet<_> = kept.map(|(_, digest, _)| digest).collect();
    let old: Vec<_> =
        images().filter(|(_, it, _)| was_imported(it) && !kept.contains(it)).map(|(name, ..)| name).collect();
    if !old.is_empty() {
        ctr(&[&["images", "remove", "--sync"], &old[..]].concat())?;
    }
    root.write(IMPORTED, &Vec::from_iter(kept).join("\n"))?;
    flush(root)?;
    root.write(FLUSHED, &root.read(RELEASE)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::scratch;

    /// Starts `release` and lets it settle among these images. Gives what it removes.
    fn settle_among(root: &Root, release: &str, images: &[(&str, &str, bool)], running: &str) -> Vec<String> {
        root.write(RELEASE, release).unwrap();
        offer(root).unwrap();
        let row = |&(name, digest, pinned)| {
            format!("{name}  type {digest} 1.0 MiB linux {}\n", if pinned { PINNED } else { "-" })
        };
        let mut removed = Vec::new();
        let ctr = |arguments: &[&str]| {
            removed.extend(arguments.iter().skip(3).map(|&name| name.to_owned()));
            let rows =
                if arguments[0] == "images" { images.iter().map(row).collect() } else { format!("id {running} runc") };
            Ok(format!("HEADING\n{rows}"))
        };
        settle_with(root, ctr).unwrap();
        removed
    }

    #[test]
    fn an_import_is_repeated_only_after_a_power_cut_during_it_or_an_update() {
        let (_folder, root) = scratch();
        let is_repeated = |release| {
            root.write(RELEASE, release).and(root.write(CACHE, "{}")).unwrap();
            offer(&root).unwrap();
            root.read(CACHE).unwrap().is_empty()
        };
        assert!(is_repeated("a") && is_repeated("a"));
        settle_among(&root, "a", &[], "");
        assert_eq!(["a", "b", "a"].map(is_repeated), [false, true, true]);
    }

    #[test]
    fn an_older_releases_images_go_with_their_aliases_unless_they_are_in_use() {
        let (_folder, root) = scratch();
        let first = [("dns:1", "d1", true), ("shell:1", "s1", true), ("pause", "p", true), ("own", "o", false)];
        assert_eq!(settle_among(&root, "a", &first, ""), [""; 0]);
        let old = [("dns:1", "d1", false), ("sha256:1", "d1", false), ("shell:1", "s1", false)];
        let second = [&old[..], &[("dns:2", "d2", true), ("sha256:p", "p", false)], &first[2..]].concat();
        assert_eq!(settle_among(&root, "b", &second, "shell:1"), ["dns:1", "sha256:1"]);
        assert_eq!(settle_among(&root, "c", &second[2..], ""), ["shell:1"]);
    }
}
