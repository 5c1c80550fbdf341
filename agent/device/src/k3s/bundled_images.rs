//! The container images that bundles bring. A device with no network could never get them again.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::ctr;
use super::images::rows;
use crate::Root;
use crate::root::flush;

/// Exists once any has been imported.
const MARK: &str = "var/lib/hibernal/device/images-bundled";
const BUNDLED: &str = "hibernal.dev/bundled=true";
/// The kubelet deletes no image that has this, even when the disk is full.
const PINNED: &str = "io.cri-containerd.pinned=pinned";
/// A stick's bundle may be read before containerd has started.
const PATIENCE: Duration = Duration::from_secs(600);

pub(crate) fn import(root: &Root, file: &Path, names: &[String]) -> Result<()> {
    ensure!(file.is_absolute() && file.is_file(), "{file:?} is not a file");
    let began = Instant::now();
    while let Err(error) = ctr(&["version"]) {
        ensure!(began.elapsed() < PATIENCE, "containerd does not answer: {error:#}");
        std::thread::sleep(Duration::from_secs(5));
    }
    root.write(MARK, "")?;
    ctr(&["images", "import", &file.to_string_lossy()])?;
    for name in names {
        ensure!(!name.starts_with('-'), "{name:?} is not an image's name");
        ctr(&["images", "label", name, PINNED, BUNDLED]).with_context(|| format!("containerd has no {name}"))?;
    }
    flush(root)
}

/// Deletes those that have none of these `names`.
pub(crate) fn keep(root: &Root, names: &BTreeSet<String>) -> Result<()> {
    if root.path(MARK).exists() {
        let listing = ctr(&["images", "list"])?;
        let unneeded = unneeded(&listing, names);
        if !unneeded.is_empty() {
            ctr(&[&["images", "remove"], &unneeded[..]].concat())?;
        }
    }
    Ok(())
}

/// containerd also knows each image by its id, and keeps its layers for as long as that entry.
fn unneeded<'a>(listing: &'a str, kept: &BTreeSet<String>) -> Vec<&'a str> {
    let is_id = |name: &str| name.starts_with("sha256:");
    let is_dropped = |name: &str, row: &str| row.contains(BUNDLED) && !is_id(name) && !kept.contains(name);
    let goes_whole = |digest| {
        let named = || rows(listing).filter(|&(name, other, _)| other == digest && !is_id(name));
        named().next().is_some() && named().all(|(name, _, row)| is_dropped(name, row))
    };
    rows(listing).filter(|&(name, digest, row)| is_dropped(name, row) || goes_whole(digest)).map(|row| row.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_bundle_and_nobody_else_has_goes() {
        let listing = format!(
            "REF TYPE DIGEST LABELS\nweb:1 t one {BUNDLED}\nsha256:a t one -\nweb:2 t two {BUNDLED}\nsha256:b t two -\n\
             db:1 t three {BUNDLED}\npulled:1 t three -\nsha256:c t three -\nsha256:d t four -"
        );
        assert_eq!(unneeded(&listing, &["web:2".into()].into()), ["web:1", "sha256:a", "db:1"]);
    }
}
