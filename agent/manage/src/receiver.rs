//! Receiving a file in chunks that can be sent again: a module, a bundle or an OS update.

use std::fmt::Display;
use std::time::Duration;

use hibernal_api::manage::UploadStatus;
use hibernal_base::Digest;
use hibernal_modules::disk::blocking;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::reply::Failure;
use crate::request::Query;

/// How long a chunk may be silent. What has arrived of it is kept.
const STALLED_AFTER: Duration = Duration::from_secs(20);

/// What a client asks of its upload.
pub(crate) enum Step {
    /// `done` is dropped once the status reflects this chunk.
    Chunk {
        offset: u64,
        body: Incoming,
        done: oneshot::Sender<()>,
    },
    Finish,
}

/// The digest that a client announces, if the size that it announces is within `limit`.
pub(crate) fn announced(digest: &str, size: u64, limit: u64) -> Result<Digest, Failure> {
    let digest = digest.parse::<Digest>().map_err(|error| Failure::bad_request(error.to_string()))?;
    let message = format!("the file has {size} bytes; the limit is {} MiB", limit >> 20);
    if size > limit { Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)) } else { Ok(digest) }
}

/// The requests' way to a [`Receiver`]. Dropping the last abandons a file that is still arriving.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(crate) steps: mpsc::Sender<Step>,
    pub(crate) status: watch::Receiver<UploadStatus>,
}

impl Handle {
    pub(crate) fn status(&self) -> UploadStatus {
        self.status.borrow().clone()
    }

    /// Adds a chunk. One at the wrong offset is a repeat: it is dropped, and the status gives the right offset.
    pub(crate) async fn append(&self, query: &Query, body: Incoming) -> Result<UploadStatus, Failure> {
        let offset = query.get("offset")?.ok_or_else(|| Failure::bad_request("a chunk needs an offset"))?;
        let (receiving, (done, written)) =
            (matches!(self.status(), UploadStatus::Receiving { .. }), oneshot::channel());
        if receiving && self.steps.send(Step::Chunk { offset, body, done }).await.is_ok() {
            let _ = written.await;
        }
        Ok(self.status())
    }
}

/// One task owns this. So nothing can be written to a file that is being verified, and a client that leaves cannot
/// interrupt a step half-way.
pub(crate) struct Receiver {
    pub(crate) steps: mpsc::Receiver<Step>,
    status: watch::Sender<UploadStatus>,
    /// The answer to the latest chunk, held back until the status shows what came of it.
    unanswered: Option<oneshot::Sender<()>>,
}

impl Receiver {
    pub(crate) fn new() -> (Self, Handle) {
        let ((sender, steps), (status, shown)) =
            (mpsc::channel(1), watch::channel(UploadStatus::Receiving { offset: 0 }));
        (Self { steps, status, unanswered: None }, Handle { steps: sender, status: shown })
    }

    pub(crate) fn report(&mut self, status: UploadStatus) {
        self.status.send_replace(status);
        self.unanswered = None;
    }

    /// Says whether the device has changed, or why the upload failed.
    pub(crate) fn end(mut self, ended: Result<bool, String>) {
        self.report(
            ended.map_or_else(|message| UploadStatus::Failed { message }, |changed| UploadStatus::Done { changed }),
        );
    }

    /// Fills `partial` with `size` bytes that have `digest`. The client may stay away for `patience`. `check` is told
    /// how much there is after each chunk.
    pub(crate) async fn receive(
        &mut self,
        partial: &NamedTempFile,
        (digest, size): (Digest, u64),
        patience: Duration,
        mut check: impl AsyncFnMut(u64) -> Result<(), String>,
    ) -> Result<(), String> {
        let unwritable = |error: std::io::Error| format!("cannot write the upload to the device's disk: {error}");
        let (mut file, mut received) = (tokio::fs::File::from_std(partial.reopen().map_err(unwritable)?), 0);
        while received < size {
            let step = timeout(patience, self.steps.recv()).await.ok().flatten();
            let Step::Chunk { offset, mut body, done } = step.ok_or("the upload was abandoned; send it again")? else {
                continue;
            };
            self.unanswered = Some(done);
            let repeat = offset != received;
            // A repeat is read too: an answer given before its request's end may never reach the client.
            while let Ok(Some(Ok(frame))) = timeout(STALLED_AFTER, body.frame()).await {
                let Some(bytes) = frame.data_ref().filter(|_| !repeat) else { continue };
                received += bytes.len() as u64;
                if received > size {
                    return Err(format!("more arrived than the {size} bytes announced"));
                }
                file.write_all(bytes).await.map_err(unwritable)?;
            }
            // Syncing each chunk keeps a fast link from filling memory with pages that a slow card has yet to take.
            file.flush().await.and(file.sync_data().await).map_err(unwritable)?;
            check(received).await?;
            if received < size {
                self.report(UploadStatus::Receiving { offset: received });
            }
        }
        self.report(UploadStatus::Verifying);
        // A chunk that came meanwhile is answered with that status.
        while self.steps.try_recv().is_ok() {}
        let path = partial.path().to_owned();
        let found = blocking(move || Digest::of_file(&path)).await.map_err(text)?;
        if found == digest {
            Ok(())
        } else {
            Err(format!("what arrived has the digest {found}, not {digest}; send it again"))
        }
    }
}

pub(crate) fn text(error: impl Display) -> String {
    error.to_string()
}
