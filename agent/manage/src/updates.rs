//! A node's operating system: `hosts/NODE/update` and `hosts/NODE/rollback`.
//!
//! A node receives one update at a time. Beginning another abandons the one that is still arriving.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::manage::{Object, UpdateRequest, UploadStatus};
use hibernal_bundle::Digest;
use hibernal_delivery::Delivery;
use hibernal_errand::Errand;
use hibernal_errand::os::LARGEST_UPDATE;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::access::Action;
use crate::reply::{self, Failure, Response};
use crate::routes::Query;

/// How long a partial update is kept for its client to come back. It is large, and the link may be poor.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const STALLED_AFTER: Duration = Duration::from_secs(20);
const MAX_REQUEST_BYTES: usize = 4096;

/// The offset, the bytes, and what is dropped once the status reflects them.
type Chunk = (u64, Incoming, oneshot::Sender<()>);

#[derive(Clone)]
struct Upload {
    request: UpdateRequest,
    chunks: mpsc::Sender<Chunk>,
    status: watch::Receiver<UploadStatus>,
}

/// The latest upload.
#[derive(Default)]
pub(crate) struct Updates(Mutex<Option<Upload>>);

impl Updates {
    pub(crate) async fn answer(
        &self,
        delivery: &Arc<Delivery>,
        action: &Action,
        query: &Query,
        body: Incoming,
    ) -> Result<Response, Failure> {
        delivery.os_report().map_err(|cause| Failure::new(StatusCode::UNPROCESSABLE_ENTITY, cause))?;
        let change = async |errand| {
            let changed = delivery.change_system(&errand).await;
            changed
                .map(|()| UploadStatus::Done { changed: true })
                .map_err(|cause| Failure::new(StatusCode::CONFLICT, cause))
        };
        let status = match (action.verb, action.subresource.as_str()) {
            ("create", "update") => self.begin(delivery, body).await?,
            ("get", "update") => self.find(query).await?.status.borrow().clone(),
            ("patch", "update") => {
                let offset = query.get("offset")?.ok_or_else(|| Failure::bad_request("a chunk needs an offset"))?;
                let (upload, (done, written)) = (self.find(query).await?, oneshot::channel());
                if upload.chunks.send((offset, body, done)).await.is_ok() {
                    let _ = written.await;
                }
                upload.status.borrow().clone()
            }
            ("delete", "update") => change(Errand::CancelOs).await?,
            ("create", "rollback") => {
                let restore_datastore = query.get("restoreDatastore")?.unwrap_or(false);
                change(Errand::StagePreviousOs { restore_datastore }).await?
            }
            (verb, _) => return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("there is no {verb} here"))),
        };
        Ok(reply::json(&Object::new("Upload", None, &action.name, status)))
    }

    async fn find(&self, query: &Query) -> Result<Upload, Failure> {
        let digest: Option<String> = query.get("digest")?;
        let found = self.0.lock().await.clone().filter(|upload| Some(&upload.request.digest) == digest.as_ref());
        found
            .ok_or_else(|| Failure::not_found("no update with this digest is being sent; hibernald may have restarted"))
    }

    /// Starts an upload, or reports on the one to resume.
    async fn begin(&self, delivery: &Arc<Delivery>, body: Incoming) -> Result<UploadStatus, Failure> {
        let invalid = |cause: String| Failure::bad_request(format!("not an update request: {cause}"));
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await.map_err(|error| invalid(error.to_string()))?;
        let request: UpdateRequest = serde_json::from_slice(&body.to_bytes()).map_err(|error| invalid(text(error)))?;
        let digest: Digest = request.digest.parse().map_err(|error| invalid(text(error)))?;
        if request.size > LARGEST_UPDATE {
            let message = format!("the update has {} bytes; the limit is {} MiB", request.size, LARGEST_UPDATE >> 20);
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }

        let mut latest = self.0.lock().await;
        if let Some(upload) = &*latest {
            let status = upload.status.borrow().clone();
            match status {
                UploadStatus::Done { .. } | UploadStatus::Failed { .. } => {}
                _ if upload.request == request => return Ok(status),
                UploadStatus::Receiving { .. } => {}
                _ => return Err(Failure::new(StatusCode::CONFLICT, "another OS update is being written")),
            }
        }
        if let Some(mut abandoned) = latest.take().map(|upload| upload.status) {
            // Its room is free once its task has ended.
            while abandoned.changed().await.is_ok() {}
        }
        let room = delivery.reserve(request.size).await?;
        let first = UploadStatus::Receiving { offset: 0 };
        let ((chunks, inbox), (report, status)) = (mpsc::channel(1), watch::channel(first.clone()));
        *latest = Some(Upload { request: request.clone(), chunks, status });
        let delivery = delivery.clone();
        tokio::spawn(async move {
            let ended = take(&delivery, &request, digest, inbox, &report).await;
            drop(room);
            report.send_replace(match ended {
                Ok(()) => UploadStatus::Done { changed: true },
                Err(message) => UploadStatus::Failed { message },
            });
        });
        Ok(first)
    }
}

/// Receives the file, and has it installed.
async fn take(
    delivery: &Arc<Delivery>,
    request: &UpdateRequest,
    digest: Digest,
    mut chunks: mpsc::Receiver<Chunk>,
    status: &watch::Sender<UploadStatus>,
) -> Result<(), String> {
    let unwritable = |error: std::io::Error| format!("cannot write the update to the device's disk: {error}");
    let (arrival, partial) = (delivery.system_arriving(), delivery.store().incoming().map_err(text)?);
    let mut file = tokio::fs::File::from_std(partial.reopen().map_err(unwritable)?);
    let mut received = 0;
    while received < request.size {
        let chunk = timeout(ABANDONED_AFTER, chunks.recv()).await.ok().flatten();
        let (offset, mut body, _done) = chunk.ok_or("the upload was abandoned; send it again")?;
        // A chunk at another offset is a repeat. It is read and dropped, and the answer gives the right offset.
        let wanted = offset == received;
        while let Ok(Some(Ok(frame))) = timeout(STALLED_AFTER, body.frame()).await {
            if let Some(bytes) = frame.data_ref().filter(|_| wanted) {
                received += bytes.len() as u64;
                if received > request.size {
                    return Err(format!("more arrived than the {} bytes announced", request.size));
                }
                file.write_all(bytes).await.map_err(unwritable)?;
            }
        }
        file.flush().await.and(file.sync_data().await).map_err(unwritable)?;
        arrival.progress(Some((received * 100 / request.size) as u8));
        let more = received < request.size;
        status.send_replace(if more { UploadStatus::Receiving { offset: received } } else { UploadStatus::Verifying });
    }
    drop((chunks, file));

    let path = partial.path().to_owned();
    let found = spawn_blocking(move || Digest::of_file(&path)).await.map_err(text)?.map_err(text)?;
    if found != digest {
        return Err(format!("what arrived has the digest {found}, not {digest}; send it again"));
    }
    let outcome = delivery.install_system(partial.path(), request.urgent, true).await;
    if outcome.ok { Ok(()) } else { Err(outcome.reason) }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
