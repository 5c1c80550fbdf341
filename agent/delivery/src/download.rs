//! Downloads that resume, also after a restart, and that count only once they have the right digest.
//!
//! The bytes so far are in `<data-dir>/downloads/<sha256>.part`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hibernal_api::root_cause;
use hibernal_bundle::{Digest, Error as FileError, Stored};
use http::header::{CONTENT_RANGE, RANGE};
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::fs;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::time::sleep;
use url::Url;

use crate::quota::Pin;
use crate::web::{refused, shown, successful, unreachable};
use crate::{Delivery, Error, backoff, blocking};

const AT_ONCE: usize = 4;
/// After this many tries in a row that bring no new byte, the caller's own, longer backoff takes over.
const ATTEMPTS: u32 = 3;
/// Room is reserved in steps of this size when the server does not tell the length.
const STEP: u64 = 8 << 20;

pub(crate) struct Downloads {
    folder: PathBuf,
    slots: Semaphore,
    turns: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

/// The sole right to download one digest, and its protection from collection.
pub(crate) struct Turn {
    digest: Digest,
    _lock: OwnedMutexGuard<()>,
    _pin: Pin,
}

impl Downloads {
    pub(crate) fn new(data_dir: &Path) -> Self {
        Self { folder: data_dir.join("downloads"), slots: Semaphore::new(AT_ONCE), turns: Mutex::default() }
    }

    pub(crate) fn partial_files(&self) -> Vec<Stored> {
        let describe = |entry: std::fs::DirEntry| {
            let module = Digest::from_hex(entry.file_name().to_str()?.strip_suffix(".part")?)?;
            let metadata = entry.metadata().ok()?;
            Some(Stored {
                path: entry.path(),
                module,
                engine: None,
                size: metadata.len(),
                modified: metadata.modified().ok()?,
            })
        };
        std::fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(describe).collect()
    }
}

impl Delivery {
    /// Operators that share a module take turns, so that it is downloaded once.
    pub(crate) async fn turn(&self, digest: Digest) -> Turn {
        let lock = {
            let mut turns = self.downloads.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(digest, Arc::downgrade(&lock));
            lock
        };
        Turn { digest, _pin: self.space.pin([digest]), _lock: lock.lock_owned().await }
    }

    /// Downloads at most `limit` bytes, and returns a file with the turn's digest, which the caller moves or deletes.
    pub(crate) async fn download(
        self: &Arc<Self>,
        turn: &Turn,
        url: &Url,
        headers: &HeaderMap,
        limit: u64,
    ) -> Result<PathBuf, Error> {
        let _slot = self.downloads.slots.acquire().await;
        let folder = &self.downloads.folder;
        fs::create_dir_all(folder).await.map_err(FileError::file("create", folder))?;
        let part = folder.join(format!("{}.part", turn.digest.hex()));
        let length = || async { fs::metadata(&part).await.map_or(0, |metadata| metadata.len()) };
        let (mut failures, mut furthest, mut started_over) = (0, length().await, false);
        loop {
            let offset = length().await;
            match self.receive(&part, offset, url, headers.clone(), limit).await {
                Ok(()) => {
                    let file = part.clone();
                    let actual = blocking(move || Digest::of_file(&file)).await?;
                    if actual == turn.digest {
                        return Ok(part);
                    }
                    fs::remove_file(&part).await.map_err(FileError::file("remove", &part))?;
                    // A resumed file may have begun with another server's bytes, or have lost some in a power cut.
                    if offset == 0 || std::mem::replace(&mut started_over, true) {
                        return Err(Error::WrongDigest { url: shown(url), expected: turn.digest, actual });
                    }
                    furthest = 0;
                }
                Err(error @ Error::Unreachable { .. }) => {
                    let reached = length().await;
                    failures = if reached > furthest { 1 } else { failures + 1 };
                    furthest = furthest.max(reached);
                    if failures >= ATTEMPTS {
                        return Err(error);
                    }
                    sleep(backoff(failures, Duration::MAX)).await;
                }
                Err(error @ Error::Bundle(FileError::TooLarge { .. })) => {
                    drop(fs::remove_file(&part).await);
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// One request for all that follows the first `offset` bytes.
    async fn receive(
        self: &Arc<Self>,
        part: &Path,
        offset: u64,
        url: &Url,
        mut headers: HeaderMap,
        limit: u64,
    ) -> Result<(), Error> {
        if offset > 0 {
            headers.insert(RANGE, HeaderValue::try_from(format!("bytes={offset}-")).expect("digits are valid"));
        }
        let response = self.web.get(url, headers).await?;
        if offset > 0 && response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(());
        }
        let mut response = successful(url, response)?;
        let mut length = match response.status() {
            StatusCode::PARTIAL_CONTENT => {
                let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
                let start = range.and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
                start.filter(|start| *start <= offset).ok_or_else(|| refused(url, "the server sent the wrong range"))?
            }
            _ => 0,
        };
        let announced = response.content_length().unwrap_or(0);
        let mut promised = length.saturating_add(announced);
        FileError::check_size(shown(url), promised, limit)?;
        let mut _room = self.reserve(announced).await?;

        let failed = || FileError::file("write", part);
        let mut file = fs::File::options().create(true).append(true).open(part).await.map_err(failed())?;
        file.set_len(length).await.map_err(failed())?;
        loop {
            // Before the next chunk, so that the file's length is right whenever this returns.
            file.flush().await.map_err(failed())?;
            let Some(chunk) = response.chunk().await.map_err(|error| unreachable(url, root_cause(&error)))? else {
                return Ok(());
            };
            length += chunk.len() as u64;
            FileError::check_size(shown(url), length, limit)?;
            if length > promised {
                _room = self.reserve(STEP).await?;
                promised += STEP;
            }
            file.write_all(&chunk).await.map_err(failed())?;
        }
    }
}
