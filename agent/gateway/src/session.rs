//! What one operator's connections share, and the one place where a request gains its credential.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::{Bytes, BytesMut};
use h2::Reason;
use http::{HeaderValue, Request, Response, StatusCode, header};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{
    Activity, Error, Identity, Timing, Upstream,
    buffers::Buffers,
    fence::Pass,
    pool::Download,
    refusals::{Refusals, Verdict},
    request::Head,
    right::{Right, needs_right},
    status::Status,
    token::Tokens,
    turns::Turns,
    upload::Upload,
};

/// How often a request is repeated on another connection before the guest is told.
const MAX_REPEATS: u32 = 3;
/// The largest answer that the gateway reads itself.
const MAX_ANSWER_BYTES: usize = 2 << 20;
/// How much of a path is kept for people to read.
const NOTED_BYTES: usize = 200;

type OnActivity = Box<dyn Fn(Activity) + Send + Sync>;
/// The API server's answer, or why there is none.
pub(crate) type Answer = Result<Response<Download>, Status>;

pub(crate) struct Session {
    upstream: Upstream,
    pass: Pass,
    tokens: Tokens,
    turns: Turns,
    pub(crate) buffers: Arc<Buffers>,
    first_request: OnceLock<Instant>,
    on_activity: OnActivity,
    /// `None` while the guest is asleep.
    awake_since: watch::Sender<Option<tokio::time::Instant>>,
    holds_timeouts: AtomicBool,
    /// The latest traffic that was not upkeep.
    noted: Mutex<String>,
    pub(crate) refusals: Mutex<Refusals>,
    pub(crate) refusals_changed: Notify,
}

enum Failure {
    /// The server did nothing with the request.
    Unseen(h2::Error),
    /// The server may have carried the request out.
    Cut(h2::Error),
    Final(Status),
}

impl Session {
    pub(crate) async fn open(upstream: Upstream, identity: Identity, on_activity: OnActivity) -> Result<Self, Error> {
        let pass = upstream.pass();
        let tokens = Tokens::open(&upstream, identity).await?;
        Ok(Self {
            buffers: Buffers::new(upstream.buffered_bytes()),
            upstream,
            pass,
            tokens,
            turns: Turns::new(),
            first_request: OnceLock::new(),
            on_activity,
            awake_since: watch::Sender::new(Some(tokio::time::Instant::now())),
            holds_timeouts: AtomicBool::new(false),
            noted: Mutex::default(),
            refusals: Mutex::default(),
            refusals_changed: Notify::new(),
        })
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.tokens.identity
    }

    pub(crate) fn note(&self, what: &str, path: &str) {
        let mut noted = self.noted.lock();
        noted.clear();
        noted.extend([what, " ", &path[..path.floor_char_boundary(NOTED_BYTES)]]);
    }

    pub(crate) fn noted(&self) -> String {
        self.noted.lock().clone()
    }

    pub(crate) fn report(&self, activity: Activity) {
        (self.on_activity)(activity);
    }

    pub(crate) fn set_asleep(&self, asleep: bool) {
        self.awake_since.send_replace((!asleep).then(tokio::time::Instant::now));
    }

    pub(crate) fn awake_since(&self) -> Option<tokio::time::Instant> {
        *self.awake_since.borrow()
    }

    pub(crate) fn hold_timeouts(&self, hold: bool) {
        self.holds_timeouts.store(hold, Relaxed);
    }

    pub(crate) fn holds_timeouts(&self) -> bool {
        self.holds_timeouts.load(Relaxed)
    }

