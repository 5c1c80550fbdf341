//! A guest's connection, and the answers written to it. Neither keeps a buffer while it waits.

use std::{
    future::poll_fn,
    io::{self, Write},
    mem::{self, MaybeUninit},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Method, StatusCode, Version, header, request::Parts};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::{
    Activity, MAX_HEAD_BYTES,
    request::{connection_has, is_hop_by_hop},
    session::Session,
    status::Status,
};

/// The most that is copied for one write.
const WRITE_BYTES: usize = 32 << 10;

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

pub(crate) struct Guest {
    pub(crate) io: Box<dyn Io>,
    /// Bytes that were read but belong to a request yet to be parsed.
    unread: Bytes,
}

impl Guest {
    pub(crate) fn new(io: impl Io + 'static) -> Self {
        Self { io: Box::new(io), unread: Bytes::new() }
    }

    /// Waits for the start of a request. False if the guest closed the connection instead.
    pub(crate) async fn has_request(&mut self) -> bool {
        !self.unread.is_empty() || poll_fn(|cx| self.poll_read_ahead(cx)).await
    }

    /// Keeps the next requests until the guest closes the connection, or sends more of them than is kept.
    async fn read_ahead(&mut self) {
        while self.unread.len() <= MAX_HEAD_BYTES && poll_fn(|cx| self.poll_read_ahead(cx)).await {}
    }

    /// Discards what the guest sends until it closes the connection.
    async fn drain(&mut self) {
        while poll_fn(|cx| self.poll_read_ahead(cx)).await {
            self.unread = Bytes::new();
            tokio::task::consume_budget().await;
        }
    }

    /// Ends the connection, but lets a guest that is still sending finish, so that it gets to read its answer.
    pub(crate) async fn close(&mut self) {
        if self.io.shutdown().await.is_ok() {
            self.drain().await;
        }
    }

    fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut buffer = ReadBuf::uninit(&mut space);
        let is_open = ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer)).is_ok() && !buffer.filled().is_empty();
        self.unread = [&self.unread, buffer.filled()].concat().into();
        Poll::Ready(is_open)
    }

    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }

    /// Puts back what the parser read beyond the end of a request.
    pub(crate) fn unread(&mut self, surplus: &[u8]) {
        self.unread = [surplus, &self.unread].concat().into();
    }
}

/// How a request must be answered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Manner {
    pub(crate) keep_alive: bool,
    head_only: bool,
    knows_chunks: bool,
}

impl Manner {
    pub(crate) fn of(request: &Parts) -> Self {
        let knows_chunks = request.version == Version::HTTP_11;
        let keep_alive = knows_chunks && !connection_has(&request.headers, "close");
        Self { keep_alive, head_only: request.method == Method::HEAD, knows_chunks }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    NoBody,
    Verbatim,
    Chunked,
}

/// One answer on its way to the guest. Every write is reported first.
pub(crate) struct Reply<'a> {
    guest: &'a mut Guest,
    session: &'a Session,
    manner: Manner,
    framing: Framing,
    /// Bytes gathered for one write, so that the guest is woken once.
    queued: Vec<u8>,
}

impl<'a> Reply<'a> {
    pub(crate) fn new(guest: &'a mut Guest, session: &'a Session, manner: Manner) -> Self {
        Self { guest, session, manner, framing: Framing::NoBody, queued: Vec::new() }
    }

    /// Waits until the guest no longer wants this answer. Cancel-safe.
    pub(crate) async fn abandoned(&mut self) -> io::Error {
        // An early answer may overlap the rest of its request's body, and then is the connection's last.
        if self.manner.keep_alive {
            self.guest.read_ahead().await
        } else {
            self.guest.drain().await
        }
        io::ErrorKind::ConnectionAborted.into()
    }

    pub(crate) fn queue_head(&mut self, code: StatusCode, headers: &HeaderMap) -> io::Result<()> {
        self.framing = if self.manner.head_only || matches!(code.as_u16(), 204 | 304) {
            Framing::NoBody
        } else if self.manner.knows_chunks && !headers.contains_key(header::CONTENT_LENGTH) {
            Framing::Chunked
        } else {
            Framing::Verbatim
        };
        let out = &mut self.queued;
        out.reserve(512);
        write!(out, "HTTP/1.1 {} {}\r\n", code.as_str(), code.canonical_reason().unwrap_or_default())?;
        for (name, value) in headers.iter().filter(|(name, _)| !is_hop_by_hop(name)) {
            for part in [name.as_ref(), b": ".as_slice(), value.as_bytes(), b"\r\n"] {
                out.extend_from_slice(part);
            }
        }
        if self.framing == Framing::Chunked {
            out.extend_from_slice(b"transfer-encoding: chunked\r\n");
        }
        if !self.manner.keep_alive {
            out.extend_from_slice(b"connection: close\r\n");
        }
        out.extend_from_slice(b"\r\n");
        Ok(())
    }

    /// Adds to the body, writing only if much has gathered.
    pub(crate) async fn queue(&mut self, data: &[u8], activity: Activity) -> io::Result<()> {
        for part in data.chunks(WRITE_BYTES) {
            match self.framing {
                Framing::NoBody => {}
                Framing::Verbatim => self.queued.extend_from_slice(part),
                Framing::Chunked => {
                    self.queued.reserve(part.len() + 16);
                    Write::write_fmt(&mut self.queued, format_args!("{:x}\r\n", part.len()))?;
                    self.queued.extend_from_slice(part);
                    self.queued.extend_from_slice(b"\r\n");
                }
            }
            if self.queued.len() >= WRITE_BYTES {
                self.flush(activity).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn flush(&mut self, activity: Activity) -> io::Result<()> {
        let queued = mem::take(&mut self.queued);
        if queued.is_empty() {
            return Ok(());
        }
        self.session.report(activity);
        self.guest.io.write_all(&queued).await?;
        self.guest.io.flush().await
    }

    pub(crate) async fn send(&mut self, data: &[u8], activity: Activity) -> io::Result<()> {
        self.queue(data, activity).await?;
        self.flush(activity).await
    }

    pub(crate) async fn finish(&mut self, activity: Activity) -> io::Result<()> {
        if self.framing == Framing::Chunked {
            self.queued.extend_from_slice(b"0\r\n\r\n");
        }
        self.flush(activity).await
    }

    /// Answers with a failure of the gateway's own. Every client reads JSON, whatever it prefers.
    pub(crate) async fn refuse(&mut self, status: Status, activity: Activity) -> io::Result<()> {
        let body = status.to_json().to_string();
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
        headers.insert(header::CONTENT_LENGTH, body.len().into());
        if status.code == StatusCode::TOO_MANY_REQUESTS {
            headers.insert(header::RETRY_AFTER, 1.into());
        }
        self.queue_head(status.code, &headers)?;
        self.queue(body.as_bytes(), activity).await?;
        self.finish(activity).await
    }
}
