//! The answers written to a guest. None keeps a buffer while it waits.

use std::{
    io::{self, Write},
    mem::{self},
};

use futures::FutureExt;
use http::{HeaderMap, Method, StatusCode, Version, header, request::Parts};
use tokio::io::AsyncWriteExt;

use crate::{
    Activity,
    guest::Guest,
    request::{connection_has, is_hop_by_hop},
    session::{Answer, Session},
    status::Status,
};

/// The most that is copied for one write.
const WRITE_BYTES: usize = 32 << 10;

/// How a request must be answered.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReplyMode {
    pub(crate) keep_alive: bool,
    head_only: bool,
    knows_chunks: bool,
}

impl ReplyMode {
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
    mode: ReplyMode,
    framing: Framing,
    /// Bytes gathered for one write, so that the guest is woken once.
    queued: Vec<u8>,
}

impl<'a> Reply<'a> {
    pub(crate) fn new(guest: &'a mut Guest, session: &'a Session, mode: ReplyMode) -> Self {
        Self { guest, session, mode, framing: Framing::NoBody, queued: Vec::new() }
    }

    /// Waits until the guest no longer wants this answer. Cancel-safe.
    pub(crate) async fn abandoned(&mut self) -> io::Error {
        // An early answer may overlap the rest of its request's body, and then is the connection's last.
        if self.mode.keep_alive {
            self.guest.read_ahead().await
        } else {
            self.guest.drain().await
        }
        io::ErrorKind::ConnectionAborted.into()
    }

    pub(crate) fn queue_head(&mut self, code: StatusCode, headers: &HeaderMap) -> io::Result<()> {
        self.framing = if self.mode.head_only || matches!(code.as_u16(), 204 | 304) {
            Framing::NoBody
        } else if self.mode.knows_chunks && !headers.contains_key(header::CONTENT_LENGTH) {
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
        if !self.mode.keep_alive {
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

/// Passes an answer on as it arrives, and no faster than the guest reads.
pub(crate) async fn relay(mut reply: Reply<'_>, answer: Answer, activity: Activity) -> io::Result<()> {
    let mut body = match answer {
        Ok(response) => {
            reply.queue_head(response.status(), response.headers())?;
            response.into_body()
        }
        Err(status) => return reply.refuse(status, activity).await,
    };
    loop {
        let next = match body.next().now_or_never() {
            Some(next) => next,
            None => {
                reply.flush(activity).await?;
                tokio::select! {
                    biased;
                    next = body.next() => next,
                    error = reply.abandoned() => return Err(error),
                }
            }
        };
        match next {
            Ok(Some(data)) => reply.queue(&data, activity).await?,
            Ok(None) => return reply.finish(activity).await,
            Err(error) => {
                reply.flush(activity).await?;
                return Err(io::Error::other(error));
            }
        }
    }
}
