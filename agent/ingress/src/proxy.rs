//! Carries the connections that reach an operator's host ports into its present guest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use hibernal_net::{Entrance, NetError, Stream, relay};
use http::{Request, Response, header};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::Owner;
use crate::scrape::{self, Key, Reply, Scrapes};

/// The most connections into one operator. It leaves the guest half of its sockets.
const MAX_CONNECTIONS: usize = hibernal_net::MAX_SOCKETS / 2;
/// How long a connection may be silent.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a connection waits for a guest that is not listening yet, and how often it looks.
const START_UP: Duration = Duration::from_secs(10);
const START_UP_POLL: Duration = Duration::from_millis(50);
/// How long a caller's first bytes are waited for, and how many are looked at. In some protocols the server begins.
const FIRST_BYTES: (Duration, usize) = (Duration::from_millis(100), 64);

pub struct Proxy {
    owner: Arc<dyn Owner>,
    pub guest: Mutex<Entrance>,
    places: Semaphore,
    scrapes: Scrapes,
}

impl Proxy {
    pub fn new(owner: Arc<dyn Owner>) -> Self {
        Self { owner, guest: Mutex::default(), places: Semaphore::new(MAX_CONNECTIONS), scrapes: Scrapes::default() }
    }

    /// Nothing on a port that is `only_for_metrics` counts as work.
    pub async fn carry(&self, socket: impl AsyncRead + AsyncWrite + Unpin, port: u16, only_for_metrics: bool) {
        let Ok(_place) = self.places.try_acquire() else { return self.owner.refused() };
        let mut socket = BufReader::with_capacity(FIRST_BYTES.1, socket);
        if matches!(timeout(FIRST_BYTES.0, socket.fill_buf()).await, Ok(Ok(bytes)) if scrape::begins(bytes)) {
            let service = service_fn(|request| self.scrape(port, request));
            let serving = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            let _ = timeout(IDLE_TIMEOUT, Box::pin(serving)).await;
        } else if let Some(stream) = self.enter(port).await {
            let work = || {
                if !only_for_metrics {
                    self.owner.worked(port);
                }
            };
            work();
            relay(stream, socket, Some(IDLE_TIMEOUT), work).await;
        }
    }

    async fn scrape(&self, port: u16, request: Request<Incoming>) -> Result<Reply> {
        let (key, asked) = (Key::of(port, &request), Instant::now());
        let is_unchanged = |(asked, answered)| self.owner.has_slept_since(asked, answered);
        if let Some(reply) = self.scrapes.recall(&key, asked, is_unchanged) {
            return Ok(reply);
        }
        let stream = self.enter(port).await.context("the guest does not listen")?;
        let mut request = request.map(drop);
        // Compressing would fill the guest's heap, and so the disk.
        for name in [header::ACCEPT_ENCODING, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
            request.headers_mut().remove(name);
        }
        Ok(self.scrapes.pass(key, ask(stream, request).await?, || (asked, Instant::now())).await?)
    }

    async fn enter(&self, port: u16) -> Option<Stream> {
        let entering = async {
            loop {
                let entrance = self.guest.lock().clone();
                match entrance.connect(port) {
                    Err(NetError::Refused) => sleep(START_UP_POLL).await,
                    entered => return entered.ok(),
                }
            }
        };
        let entered = timeout(START_UP, entering).await.ok().flatten();
        if entered.is_none() {
            self.owner.refused();
        }
        entered
    }
}

/// Sends a guest one request that has no body, on a connection that ends with the answer.
pub async fn ask(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    mut request: Request<()>,
) -> hyper::Result<Response<Incoming>> {
    request.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request.map(|()| Empty::<Bytes>::new())).await
}
