//! Backups and factory resets. [`hibernal_api::backup`] lists the requests.
//!
//! A backup is a folder with a copy of the datastore and links to the bundles and modules. The client makes the
//! archive, so the node needs no room for one.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flate2::Compression;
use flate2::read::GzEncoder;
use hibernal_api::backup::{BackupFile, BackupStatus, CHUNK};
use hibernal_api::manage::Object;
use hibernal_installer::{Backups, Caller};
use hibernal_privileged::{Client as Privileged, Request};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep_until};

use crate::reply::{self, Failure, Response};
use crate::request::{Action, Query};

/// How long a backup is kept for a client that has gone silent.
const ABANDONED_AFTER: Duration = Duration::from_secs(15 * 60);
const DATASTORE: &str = "state.db";

pub(crate) struct Recovery {
    backups: Backups,
    privileged: Option<Privileged>,
    backup: Arc<Mutex<Option<Backup>>>,
}

struct Backup {
    id: u32,
    user: String,
    last_asked: Instant,
    /// `None` while it is being made.
    contents: Option<Result<Arc<Contents>, Failure>>,
}

struct Contents {
    folder: TempDir,
    files: Vec<BackupFile>,
}

impl Recovery {
    pub(crate) fn new(backups: Backups, privileged: Option<Privileged>) -> Self {
        Self { backups, privileged, backup: Arc::default() }
    }

    pub(crate) async fn answer(&self, caller: Caller, action: &Action, query: &Query) -> Result<Response, Failure> {
        let node = action.name.as_str();
        let no_appliance = || Failure::bad_request(format!("node {node:?} is not a Hibernal appliance"));
        let privileged = self.privileged.clone().ok_or_else(no_appliance)?;
        let status = |id, files| Ok(reply::json(&Object::new("Backup", None, node, BackupStatus { id, files })));
        let done = || Ok(reply::json(&json!({"apiVersion": "v1", "kind": "Status", "status": "Success"})));
        match (action.verb, action.subresource.as_str()) {
            ("create", "reset") => {
                let forget = query.get("forget")?.unwrap_or(false);
                privileged.ask(&Request::Reset { forget }).await.map(drop).map_err(refused)?;
                tracing::warn!("{:?} has ordered a factory reset", caller.user);
                done()
            }
            ("create", "backup") => status(self.begin(privileged, caller.user)?, None),
            ("get", "backup") => match (self.find(&caller, query)?, query.get::<usize>("file")?) {
                ((_, Some(contents)), Some(file)) => {
                    let offset = query.get("offset")?.unwrap_or(0);
                    tokio::task::spawn_blocking(move || contents.chunk(file, offset)).await.map_err(refused)?
                }
                ((_, None), Some(_)) => Err(Failure::new(StatusCode::CONFLICT, "the backup is not ready")),
                ((id, contents), None) => status(id, contents.map(|contents| contents.files.clone())),
            },
            ("delete", "backup") => {
                let (id, _) = self.find(&caller, query)?;
                self.backup.lock().take_if(|backup| backup.id == id && backup.contents.is_some());
                done()
            }
            (verb, _) => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("there is no {verb} at this path"))),
        }
    }

    /// Starts a task that makes a backup, and drops it once it is abandoned.
    fn begin(&self, privileged: Privileged, user: String) -> Result<u32, Failure> {
        let mut held = self.backup.lock();
        match held.as_ref().filter(|backup| backup.contents.is_none()) {
            Some(backup) if backup.user == user => return Ok(backup.id),
            Some(_) => return Err(Failure::new(StatusCode::CONFLICT, "another user's backup is being made")),
            None => tracing::info!("making a backup for {user:?}"),
        }
        let (id, backups, shared) = (fastrand::u32(..), self.backups.clone(), self.backup.clone());
        *held = Some(Backup { id, user, last_asked: Instant::now(), contents: None });
        tokio::spawn(async move {
            let contents = Some(Contents::gather(&backups, &privileged).await.map(Arc::new));
            if let Some(backup) = &mut *shared.lock() {
                (backup.contents, backup.last_asked) = (contents, Instant::now());
            }
            let deadline = || {
                let mut held = shared.lock();
                held.take_if(|backup| backup.id == id && backup.last_asked.elapsed() >= ABANDONED_AFTER);
                held.as_ref().filter(|backup| backup.id == id).map(|backup| backup.last_asked + ABANDONED_AFTER)
            };
            while let Some(deadline) = deadline() {
                sleep_until(deadline).await;
            }
        });
        Ok(id)
    }

    /// It has every Secret, so the right to `get` is not enough: only its maker finds it.
    fn find(&self, caller: &Caller, query: &Query) -> Result<(u32, Option<Arc<Contents>>), Failure> {
        let (id, mut held) = (query.get("id")?, self.backup.lock());
        let backup = held.as_mut().filter(|backup| Some(backup.id) == id && backup.user == caller.user);
        let backup = backup.ok_or_else(|| Failure::not_found("the node no longer holds this backup; begin again"))?;
        backup.last_asked = Instant::now();
        Ok((backup.id, backup.contents.clone().transpose()?))
    }
}

impl Contents {
    /// The datastore comes first: bundles that are ahead of it are installed again, but not the other way round.
    async fn gather(backups: &Backups, privileged: &Privileged) -> Result<Self, Failure> {
        let mut datastore = privileged.ask(&Request::BackUp).await.map_err(refused)?;
        let folder = backups.scratch()?;
        let mut copy = tokio::fs::File::create(folder.path().join(DATASTORE)).await.map_err(refused)?;
        tokio::io::copy(&mut datastore, &mut copy).await.map_err(refused)?;
        copy.flush().await.map_err(refused)?;
        if datastore.limit() > 0 {
            return Err(refused("the datastore's copy was cut short; see the device's journal"));
        }
        let describe = |name: &Path| {
            let size = folder.path().join(name).metadata().map_err(refused)?.len();
            Ok(BackupFile { name: name.to_string_lossy().into(), size })
        };
        let others = backups.freeze(folder.path()).await?;
        let names = std::iter::once(Path::new(DATASTORE)).chain(others.iter().map(AsRef::as_ref));
        Ok(Self { files: names.map(describe).collect::<Result<_, Failure>>()?, folder })
    }

    fn chunk(&self, file: usize, offset: u64) -> Result<Response, Failure> {
        let file = self.files.get(file).filter(|file| offset <= file.size);
        let name = &file.ok_or_else(|| Failure::bad_request("the backup has no such file or offset"))?.name;
        let read = || {
            let (mut file, mut packed) = (File::open(self.folder.path().join(name))?, Vec::new());
            file.seek(io::SeekFrom::Start(offset))?;
            GzEncoder::new(file.take(CHUNK), Compression::fast()).read_to_end(&mut packed).map(|_| packed)
        };
        Ok(reply::whole("application/gzip", read().map_err(|error| refused(format!("cannot read {name}: {error}")))?))
    }
}

/// With a status that a client does not try again.
fn refused(cause: impl ToString) -> Failure {
    Failure::new(StatusCode::UNPROCESSABLE_ENTITY, cause.to_string())
}
