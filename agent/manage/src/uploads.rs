//! The uploads in progress: who may start one, and the requests that move one along.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use hibernal_api::manage::{Content, Object, UploadRequest, UploadStatus};
use hibernal_bundle::limits;
use hibernal_installer::{Caller, Installer};
use hibernal_modules::Modules;
use http::StatusCode;
use hyper::body::Incoming;
use parking_lot::Mutex;

use crate::receiver::{Handle, Step, announced};
use crate::reply::{self, Failure, Response};
use crate::request::{self, Action, Query};
use crate::transfer::Transfer;

const MAX_ACTIVE: usize = 16;
const MAX_ACTIVE_PER_USER: usize = 4;
/// Ended uploads stay until there are this many entries, so that a client which lost an answer can ask again.
const MAX_REMEMBERED: usize = 64;
/// With fewer seconds left to apply a bundle, a returning client begins anew, which renews its time.
const LEAST_TO_RESUME: u64 = 30;

/// An upload belongs to the user who began it: nobody else can add to it, finish it or see it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    user: String,
    namespace: String,
    name: String,
}

pub(crate) struct Uploads {
    modules: Modules,
    installer: Arc<Installer>,
    known: Mutex<HashMap<Key, Upload>>,
    /// Held from counting the uploads until the new one is among them.
    admission: tokio::sync::Mutex<()>,
}

/// The way to one [`Transfer`].
#[derive(Clone)]
pub(crate) struct Upload {
    key: Key,
    request: UploadRequest,
    handle: Handle,
    last_used: Instant,
}

impl Uploads {
    pub(crate) fn new(modules: Modules, installer: Arc<Installer>) -> Self {
        Self { modules, installer, known: Mutex::default(), admission: Default::default() }
    }

    /// Starts an upload, or reports on the one to resume.
    pub(crate) async fn begin(&self, caller: Caller, namespace: &str, body: Incoming) -> Result<Response, Failure> {
        let request: UploadRequest = request::json("an upload request", body).await?;
        let limit = if request.content == Content::Module { limits::MODULE } else { limits::BUNDLE };
        let digest = announced(&request.digest, request.size, limit)?;
        let key = Key { user: caller.user.clone(), namespace: namespace.to_owned(), name: digest.hex() };
        if request.content == Content::Module && self.modules.touch(digest).await {
            return Ok(key.reply(UploadStatus::Done { changed: false }));
        }

        let _admitting = self.admission.lock().await;
        if let Some(upload) = self.touch(&key).filter(|upload| upload.can_resume() && upload.request == request) {
            return Ok(upload.reply());
        }
        self.make_room(&key)?;
        let handle = Transfer::start(self.modules.clone(), self.installer.clone(), caller, &request, digest).await?;
        let upload = Upload { key: key.clone(), request, handle, last_used: Instant::now() };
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
                own.into_iter().filter(|upload| matches!(upload.handle.status(), UploadStatus::Receiving { .. }));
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
        !matches!(self.handle.status(), UploadStatus::Done { .. } | UploadStatus::Failed { .. })
    }

    fn can_resume(&self) -> bool {
        let late = matches!(self.handle.status(), UploadStatus::AwaitingManifests { seconds_left: ..LEAST_TO_RESUME });
        self.is_active() && !late
    }

    pub(crate) fn reply(&self) -> Response {
        self.key.reply(self.handle.status())
    }

    pub(crate) async fn append(self, query: &Query, body: Incoming) -> Result<Response, Failure> {
        Ok(self.key.reply(self.handle.append(query, body).await?))
    }

    /// Notes that the client has applied all the manifests that it will.
    pub(crate) async fn finish(mut self) -> Response {
        let awaiting = |status: &UploadStatus| matches!(status, UploadStatus::AwaitingManifests { .. });
        if awaiting(&self.handle.status()) && self.handle.steps.send(Step::Finish).await.is_ok() {
            let _ = self.handle.status.wait_for(|status| !awaiting(status)).await;
        }
        self.reply()
    }
}