    pub(crate) async fn awake(&self) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.awake_since.subscribe().wait_for(Option::is_some).await;
    }

    /// Waits until a guest that would not hold its timeouts has slept, and is awake again.
    pub(crate) async fn next_wake(&self) {
        let is_asleep = |since: &Option<_>| since.is_none() && !self.holds_timeouts();
        let _ = self.awake_since.subscribe().wait_for(is_asleep).await;
        self.awake().await;
    }

    pub(crate) fn fault(&self) -> watch::Receiver<Option<Error>> {
        self.tokens.fault()
    }

    pub(crate) fn first_request(&self) -> Option<Instant> {
        self.first_request.get().copied()
    }

    pub(crate) fn is_fenced(&self) -> bool {
        !self.pass.is_valid()
    }

    pub(crate) fn saw_version(&self, version: &str) {
        self.pass.saw_version(version);
    }

    pub(crate) fn timing(&self) -> &Timing {
        self.upstream.timing()
    }

    /// Sends a request as the ServiceAccount when its turn comes.
    pub(crate) async fn send(&self, head: &Head, body: &mut Upload) -> Answer {
        self.first_request.get_or_init(Instant::now);
        self.turns.take(self.upstream.traffic(), std::pin::pin!(self.send_now(head, body))).await
    }

    /// [`send`](Self::send), for an answer that is read whole.
    pub(crate) async fn exchange(&self, head: &Head, body: &mut Upload) -> Result<Response<Bytes>, Status> {
        let ((parts, mut download), mut bytes) = (self.send(head, body).await?.into_parts(), BytesMut::new());
        while let Some(data) = download.next().await.map_err(|error| Status::new(StatusCode::BAD_GATEWAY, error))? {
            bytes.extend_from_slice(&data);
            if bytes.len() > MAX_ANSWER_BYTES {
                return Err(Status::new(StatusCode::BAD_GATEWAY, "the answer is too large for a Lease or a review"));
            }
        }
        Ok(Response::from_parts(parts, bytes.freeze()))
    }

    pub(crate) fn verdict(&self) -> Verdict {
        self.refusals.lock().verdict(self.identity())
    }

    /// Notes what RBAC made of a request.
    async fn note_rights(&self, head: &Head, response: &mut Response<Download>) {
        if response.status() == StatusCode::FORBIDDEN {
            let refused = Right::refused(&response.body_mut().peek().await, self.identity());
            if let Some((right, name)) = refused.filter(|_| needs_right(head.path())) {
                self.refusals.lock().add(right, name, tokio::time::Instant::now());
                self.refusals_changed.notify_one();
            }
        } else if !self.refusals.lock().any_allowed && needs_right(head.path()) {
            self.refusals.lock().any_allowed = true;
            self.refusals_changed.notify_one();
        }
    }

    /// Repeats the request only where that cannot do anything twice.
    async fn send_now(&self, head: &Head, body: &mut Upload) -> Answer {
        let (mut repeats, mut renewed) = (0, false);
        loop {
            let token = self.tokens.current(&self.upstream).await?;
            let may_repeat = |body: &Upload| body.can_restart() && repeats < MAX_REPEATS;
            match self.attempt(head, body, token.clone()).await {
                Ok(response) if response.status() == StatusCode::UNAUTHORIZED && !renewed => {
                    self.tokens.discard(&token).await;
                    if !body.can_restart() {
                        // Clients repeat a request after a 429 by themselves.
                        let message = "the ServiceAccount's token had to be renewed; send the request again";
                        return Err(Status::new(StatusCode::TOO_MANY_REQUESTS, message));
                    }
                    renewed = true;
                }
                Ok(mut response) => {
                    self.note_rights(head, &mut response).await;
                    return Ok(response);
                }
                Err(Failure::Unseen(_)) if may_repeat(body) => repeats += 1,
                Err(Failure::Cut(_)) if head.is_read_only() && may_repeat(body) => repeats += 1,
                Err(Failure::Unseen(error)) => return Err(self.upstream.unreachable(error.to_string()).into()),
                Err(Failure::Cut(error)) => {
                    let message = format!("the API server did not answer ({error}); it may have acted on the request");
                    return Err(Status::new(StatusCode::BAD_GATEWAY, message));
                }
                Err(Failure::Final(status)) => return Err(status),
            }
        }
    }

    async fn attempt(&self, head: &Head, body: &mut Upload, token: HeaderValue) -> Result<Response<Download>, Failure> {
        let mut lease = self.upstream.lease().await.map_err(|error| Failure::Final(error.into()))?;
        if !head.is_read_only() {
            self.pass.confirm().await.map_err(|cause| Failure::Final(self.upstream.unreachable(cause).into()))?;
        }
        let request = self.authorised(head, body, token).map_err(Failure::Final)?;
        let (mut answer, stream) = lease.start(request, body.is_empty()).map_err(Failure::Unseen)?;
        let answer = if body.is_empty() {
            answer.await
        } else {
            tokio::select! {
                biased;
                Err(status) = body.send(stream) => return Err(Failure::Final(status)),
                answer = &mut answer => answer,
            }
        };
        match answer {
            Ok(response) => Ok(response.map(|stream| lease.into_download(stream))),
            Err(error) if was_declined(&error) => Err(Failure::Unseen(error)),
            Err(error) => Err(Failure::Cut(error)),
        }
    }

    fn authorised(&self, head: &Head, body: &Upload, token: HeaderValue) -> Result<Request<()>, Status> {
        let mut request = Request::new(());
        *request.method_mut() = head.method.clone();
        *request.uri_mut() = self.upstream.uri(&head.target).map_err(Status::bad_request)?;
        let headers = request.headers_mut();
        headers.extend(head.headers.iter().cloned());
        headers.insert(header::AUTHORIZATION, token);
        if let Some(length @ 1..) = body.length() {
            headers.insert(header::CONTENT_LENGTH, length.into());
        }
        Ok(request)
    }
}

/// Whether HTTP/2 promises that the server did not process the stream.
fn was_declined(error: &h2::Error) -> bool {
    let reason = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(reason)
}
