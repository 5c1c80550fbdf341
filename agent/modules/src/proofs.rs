//! What shows another node that compiled code came in a signed bundle.
//!
//! ```text
//! <data-dir>/proofs/<sha256>   a bundle file, cut off after its signature
//! ```

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use hibernal_base::Digest;
use hibernal_base::file::write_atomically;
use hibernal_bundle::{Blob, Error, Index, Store, Trust, limits, read_index};

pub(crate) const FOLDER: &str = "proofs";
/// No bundle's signature lies further in.
pub(crate) const LARGEST: u64 = 4 * limits::INDEX;

/// Each proof's path and bytes, and its index if that is signed by a trusted key.
pub(crate) fn all(data_dir: &Path, trust: &Trust) -> impl Iterator<Item = (PathBuf, Blob, Option<Index>)> {
    fs::read_dir(data_dir.join(FOLDER)).into_iter().flatten().flatten().filter_map(|entry| {
        let bytes = fs::read(entry.path()).ok()?;
        let blob = Blob { digest: Digest::of(&bytes), size: bytes.len() as u64 };
        Some((entry.path(), blob, read_index(&bytes[..], trust).ok()))
    })
}

/// Keeps the proof of a verified bundle's code, and drops those whose modules are gone.
pub(crate) fn keep(data_dir: &Path, trust: &Trust, store: &Store, bundle: &Path) -> Result<(), Error> {
    for (path, _, index) in all(data_dir, trust) {
        if !index.is_some_and(|index| index.code.iter().any(|code| store.contains(code.module))) {
            let _ = fs::remove_file(path);
        }
    }
    let mut head = Vec::new();
    hibernal_bundle::open_file(bundle)?.take(LARGEST).read_to_end(&mut head).map_err(Error::Read)?;
    let mut cuts = (10..=LARGEST.ilog2()).map(|bits| &head[..head.len().min(1 << bits)]);
    let proof = cuts.find(|cut| read_index(*cut, trust).is_ok()).ok_or(Error::Truncated)?;
    let (folder, name) = (data_dir.join(FOLDER), Digest::of(proof).hex());
    fs::create_dir_all(&folder).map_err(Error::file("create", &folder))?;
    if folder.join(&name).exists() { Ok(()) } else { Ok(write_atomically(&folder.join(name), proof)?) }
}
