//! Downloads that resume, also after a restart, and that count only once they have the right digest.
//!
//! The bytes so far are in `<data-dir>/downloads/<sha256>.part`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hibernal_base::file::FileError;
use hibernal_base::{Backoff, Digest, root_cause};
use hibernal_bundle::Error as BundleError;
use http::header::{CONTENT_RANGE, RANGE};
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::fs;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::time::sleep;
use url::Url;

use crate::Error;
use crate::disk::blocking;
use crate::quota::{DOWNLOADS, Pin, Quota};
use crate::web::{Web, refused, shown, successful, unreachable};

const AT_ONCE: usize = 4;
/// After this many tries in a row that bring no new byte, the caller's own, longer backoff takes over.
const ATTEMPTS: u32 = 3;
/// Room is reserved in steps of this size when the server does not tell the length.
const STEP: u64 = 8 << 20;

/// The downloads under way.
pub struct Downloads {
    folder: PathBuf,
    /// What they are made with.
    pub web: Web,
    quota: Arc<Quota>,
    slots: Semaphore,
    turns: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

/// The sole right to download one digest, and its protection from collection.
pub struct Turn {
    digest: Digest,
    _lock: OwnedMutexGuard<()>,
    _pin: Pin,
}

impl Downloads {
    pub(crate) fn new(data_dir: &Path, web: Web, quota: Arc<Quota>) -> Self {
        Self { folder: data_dir.join(DOWNLOADS), web, quota, slots: Semaphore::new(AT_ONCE), turns: Mutex::default() }
    }

    /// Operators that share a module take turns, so that it is downloaded once.
    pub async fn turn(&self, digest: Digest) -> Turn {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(digest, Arc::downgrade(&lock));
            lock
        };
        Turn { digest, _pin: self.quota.pin([digest]), _lock: lock.lock_owned().await }
    }

    fn part(&self, digest: Digest) -> PathBuf {
        self.folder.join(format!("{}.part", digest.hex()))
    }

    /// How many bytes of an unfinished download are there.
    pub(crate) async fn received(&self, digest: Digest) -> u64 {
        fs::metadata(self.part(digest)).await.map_or(0, |metadata| metadata.len())
    }

    /// Downloads at most `limit` bytes, and returns a file with the turn's digest, which the caller moves or deletes.
    pub async fn download(&self, turn: &Turn, url: &Url, headers: &HeaderMap, limit: u64) -> Result<PathBuf, Error> {
        let _slot = self.slots.acquire().await;
        let folder = &self.folder;
        fs::create_dir_all(folder).await.map_err(FileError::on("create", folder))?;
        let (part, length) = (self.part(turn.digest), || self.received(turn.digest));
        let (mut backoff, mut furthest, mut started_over) = (Backoff::up_to(Duration::MAX), length().await, false);
        loop {
            let offset = length().await;
            match self.receive(&part, offset, url, headers.clone(), limit).await {
                Ok(()) => {
                    let file = part.clone();
                    let actual = blocking(move || Digest::of_file(&file)).await?;
                    if actual == turn.digest {
                        return Ok(part);
                    }
                    fs::remove_file(&part).await.map_err(FileError::on("remove", &part))?;
                    // A resumed file may have begun with another server's bytes, or have lost some in a power cut.
                    if offset == 0 || std::mem::replace(&mut started_over, true) {
                        return Err(Error::WrongDigest { url: shown(url), expected: turn.digest, actual });
                    }
                    furthest = 0;
                }
                Err(error @ Error::Unreachable { .. }) => {
                    let reached = length().await;
                    if reached > furthest {
                        furthest = reached;
                        backoff.reset();
                    }
                    let pause = backoff.jittered();
                    if backoff.failures() >= ATTEMPTS {
                        return Err(error);
                    }
                    sleep(pause).await;
                }
                Err(error @ Error::Bundle(BundleError::TooLarge { .. })) => {
                    drop(fs::remove_file(&part).await);
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// One request for all that follows the first `offset` bytes.
    async fn receive(
        &self,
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
        BundleError::check_size(shown(url), promised, limit)?;
        let mut _room = self.quota.reserve(announced).await?;

        let failed = || FileError::on("write", part);
        let mut file = fs::File::options().create(true).append(true).open(part).await.map_err(failed())?;
        file.set_len(length).await.map_err(failed())?;
        loop {
            // Before the next chunk, so that the file's length is right whenever this returns.
            file.flush().await.map_err(failed())?;
            let Some(chunk) = response.chunk().await.map_err(|error| unreachable(url, root_cause(&error)))? else {
                return Ok(());
            };
            length += chunk.len() as u64;
            BundleError::check_size(shown(url), length, limit)?;
            if length > promised {
                _room = self.quota.reserve(STEP).await?;
                promised += STEP;
            }
            file.write_all(&chunk).await.map_err(failed())?;
        }
    }
}
