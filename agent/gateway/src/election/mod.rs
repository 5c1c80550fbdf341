//! Keeps a leader's Lease while it sleeps.
//!
//! The Lease is the real one, so a Pod of the same operator cannot lead meanwhile. A guest's runtime marks the requests
//! of its leader election, and they all reach the API server. Once one has made the guest the holder, the gateway
//! renews the Lease whenever the guest has not. While nobody has, the guest must not run.

mod held;
mod version;

use std::{future::pending, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use self::held::Held;
use crate::{Activity, Error, request::Head, session::Session, status::Status, upload::Upload};

/// More Leases than this are left to the guest, whose timers then stay exact.
const MAX_HELD: usize = 16;
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const JSON: HeaderValue = HeaderValue::from_static("application/json");

#[derive(Default)]
pub(crate) struct Elections {
    held: watch::Sender<Vec<Held>>,
    /// The guest and the gateway take turns, so that neither meets a conflict of the other's making.
    turn: Mutex<()>,
}

impl Elections {
    /// Renewing a Lease that is kept anyway is upkeep. Waiting for one is not.
    pub(crate) fn activity(&self, head: &Head) -> Activity {
        if self.held.borrow().iter().any(|held| held.path == head.path()) { Activity::Upkeep } else { Activity::Poll }
    }

    /// Sends one of the guest's election requests, and learns from the answer.
    pub(crate) async fn relay(
        &self,
        session: &Session,
        head: &Head,
        body: &mut Upload,
    ) -> Result<Response<Bytes>, Status> {
        let _turn = self.turn.lock().await;
        let (head, sent) = (head.with_header(header::ACCEPT, JSON), Instant::now());
        self.change(head.path(), |held| {
            held.attempted = sent;
            if held.shown_version != held.version {
                body.edit(|lease| version::replace(lease, &held.shown_version, &held.version));
            }
        });
        let answer = session.exchange(&head, body).await?;
        let Some(lease) = lease_in(&answer) else { return Ok(answer) };
        let mut path = head.path().to_owned();
        if head.method == Method::POST {
            path = format!("{path}/{}", lease["metadata"]["name"].as_str().unwrap_or_default());
        }
        if head.is_read_only() {
            self.change(&path, |held| (held.shown_version, held.version) = (version::of(&lease), version::of(&lease)));
        } else {
            // An election writes only its own name, or none to step down.
            self.held.send_modify(|all| {
                all.retain(|held| held.path != path);
                let has_room = all.len() < MAX_HELD;
                all.extend(Held::new(path, &head, &lease, sent).filter(|_| has_room));
            });
        }
        Ok(answer)
    }

    fn change(&self, path: &str, change: impl FnOnce(&mut Held)) {
        self.held.send_modify(|all| all.iter_mut().find(|held| held.path == path).map_or((), change));
    }

    /// Whether another candidate may by now have taken a Lease that the guest believes is its own.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.held.borrow().iter().any(|held| held.has_lapsed(Instant::now()))
    }

    pub(crate) async fn confirmed(&self) {
        let none_lapsed = |all: &Vec<Held>| !all.iter().any(|held| held.has_lapsed(Instant::now()));
        // The sender is in `self`, so this cannot fail.
        let _ = self.held.subscribe().wait_for(none_lapsed).await;
    }

    /// A guest that goes to sleep has run all its due timers, so an election that is silent has ended.
    pub(crate) fn forget_abandoned(&self) {
        self.held.send_if_modified(|all| all.extract_if(.., |held| held.is_abandoned(Instant::now())).count() > 0);
    }

    /// Renews the guest's Leases until one is lost. Cancel-safe.
    pub(crate) async fn keep(&self, session: &Session) -> Error {
        let mut changes = self.held.subscribe();
        loop {
            let next = changes.borrow_and_update().iter().map(Held::renew_at).min();
            tokio::select! {
                _ = changes.changed() => {}
                () = async { if let Some(next) = next { sleep_until(next).await } else { pending().await } } => {
                    if let Err(lost) = Box::pin(self.renew_due(session)).await {
                        return lost;
                    }
                }
            }
        }
    }

    async fn renew_due(&self, session: &Session) -> Result<(), Error> {
        let turn = self.turn.lock().await;
        let (now, awake_since) = (Instant::now(), session.awake_since());
        self.held.send_if_modified(|all| all.extract_if(.., |held| held.is_stalled(now, awake_since)).count() > 0);
        let due = self.held.borrow().iter().min_by_key(|held| held.renew_at()).cloned();
        let Some(due) = due.filter(|due| due.renew_at() <= now) else { return Ok(()) };
        match timeout(RENEWAL_TIMEOUT, renew(session, &due)).await.unwrap_or(Ok(None))? {
            Some(version) => self.change(&due.path, |held| (held.renewed, held.version) = (now, version)),
            None => {
                drop(turn);
                sleep(RETRY).await;
            }
        }
        Ok(())
    }
}

/// The Lease's new version, or `None` if it is worth trying again.
async fn renew(session: &Session, held: &Held) -> Result<Option<String>, Error> {
    let lost = |cause: String| Error::LeaseLost { lease: held.name().to_owned(), cause };
    let Ok(found) = session.exchange(&held.request(Method::GET), &mut Upload::default()).await else {
        return Ok(None);
    };
    if found.status() == StatusCode::NOT_FOUND {
        return Err(lost("it was deleted".into()));
    }
    let Some(mut lease) = lease_in(&found) else { return Ok(None) };
    if lease["spec"]["holderIdentity"] != held.holder {
        return Err(lost(format!("its holder is now {}", lease["spec"]["holderIdentity"])));
    }
    lease["spec"]["renewTime"] = json!(MicroTime(Timestamp::now()));
    let (head, mut body) = (held.request(Method::PUT), Upload::whole(lease.to_string().into()));
    let written = session.exchange(&head.with_header(header::CONTENT_TYPE, JSON), &mut body).await;
    Ok(written.ok().as_ref().and_then(lease_in).as_ref().map(version::of))
}

fn lease_in(answer: &Response<Bytes>) -> Option<Value> {
    let lease: Value = serde_json::from_slice(answer.body()).ok()?;
    (answer.status().is_success() && lease["kind"] == "Lease").then_some(lease)
}
