//! As few HTTP/2 connections as the server's stream limit allows.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use h2::{
    Ping, PingPong, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::Request;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{Timing, endpoint::Endpoint, fence::Pass};

/// The most that the host buffers, in each direction, for a request whose reader has stopped.
const STREAM_WINDOW: u32 = 64 << 10;
/// Streams on one connection, whatever the server allows.
const MAX_STREAMS: usize = 4096;
/// Room for every stream's window at once, so that stopped readers never hold up the others.
const CONNECTION_WINDOW: u32 = 4 * MAX_STREAMS as u32 * STREAM_WINDOW;

#[derive(Default)]
pub(crate) struct Pool {
    links: Mutex<Vec<Link>>,
    /// Held while dialling. Keeps the last failure, which everyone who waited for that attempt shares.
    dialling: tokio::sync::Mutex<Option<(Instant, String)>>,
}

/// One connection.
struct Link {
    sender: SendRequest<Bytes>,
    usage: Arc<Usage>,
    pass: Pass,
}

#[derive(Default)]
struct Usage {
    streams: AtomicUsize,
    /// The connection takes no new requests, though it may still serve old ones.
    retired: AtomicBool,
}

impl Pool {
    pub(crate) async fn lease(&self, endpoint: &Endpoint, timing: &Timing) -> Result<Lease, String> {
        match self.spare() {
            Some(lease) => Ok(lease),
            None => Box::pin(self.grow(endpoint, timing)).await,
        }
    }

    fn spare(&self) -> Option<Lease> {
        let mut links = self.links.lock();
        links.retain(|link| !link.usage.retired.load(Relaxed) && link.pass.is_valid());
        links.iter().find(|link| link.has_room()).map(Link::lease)
    }

    async fn grow(&self, endpoint: &Endpoint, timing: &Timing) -> Result<Lease, String> {
        let asked = Instant::now();
        let mut last_failure = self.dialling.lock().await;
        if let Some(lease) = self.spare() {
            return Ok(lease);
        }
        if let Some((_, cause)) = last_failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(cause.clone());
        }
        let cause = match timeout(timing.answer_within, Box::pin(Link::dial(endpoint, *timing))).await {
            Ok(Ok(link)) => {
                let lease = link.lease();
                self.links.lock().push(link);
                return Ok(lease);
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {:?}", timing.answer_within),
        };
        *last_failure = Some((Instant::now(), cause.clone()));
        Err(cause)
    }
}

impl Link {
    async fn dial(endpoint: &Endpoint, timing: Timing) -> std::io::Result<Self> {
        let pass = endpoint.pass();
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(STREAM_WINDOW as usize)
            .enable_push(false)
            // Frames that cross a cancelled watch count as errors, and must not add up to a closed connection.
            .max_local_error_reset_streams(None)
            .handshake(endpoint.connect(pass.clone(), timing).await?)
            .await
            .map_err(std::io::Error::other)?;
        let mut pings = connection.ping_pong().expect("a new connection has its ping handle");

        // The server's settings, and with them its stream limit, arrive before the first pong.
        tokio::select! {
            pong = pings.ping(Ping::opaque()) => pong.map_err(std::io::Error::other)?,
            _ = &mut connection => return Err(std::io::Error::other("it closed the connection")),
        };

        let usage = Arc::new(Usage::default());
        let link = Self { sender, usage: usage.clone(), pass };
        tokio::spawn(hibernal_base::essential("a connection to the API server", async move {
            tokio::select! {
                result = &mut connection => tracing::debug!(?result, "a connection to the API server ended"),
                () = until_silent(pings, timing) => tracing::warn!("the API server stopped answering; reconnecting"),
            }
            usage.retired.store(true, Relaxed);
        }));
        Ok(link)
    }

    /// A tenth is left free, because the server counts a cancelled stream until it has heard of that.
    fn has_room(&self) -> bool {
        let limit = self.sender.current_max_send_streams().min(MAX_STREAMS);
        self.usage.streams.load(Relaxed) < limit - limit / 10
    }

    fn lease(&self) -> Lease {
        self.usage.streams.fetch_add(1, Relaxed);
        Lease { sender: self.sender.clone(), usage: self.usage.clone() }
    }
}

async fn until_silent(mut pings: PingPong, timing: Timing) {
    loop {
        sleep(timing.ping_every).await;
        if !matches!(timeout(timing.answer_within, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
            return;
        }
    }
}

/// Room for one stream on a connection.
pub(crate) struct Lease {
    sender: SendRequest<Bytes>,
    usage: Arc<Usage>,
}

impl Lease {
    /// Sends a request's head. After an error the server has seen nothing of it.
    pub(crate) fn start(
        &mut self,
        head: Request<()>,
        is_whole: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        self.sender.send_request(head, is_whole).inspect_err(|_| self.usage.retired.store(true, Relaxed))
    }

    pub(crate) fn into_download(self, stream: RecvStream) -> Download {
        Download { stream, peeked: None, _lease: self }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.usage.streams.fetch_sub(1, Relaxed);
    }
}

/// The body of an answer from the API server. Dropping it cancels the request.
pub(crate) struct Download {
    stream: RecvStream,
    /// Boxed, because every idle watch has this field.
    peeked: Option<Box<Result<Option<Bytes>, h2::Error>>>,
    _lease: Lease,
}

impl Download {
    /// What [`next`](Self::next) will give, or nothing.
    pub(crate) async fn peek(&mut self) -> Bytes {
        let next = self.next().await;
        self.peeked.insert(Box::new(next)).iter().flatten().next().cloned().unwrap_or_default()
    }

    /// The next bytes, or `None` at the body's proper end. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, h2::Error> {
        if let Some(peeked) = self.peeked.take() {
            return *peeked;
        }
        let Some(data) = self.stream.data().await.transpose()? else { return Ok(None) };
        self.stream.flow_control().release_capacity(data.len())?;
        Ok(Some(data))
    }
}
