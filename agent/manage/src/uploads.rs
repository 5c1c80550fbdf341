//! The uploads in progress: who may start one, and the requests that move one along.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use hibernal_api::manage::{Content, Object, UploadRequest, UploadStatus};
use hibernal_bundle::{Digest, limits};
use hibernal_delivery::{Caller, Delivery};
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use crate::access::Action;
use crate::reply::{self, Failure, Response};
use crate::transfer::{Step, Transfer};

const MAX_ACTIVE: usize = 16;
const MAX_ACTIVE_PER_USER: usize = 4;
/// Ended uploads stay until there are this many entries, so that a client which lost an answer can ask again.
const MAX_REMEMBERED: usize = 64;
/// With fewer seconds left to apply a bundle, a returning client begins anew, which renews its time.
const LEAST_TO_RESUME: u64 = 30;
const MAX_REQUEST_BYTES: usize = 4096;

/// An upload belongs to the user who began it: nobody else can add to it, finish it or see it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    user: String,
    namespace: String,
    name: String,
}

pub(crate) struct Uploads {
    delivery: Arc<Delivery>,
    known: Mutex<HashMap<Key, Upload>>,
    /// Held from counting the uploads until the new one is among them.
    admission: tokio::sync::Mutex<()>,
}

/// The way to one [`Transfer`]. Dropping the last abandons an upload that is still being received.
#[derive(Clone)]
pub(crate) struct Upload {
    key: Key,
    request: UploadRequest,
    steps: mpsc::Sender<Step>,
    status: watch::Receiver<UploadStatus>,
    last_used: Instant,
}

impl Uploads {
    pub(crate) fn new(delivery: Arc<Delivery>) -> Self {
        Self { delivery, known: Mutex::default(), admission: Default::default() }
    }

    /// Starts an upload, or reports on the one to resume.
    pub(crate) async fn begin(&self, caller: Caller, namespace: &str, body: Incoming) -> Result<Response, Failure> {
        let unreadable =
            |error: &dyn std::fmt::Display| Failure::bad_request(format!("not an upload request: {error}"));
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await.map_err(|error| unreadable(&error))?;
        let request: UploadRequest = serde_json::from_slice(&body.to_bytes()).map_err(|error| unreadable(&error))?;
        let digest: Digest = request.digest.parse().map_err(|error| unreadable(&error))?;
        let limit = if request.content == Content::Module { limits::MODULE } else { limits::BUNDLE };
        if request.size > limit {
            let message = format!("the file has {} bytes; the limit is {} MiB", request.size, limit >> 20);
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let key = Key { user: caller.user.clone(), namespace: namespace.to_owned(), name: digest.hex() };
        if request.content == Content::Module && self.delivery.touch_module(digest).await {
            return Ok(key.reply(UploadStatus::Done { changed: false }));
        }

        let _admitting = self.admission.lock().await;
        if let Some(upload) = self.touch(&key).filter(|upload| upload.can_resume() && upload.request == request) {
            return Ok(upload.reply());
        }
        self.make_room(&key)?;
        let (steps, status) = Transfer::start(self.delivery.clone(), caller, &request, digest).await?;
        let upload = Upload { key: key.clone(), request, steps, status, last_used: Instant::now() };
        let response = upload.reply();
        self.known.lock().insert(key, upload);
        Ok(response)
    }

    pub(crate) fn find(&self, caller: &Caller, action: &Action) -> Result<Upload, Failure> {
        let key = Key { user: caller.user.clone(), namespace: action.namespace.clone(), name: action.name.clone() };
        self.touch(&key).ok_or_else(|| Failure::not_found("you have no such upload; hibernald may have restarted"))
    }

    fn touch(&self, key: &Key) -> Option<Upload> {
        let mut known = self.known.lock();
        let upload = known.get_mut(key)?;
        upload.last_used = Instant::now();
        Some(upload.clone())
    }

    /// A user at their limit gives up their own stalest upload, and never anyone else's.
    fn make_room(&self, key: &Key) -> Result<(), Failure> {
        let mut known = self.known.lock();
        known.remove(key);
        if known.len() >= MAX_REMEMBERED {
            known.retain(|_, upload| upload.is_active());
        }
        let own: Vec<_> = known.values().filter(|upload| upload.is_active() && upload.key.user == key.user).collect();
        let busy =
            |message: String| Failure::new(StatusCode::TOO_MANY_REQUESTS, message + "; push again when one ends");
        if own.len() >= MAX_ACTIVE_PER_USER {
            let receiving =
                own.into_iter().filter(|upload| matches!(*upload.status.borrow(), UploadStatus::Receiving { .. }));
            let stalest = receiving.min_by_key(|upload| upload.last_used).map(|upload| upload.key.clone());
            known.remove(&stalest.ok_or_else(|| busy(format!("you have {MAX_ACTIVE_PER_USER} pushes in progress")))?);
        }
        if known.values().filter(|upload| upload.is_active()).count() >= MAX_ACTIVE {
            return Err(busy(format!("the device has {MAX_ACTIVE} pushes in progress")));
        }
        Ok(())
    }
}

impl Key {
    fn reply(&self, status: UploadStatus) -> Response {
        reply::json(&Object::new("Upload", Some(&self.namespace), &self.name, status))
    }
}

impl Upload {
    fn is_active(&self) -> bool {
        !matches!(*self.status.borrow(), UploadStatus::Done { .. } | UploadStatus::Failed { .. })
    }

    fn can_resume(&self) -> bool {
        let late = matches!(*self.status.borrow(), UploadStatus::AwaitingManifests { seconds_left: ..LEAST_TO_RESUME });
        self.is_active() && !late
    }

    pub(crate) fn reply(&self) -> Response {
        self.key.reply(self.status.borrow().clone())
    }

    /// Adds a chunk. One at the wrong offset is a repeat: it is dropped, and the answer gives the right offset.
    pub(crate) async fn append(self, offset: u64, body: Incoming) -> Result<Response, Failure> {
        let receiving = matches!(*self.status.borrow(), UploadStatus::Receiving { .. });
        let (done, written) = oneshot::channel();
        if receiving && self.steps.send(Step::Chunk { offset, body, done }).await.is_ok() {
            let _ = written.await;
        }
        Ok(self.reply())
    }

    /// Notes that the client has applied all the manifests that it will.
    pub(crate) async fn finish(mut self) -> Response {
        let awaiting = |status: &UploadStatus| matches!(status, UploadStatus::AwaitingManifests { .. });
        if awaiting(&self.status.borrow().clone()) && self.steps.send(Step::Finish).await.is_ok() {
            let _ = self.status.wait_for(|status| !awaiting(status)).await;
        }
        self.reply()
    }
}
