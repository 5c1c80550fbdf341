//! One upload's life, as a task of its own: receive, verify, store and, for a bundle, see the install through.
//!
//! Only this task touches the file, so nothing can be written to it once it is being verified, and a client that
//! leaves cannot interrupt a step half-way.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_api::manage::{Content, UploadRequest, UploadStatus};
use hibernal_bundle::{Digest, limits};
use hibernal_delivery::{Caller, Delivery, PUSH_LEASE};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::reply::Failure;

/// How long a partial upload is kept for its client to come back.
const ABANDONED_AFTER: Duration = Duration::from_secs(15 * 60);
/// How long a chunk may be silent. What has arrived of it is kept.
const STALLED_AFTER: Duration = Duration::from_secs(20);
/// This much of a bundle holds its signature, so one that is not trusted need not arrive whole.
const SIGNED_HEAD: u64 = 2 * limits::INDEX;
/// How long a client may apply manifests. The installer waits longer for a silent one, and then undoes.
const APPLY_WINDOW: Duration = PUSH_LEASE.checked_sub(LAST_WRITES).expect("the lease leaves time to apply");
/// The time for a client's last writes to land before the installer may begin to undo.
const LAST_WRITES: Duration = Duration::from_secs(30);
const INSTALL_POLL: Duration = Duration::from_millis(500);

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

pub(crate) struct Transfer {
    delivery: Arc<Delivery>,
    caller: Caller,
    digest: Digest,
    size: u64,
    steps: mpsc::Receiver<Step>,
    status: watch::Sender<UploadStatus>,
    /// The answer to the latest chunk, held back until the status shows what came of it.
    unanswered: Option<oneshot::Sender<()>>,
}

impl Transfer {
    /// Reserves room under the store's quota, and starts the task.
    pub(crate) async fn start(
        delivery: Arc<Delivery>,
        caller: Caller,
        request: &UploadRequest,
        digest: Digest,
    ) -> Result<(mpsc::Sender<Step>, watch::Receiver<UploadStatus>), Failure> {
        let reservation = delivery.reserve(request.size).await?;
        let file = delivery.store().incoming().map_err(hibernal_delivery::Error::from)?;
        let (sender, steps) = mpsc::channel(1);
        let (status, receiver) = watch::channel(UploadStatus::Receiving { offset: 0 });
        let (content, size) = (request.content, request.size);
        let mut transfer = Self { delivery, caller, digest, size, steps, status, unanswered: None };
        tokio::spawn(async move {
            let ended = transfer.run(file, content).await;
            drop(reservation);
            transfer.report(match ended {
                Ok(changed) => UploadStatus::Done { changed },
                Err(message) => UploadStatus::Failed { message },
            });
        });
        Ok((sender, receiver))
    }

    fn report(&mut self, status: UploadStatus) {
        self.status.send_replace(status);
        self.unanswered = None;
    }

    /// Returns whether the device has changed.
    async fn run(&mut self, file: NamedTempFile, content: Content) -> Result<bool, String> {
        self.receive(&file, content).await?;
        self.report(UploadStatus::Verifying);
        if content == Content::Module {
            self.delivery.add_module(file, self.digest).await.map_err(text)?;
            return Ok(true);
        }

        let reader = file.reopen().map_err(text)?;
        let found = spawn_blocking(|| Digest::of_reader(reader)).await.map_err(text)?.map_err(text)?;
        if found != self.digest {
            return Err(format!("what arrived has the digest {found}, not {}; push it again", self.digest));
        }
        let begun = self.delivery.begin_push(file.path(), self.caller.clone()).await.map_err(text)?;
        drop(file);
        if !begun.already_installed {
            self.install(&begun.name, begun.version).await?;
        }
        Ok(!begun.already_installed)
    }

    async fn receive(&mut self, partial: &NamedTempFile, content: Content) -> Result<(), String> {
        let unwritable = |error: std::io::Error| format!("cannot write the upload to the device's disk: {error}");
        let mut file = tokio::fs::File::from_std(partial.reopen().map_err(unwritable)?);
        let mut received = 0;
        while received < self.size {
            let step = timeout(ABANDONED_AFTER, self.steps.recv()).await.ok().flatten();
            let Step::Chunk { offset, mut body, done } = step.ok_or("the upload was abandoned; push it again")? else {
                continue;
            };
            self.unanswered = Some(done);
            let repeat = offset != received;
            // A repeat is read too: an answer given before its request's end may never reach the client.
            while let Ok(Some(Ok(frame))) = timeout(STALLED_AFTER, body.frame()).await {
                let Some(bytes) = frame.data_ref().filter(|_| !repeat) else { continue };
                received += bytes.len() as u64;
                if received > self.size {
                    return Err(format!("more arrived than the {} bytes announced", self.size));
                }
                file.write_all(bytes).await.map_err(unwritable)?;
            }
            // Syncing each chunk keeps a fast link from filling memory with pages that a slow card has yet to take.
            file.flush().await.map_err(unwritable)?;
            file.sync_data().await.map_err(unwritable)?;
            if content == Content::Bundle && !repeat && (offset + 1..=received).contains(&SIGNED_HEAD) {
                let (head, delivery) = (partial.reopen().map_err(text)?, self.delivery.clone());
                let index = spawn_blocking(move || hibernal_bundle::read_index(head, delivery.trust()));
                index.await.map_err(text)?.map_err(text)?;
            }
            if received < self.size {
                self.report(UploadStatus::Receiving { offset: received });
            }
        }
        Ok(())
    }

    /// Waits for the install to end. If the client has left, the installer's own deadline ends it.
    async fn install(&mut self, name: &str, version: u64) -> Result<(), String> {
        let (begun, mut finished) = (Instant::now(), false);
        loop {
            let seconds_left = APPLY_WINDOW.saturating_sub(begun.elapsed()).as_secs();
            self.report(if finished {
                UploadStatus::Installing
            } else {
                UploadStatus::AwaitingManifests { seconds_left }
            });
            tokio::select! {
                Some(step) = self.steps.recv() => {
                    if matches!(step, Step::Finish) && !finished {
                        // Fails only if the install has ended already, in which case its outcome follows.
                        let _ = self.delivery.finish_push(name, &self.caller);
                        finished = true;
                    }
                }
                () = sleep(INSTALL_POLL) => {}
            }
            let bundle = self.delivery.bundle(name).map_err(text)?;
            if !bundle.busy {
                let outcome = bundle.last.filter(|outcome| outcome.version == Some(version));
                let outcome = outcome.ok_or("the bundle has been changed again meanwhile")?;
                return if outcome.ok { Ok(()) } else { Err(outcome.reason) };
            }
        }
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}
