//! A request's body: kept whole if it is small, so that it can be sent again, and streamed otherwise.

use std::future::poll_fn;

use bytes::Bytes;
use h2::SendStream;
use hibernal_base::root_cause;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use crate::status::Status;

/// The largest request body. The API server's own limit is 3 MiB.
pub const MAX_BODY_BYTES: u64 = 16 << 20;
/// Bodies up to this size are kept until they are answered.
const KEPT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Upload {
    start: Bytes,
    /// What the guest has yet to send.
    rest: Option<Incoming>,
    declared_length: Option<u64>,
    received: u64,
}

impl Upload {
    pub(crate) fn new(body: Incoming) -> Self {
        let declared_length = body.size_hint().exact();
        Self { declared_length, rest: (!body.is_end_stream()).then_some(body), ..Self::default() }
    }

    /// A body of the gateway's own.
    pub(crate) fn whole(bytes: Bytes) -> Self {
        Self { received: bytes.len() as u64, start: bytes, ..Self::default() }
    }

    /// Replaces a body that is kept whole by what `edit` makes of it, if anything.
    pub(crate) fn edit(&mut self, edit: impl FnOnce(&[u8]) -> Option<Vec<u8>>) {
        if self.is_read()
            && self.can_restart()
            && let Some(edited) = edit(&self.start)
        {
            *self = Self::whole(edited.into());
        }
    }

    /// Reads as much as is kept.
    pub(crate) async fn read_start(&mut self) -> Result<(), Status> {
        check_size(self.declared_length.unwrap_or(0))?;
        let mut start = Vec::new();
        while start.len() < KEPT_BYTES
            && let Some(data) = self.read().await?
        {
            start.extend_from_slice(&data);
        }
        self.start = start.into();
        Ok(())
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Status> {
        let Some(body) = &mut self.rest else { return Ok(None) };
        let frame = body.frame().await.transpose();
        let frame = frame.map_err(|error| Status::bad_request(format!("bad request body: {}", root_cause(&error))))?;
        if frame.is_none() || body.is_end_stream() {
            self.rest = None;
        }
        let Some(frame) = frame else { return Ok(None) };
        let data = frame.into_data().unwrap_or_default();
        self.received += data.len() as u64;
        check_size(self.received)?;
        Ok(Some(data))
    }

    /// Whether the guest has sent all of it.
    pub(crate) fn is_read(&self) -> bool {
        self.rest.is_none()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.is_read() && self.received == 0
    }

    /// Whether nothing has been read that was not also kept.
    pub(crate) fn can_restart(&self) -> bool {
        self.received == self.start.len() as u64
    }

    pub(crate) fn length(&self) -> Option<u64> {
        if self.is_read() { Some(self.received) } else { self.declared_length }
    }

    /// Sends the body as fast as the server takes it. If the stream fails, its answer will say why.
    pub(crate) async fn send(&mut self, mut stream: SendStream<Bytes>) -> Result<(), Status> {
        let mut data = self.start.clone();
        while stream.send_data(data, self.is_read()).is_ok() && !self.is_read() {
            stream.reserve_capacity(1);
            while stream.capacity() == 0 {
                if !matches!(poll_fn(|cx| stream.poll_capacity(cx)).await, Some(Ok(_))) {
                    return Ok(());
                }
            }
            data = self.read().await?.unwrap_or_default();
        }
        Ok(())
    }
}

fn check_size(bytes: u64) -> Result<(), Status> {
    if bytes > MAX_BODY_BYTES {
        let message = format!("a request's body may hold at most {MAX_BODY_BYTES} bytes");
        return Err(Status::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(())
}
