//! Carries the connections that reach an operator's host ports into its present guest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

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

use super::scrape::{self, Key, Reply, Scrapes};
use crate::clock::Clock;
use crate::operator::Operator;
use crate::traffic::{Source, Traffic};

/// The most connections into one operator. It leaves the guest half of its sockets.
const MAX_CONNECTIONS: usize = hibernal_net::MAX_SOCKETS / 2;
/// How long a connection may be silent.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a connection waits for a guest that is not listening yet, and how often it looks.
const START_UP: Duration = Duration::from_secs(10);
const START_UP_POLL: Duration = Duration::from_millis(50);
/// How long a caller's first bytes are waited for, and how many are looked at. In some protocols the server begins.
const FIRST_BYTES: (Duration, usize) = (Duration::from_millis(100), 64);

pub struct Inlet {
    operator: Arc<Operator>,
    clock: Clock,
    guest: Mutex<(Entrance, Option<Arc<Traffic>>)>,
    places: Semaphore,
    scrapes: Scrapes,
}

impl Inlet {
    pub fn new(operator: Arc<Operator>, clock: Clock) -> Self {
        Self {
            operator,
            clock,
            guest: Mutex::default(),
            places: Semaphore::new(MAX_CONNECTIONS),
            scrapes: Scrapes::default(),
        }
    }

    /// Sends new connections to a guest.
    pub fn lead_to(&self, entrance: Entrance, traffic: Arc<Traffic>) {
        *self.guest.lock() = (entrance, Some(traffic));
    }

    /// Nothing on a port that is `only_for_metrics` counts as work.
    pub async fn carry(&self, socket: impl AsyncRead + AsyncWrite + Unpin, port: u16, only_for_metrics: bool) {
        let Ok(_place) = self.places.try_acquire() else { return self.count_refusal() };
        let mut socket = BufReader::with_capacity(FIRST_BYTES.1, socket);
        if matches!(timeout(FIRST_BYTES.0, socket.fill_buf()).await, Ok(Ok(bytes)) if scrape::begins(bytes)) {
            let service = service_fn(|request| self.scrape(port, request));
            let serving = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            let _ = timeout(IDLE_TIMEOUT, Box::pin(serving)).await;
        } else if let Some((stream, traffic)) = self.enter(port).await {
            let work = || {
                if !only_for_metrics {
                    traffic.work(Source::Inbound(port));
                }
            };
            work();
            relay(stream, socket, Some(IDLE_TIMEOUT), work).await;
        }
    }

    async fn scrape(&self, port: u16, request: Request<Incoming>) -> Result<Reply> {
        let (key, asked) = (Key::of(port, &request), self.clock.now());
        let is_unchanged = |span| self.operator.running().is_some_and(|running| running.has_slept_since(span));
        if let Some(reply) = self.scrapes.recall(&key, asked, is_unchanged) {
            return Ok(reply);
        }
        let (stream, _) = self.enter(port).await.context("the guest does not listen")?;
        let mut request = request.map(drop);
        // Compressing would fill the guest's heap, and so the disk.
        for name in [header::ACCEPT_ENCODING, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
            request.headers_mut().remove(name);
        }
        Ok(self.scrapes.pass(key, ask(stream, request).await?, || (asked, self.clock.now())).await?)
    }

    async fn enter(&self, port: u16) -> Option<(Stream, Arc<Traffic>)> {
        let entering = async {
            loop {
                let (entrance, traffic) = self.guest.lock().clone();
                match entrance.connect(port) {
                    Err(NetError::Refused) => sleep(START_UP_POLL).await,
                    entered => return entered.ok().zip(traffic),
                }
            }
        };
        let entered = timeout(START_UP, entering).await.ok().flatten();
        if entered.is_none() {
            self.count_refusal();
        }
        entered
    }

    fn count_refusal(&self) {
        self.operator.counters.refused_connections.fetch_add(1, Relaxed);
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
