//! The host's files that every guest sees: its certificate authorities and its time zones.
//!
//! They are read when a guest opens them, and held once for as long as any guest has them open.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{env, fs};

use bytes::Bytes;
use parking_lot::Mutex;

use super::tree::inside;

/// Where a guest finds the certificate authorities.
pub const AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The same on the host and in a guest.
const ZONES: &str = "/usr/share/zoneinfo";
/// Where Linux distributions keep the authorities.
const HOST_AUTHORITIES: [&str; 4] =
    [AUTHORITIES, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
const MAX_FILE_BYTES: u64 = 4 << 20;

static OPEN: Mutex<BTreeMap<PathBuf, Weak<Vec<u8>>>> = Mutex::new(BTreeMap::new());

struct Held(Arc<Vec<u8>>);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The host's file or folder behind a guest's `path`.
fn locate(path: &str) -> Option<PathBuf> {
    if path == &AUTHORITIES[1..] {
        let chosen = env::var_os("SSL_CERT_FILE").map(PathBuf::from);
        return chosen.into_iter().chain(HOST_AUTHORITIES.map(PathBuf::from)).find(|file| file.is_file());
    }
    let zone = if path == &ZONES[1..] { "" } else { inside(&ZONES[1..], path)? };
    // A link may lead to another zone, and nowhere else.
    let zones = Path::new(ZONES).canonicalize().ok()?;
    zones.join(zone).canonicalize().ok().filter(|found| found.starts_with(&zones))
}

/// The paths from `folder` to those of these files that lie below it, and whether each ends at a folder.
pub(super) fn below(folder: &str) -> Vec<(String, bool)> {
    if let Some(found) = locate(folder) {
        let entries = fs::read_dir(found).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        return names.filter_map(|name| locate(&format!("{folder}/{name}")).map(|at| (name, at.is_dir()))).collect();
    }
    let tops = [(&AUTHORITIES[1..], false), (&ZONES[1..], true)].into_iter();
    tops.filter_map(|(top, is_folder)| {
        let rest = inside(folder, top)?;
        locate(top).map(|_| (rest.to_owned(), is_folder))
    })
    .collect()
}

/// A file's content, or `Some(None)` for a folder.
pub(super) fn get(path: &str) -> Option<Option<Bytes>> {
    let Some(found) = locate(path) else { return (!below(path).is_empty()).then_some(None) };
    let metadata = found.metadata().ok()?;
    if metadata.is_dir() {
        return Some(None);
    }
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return None;
    }
    let mut open = OPEN.lock();
    open.retain(|_, content| content.strong_count() > 0);
    let content = open.get(&found).and_then(Weak::upgrade).or_else(|| fs::read(&found).ok().map(Arc::new))?;
    open.insert(found, Arc::downgrade(&content));
    Some(Some(Bytes::from_owner(Held(content))))
}
