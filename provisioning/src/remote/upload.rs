//! Sends a file to a device in chunks, across a link that may be slow or may drop.

use std::io::SeekFrom;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use hibernal_api::manage::{Content, Object, UpdateRequest, UploadRequest, UploadStatus};
use hibernal_base::Digest;
use hibernal_bundle::Blob;
use http::Method;
use indicatif::ProgressBar;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::device::{DeviceError, Reconnect};
use crate::cluster::Cluster;
use crate::terminal::{self, explain};

const FIRST_CHUNK: u64 = 256 << 10;
const SMALLEST_CHUNK: u64 = 16 << 10;
const LARGEST_CHUNK: u64 = 8 << 20;
/// Chunks are sized to take about this long, far below the 60 s after which the API server ends a request.
const CHUNK_TIME: Duration = Duration::from_secs(2);
/// How often to begin anew with a daemon that has forgotten the upload.
const MAX_FRESH_STARTS: u32 = 3;

/// A file to upload.
pub struct Source {
    /// Where it is.
    pub path: PathBuf,
    /// What it is.
    pub content: Content,
    /// Its digest.
    pub digest: Digest,
    /// Its length.
    pub size: u64,
}

/// Uploads `source` and follows the device's work on it to the end. `apply` is called when the device is ready for
/// a bundle's manifests. Returns whether the device changed.
pub async fn upload(cluster: &Cluster, source: &Source, apply: impl AsyncFn() -> Result<()>) -> Result<bool> {
    let blob = Blob { digest: source.digest, size: source.size };
    send(Upload::new(cluster, &source.path, blob, Route::Store(source.content)), apply).await
}

/// Sends an OS update to one node, and waits until it is staged there.
pub async fn send_update(cluster: &Cluster, path: &Path, blob: Blob, node: &str, urgent: bool) -> Result<()> {
    send(Upload::new(cluster, path, blob, Route::Node { name: node, urgent }), async || Ok(())).await.map(drop)
}

async fn send(mut upload: Upload<'_>, apply: impl AsyncFn() -> Result<()>) -> Result<bool> {
    let mut status = upload.begin().await?;
    let mut reconnect = Reconnect::new();
    let mut applied: Option<Result<()>> = None;
    loop {
        upload.show(&status);
        let mut answer = match status {
            UploadStatus::Receiving { offset } => {
                applied = None;
                upload.send_chunk(offset).await?
            }
            UploadStatus::Verifying | UploadStatus::Installing => {
                reconnect.poll().await;
                upload.look_up().await
            }
            UploadStatus::AwaitingManifests { seconds_left } => {
                if applied.is_none() {
                    let in_time = tokio::time::timeout(Duration::from_secs(seconds_left), apply());
                    let ended = if seconds_left > 0 { in_time.await.ok() } else { None };
                    applied = Some(ended.unwrap_or_else(|| Err(anyhow!("the time to apply the manifests ran out"))));
                }
                // Also after a failure: the device then sees what is missing, and puts the old version back.
                upload.ask(Method::POST, "/finish", Vec::new()).await
            }
            UploadStatus::Done { changed } => return Ok(changed),
            UploadStatus::Failed { message } => match applied {
                Some(Err(error)) => bail!("{}; {message}", explain(&error)),
                _ => bail!(message),
            },
        };
        let next = loop {
            answer = match answer {
                Ok(next) => break next,
                Err(DeviceError::NotFound(_)) if upload.fresh_starts < MAX_FRESH_STARTS => {
                    upload.fresh_starts += 1;
                    upload.begin().await
                }
                Err(error) => {
                    reconnect.outlast(error).await.context("the push was cut off; run it again to resume")?;
                    upload.look_up().await
                }
            };
        };
        if next != status {
            reconnect.renew();
        } else if matches!(next, UploadStatus::Receiving { .. }) {
            reconnect.outlast(DeviceError::Link(anyhow!("no data reaches the device"))).await?;
        }
        status = next;
    }
}

