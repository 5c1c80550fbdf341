//! Reads one request with hyper, then takes the connection back.
//!
//! A hyper connection owns at least 16 KiB of buffers for as long as it lives, and keeps what a large request added.
//! Guests' connections are idle nearly always, so each request gets a hyper connection that ends once it is read.

use std::{
    convert::Infallible,
    future::{Pending, pending, poll_fn},
    io,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::{body::Incoming, server::conn::http1, service::Service};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{MAX_HEAD_BYTES, guest::Guest, status::Status};

/// The number of headers that hyper accepts unless told otherwise.
const MAX_HEADERS: usize = 100;

/// Why there is no request to answer.
pub(crate) enum Rejection {
    /// The guest closed the connection.
    Gone,
    /// What it sent is not HTTP/1.1, or is too large.
    Malformed(Status),
}

/// Parses the next request and runs `handle` on it, feeding it the body meanwhile.
pub(crate) async fn receive<F: Future>(
    guest: &mut Guest,
    handle: impl FnOnce(Request<Incoming>) -> F,
) -> Result<F::Output, Rejection> {
    let slot = Slot::default();
    let mut connection = http1::Builder::new()
        .max_buf_size(MAX_HEAD_BYTES)
        .max_header_size(MAX_HEAD_BYTES)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(Borrowed { guest, slot: &slot }), Forwarder(&slot));

    let request = poll_fn(|cx| match connection.poll_without_shutdown(cx) {
        Poll::Ready(ending) => Poll::Ready(Err(rejection(ending))),
        Poll::Pending => slot.request.lock().take().map_or(Poll::Pending, |request| Poll::Ready(Ok(request))),
    });
    let handling = handle(request.await?);
    let output = tokio::select! {
        biased;
        output = handling => output,
        _ = poll_fn(|cx| connection.poll_without_shutdown(cx)) => return Err(Rejection::Gone),
    };

    let parts = connection.into_parts();
    parts.io.into_inner().guest.unread(&parts.read_buf);
    Ok(output)
}

fn rejection(ending: hyper::Result<()>) -> Rejection {
    match ending {
        Err(error) if error.is_parse_too_large() => Rejection::Malformed(Status::new(
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            format!("a request's head may hold at most {MAX_HEAD_BYTES} bytes and {MAX_HEADERS} headers"),
        )),
        Err(error) if error.is_parse() => {
            Rejection::Malformed(Status::bad_request(format!("{error}; send plain HTTP/1.1, without TLS")))
        }
        _ => Rejection::Gone,
    }
}

#[derive(Default)]
struct Slot {
    request: Mutex<Option<Request<Incoming>>>,
    was_filled: AtomicBool,
}

/// A service that passes the request on and never answers.
struct Forwarder<'a>(&'a Slot);

impl Service<Request<Incoming>> for Forwarder<'_> {
    type Response = Response<Empty<Bytes>>;
    type Error = Infallible;
    type Future = Pending<Result<Self::Response, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        *self.0.request.lock() = Some(request);
        self.0.was_filled.store(true, Relaxed);
        pending()
    }
}

/// The connection as hyper sees it. Its `100 Continue` gets through; its bodiless answer to a bad head does not.
struct Borrowed<'a> {
    guest: &'a mut Guest,
    slot: &'a Slot,
}

impl AsyncRead for Borrowed<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.guest.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Borrowed<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.slot.was_filled.load(Relaxed) {
            Pin::new(&mut self.guest.io).poll_write(cx, data)
        } else {
            Poll::Ready(Ok(data.len()))
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest.io).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
