//! A node's operating system: `hosts/NODE/update` and `hosts/NODE/rollback`.
//!
//! A node receives one update at a time. Beginning another abandons the one that is still arriving.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::manage::{Object, UpdateRequest, UploadStatus};
use hibernal_bundle::os::LARGEST_UPDATE;
use hibernal_installer::OsUpdates;
use hibernal_modules::Modules;
use hibernal_privileged::Request;
use http::StatusCode;
use hyper::body::Incoming;
use tokio::sync::Mutex;

use crate::receiver::{Handle, Receiver, announced, text};
use crate::reply::{self, Failure, Response};
use crate::request;
use crate::request::{Action, Query};

/// How long a partial update is kept for its client to come back. It is large, and the link may be poor.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Updates {
    modules: Modules,
    os: Arc<OsUpdates>,
    latest: Mutex<Option<(UpdateRequest, Handle)>>,
}

impl Updates {
    pub(crate) fn new(modules: Modules, os: Arc<OsUpdates>) -> Self {
        Self { modules, os, latest: Mutex::default() }
    }

    pub(crate) async fn answer(&self, action: &Action, query: &Query, body: Incoming) -> Result<Response, Failure> {
        self.os.report().map_err(|cause| Failure::new(StatusCode::UNPROCESSABLE_ENTITY, cause))?;
        let change = async |request| {
            let changed = self.os.change(&request).await;
            changed
                .map(|()| UploadStatus::Done { changed: true })
                .map_err(|cause| Failure::new(StatusCode::CONFLICT, cause))
        };
        let status = match (action.verb, action.subresource.as_str()) {
            ("create", "update") => self.begin(request::json("an update request", body).await?).await?,
            ("get", "update") => self.find(query).await?.status(),
            ("patch", "update") => self.find(query).await?.append(query, body).await?,
            ("delete", "update") => change(Request::CancelOs).await?,
            ("create", "rollback") => {
                let restore_datastore = query.get("restoreDatastore")?.unwrap_or(false);
                change(Request::StagePreviousOs { restore_datastore }).await?
            }
            (verb, _) => return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("there is no {verb} here"))),
        };
        Ok(reply::json(&Object::new("Upload", None, &action.name, status)))
    }

    async fn find(&self, query: &Query) -> Result<Handle, Failure> {
        let digest: Option<String> = query.get("digest")?;
        let found = self.latest.lock().await.clone().filter(|(request, _)| Some(&request.digest) == digest.as_ref());
        found
            .map(|(_, handle)| handle)
            .ok_or_else(|| Failure::not_found("no update with this digest is being sent; hibernald may have restarted"))
    }

    /// Starts an upload, or reports on the one to resume.
    async fn begin(&self, request: UpdateRequest) -> Result<UploadStatus, Failure> {
        let (digest, UpdateRequest { size, urgent, .. }) =
            (announced(&request.digest, request.size, LARGEST_UPDATE)?, &request);
        let (size, urgent, mut latest) = (*size, *urgent, self.latest.lock().await);
        if let Some((earlier, handle)) = &*latest {
            match handle.status() {
                UploadStatus::Done { .. } | UploadStatus::Failed { .. } => {}
                status if *earlier == request => return Ok(status),
                UploadStatus::Receiving { .. } => {}
                _ => return Err(Failure::new(StatusCode::CONFLICT, "another OS update is being written")),
            }
        }
        if let Some(mut abandoned) = latest.take().map(|(_, handle)| handle.status) {
            // Its room is free once its task has ended.
            while abandoned.changed().await.is_ok() {}
        }
        let (room, (mut receiver, handle)) = (self.modules.quota.reserve(size).await?, Receiver::new());
        let (first, store, os) =
            (latest.insert((request, handle)).1.status(), self.modules.store.clone(), self.os.clone());
        tokio::spawn(async move {
            let take = async {
                let (arrival, file) = (os.arriving(), store.incoming().map_err(text)?);
                let progress = async move |received| {
                    arrival.progress(Some((received * 100 / size) as u8));
                    Ok(())
                };
                receiver.receive(&file, (digest, size), ABANDONED_AFTER, progress).await?;
                let outcome = os.install(file.path(), urgent, true).await;
                if outcome.ok { Ok(true) } else { Err(outcome.reason) }
            };
            let ended = take.await;
            drop(room);
            receiver.end(ended);
        });
        Ok(first)
    }
}