/// Where a file goes.
#[derive(Clone, Copy)]
enum Route<'a> {
    Store(Content),
    Node { name: &'a str, urgent: bool },
}

struct Upload<'a> {
    cluster: &'a Cluster,
    path: &'a Path,
    blob: Blob,
    route: Route<'a>,
    /// The size of the next chunk.
    chunk: u64,
    fresh_starts: u32,
    /// What the terminal says is going on.
    shown: Option<(&'static str, ProgressBar)>,
}

type Answer = Result<UploadStatus, DeviceError>;

impl<'a> Upload<'a> {
    fn new(cluster: &'a Cluster, path: &'a Path, blob: Blob, route: Route<'a>) -> Self {
        Self { cluster, path, blob, route, chunk: FIRST_CHUNK, fresh_starts: 0, shown: None }
    }

    async fn begin(&self) -> Answer {
        let (digest, size) = (self.blob.digest.to_string(), self.blob.size);
        let (path, body) = match self.route {
            Route::Store(content) => {
                let request = UploadRequest { content, digest, size };
                (format!("/namespaces/{}/uploads", self.cluster.namespace), serde_json::to_vec(&request))
            }
            Route::Node { name, urgent } => {
                (format!("/hosts/{name}/update"), serde_json::to_vec(&UpdateRequest { digest, size, urgent }))
            }
        };
        let body = body.expect("the request is plain data");
        Ok(self.cluster.ask::<Object<_>>(Method::POST, &path, body).await?.status)
    }

    async fn look_up(&self) -> Answer {
        self.ask(Method::GET, "", Vec::new()).await
    }

    async fn ask(&self, method: Method, suffix: &str, body: Vec<u8>) -> Answer {
        let digest = self.blob.digest;
        let path = match self.route {
            Route::Store(_) => format!("/namespaces/{}/uploads/{}{suffix}", self.cluster.namespace, digest.hex()),
            Route::Node { name, .. } => format!("/hosts/{name}/update?digest={digest}{}", suffix.replace('?', "&")),
        };
        Ok(self.cluster.ask::<Object<_>>(method, &path, body).await?.status)
    }

    /// The outer error is the file's, and the inner the device's.
    async fn send_chunk(&mut self, offset: u64) -> Result<Answer> {
        let mut bytes = vec![0; self.chunk.min(self.blob.size.saturating_sub(offset)) as usize];
        let read = async {
            let mut file = tokio::fs::File::open(self.path).await?;
            file.seek(SeekFrom::Start(offset)).await?;
            file.read_exact(&mut bytes).await
        };
        read.await.with_context(|| format!("cannot read {}", self.path.display()))?;

        let started = Instant::now();
        let answer = self.ask(Method::PATCH, &format!("?offset={offset}"), bytes).await;
        let quick = answer.is_ok() && started.elapsed() < CHUNK_TIME;
        self.chunk = if quick { self.chunk * 2 } else { self.chunk / 2 }.clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        Ok(answer)
    }

    fn show(&mut self, status: &UploadStatus) {
        let (doing, offset) = match *status {
            UploadStatus::Receiving { offset } => ("uploading", Some(offset)),
            UploadStatus::Verifying if matches!(self.route, Route::Node { .. }) => ("writing the other slot", None),
            UploadStatus::Verifying => ("verifying", None),
            UploadStatus::AwaitingManifests { .. } => ("applying manifests", None),
            UploadStatus::Installing => ("waiting for operators", None),
            UploadStatus::Done { .. } | UploadStatus::Failed { .. } => return,
        };
        self.shown.take_if(|(shown, _)| *shown != doing);
        let (_, bar) = self.shown.get_or_insert_with(|| {
            let label = self.cluster.label(doing);
            let bar = |_| terminal::progress_bar(&label, self.blob.size);
            (doing, offset.map_or_else(|| terminal::spinner(&label), bar))
        });
        bar.set_position(offset.unwrap_or(0));
    }
}
