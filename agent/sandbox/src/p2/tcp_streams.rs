//! The two `wasi:io` streams of a connected socket.

use std::io::ErrorKind;
use std::sync::Arc;

use bytes::Bytes;
use hibernal_net::Stream;
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

use crate::wait::Shared;

pub(super) struct Reader(pub(super) Arc<Stream>, pub(super) Arc<Shared>);
pub(super) struct Writer(pub(super) Arc<Stream>, pub(super) Arc<Shared>);

#[async_trait::async_trait]
impl Pollable for Reader {
    async fn ready(&mut self) {
        self.1.wait_for(|cx| self.0.poll_readable(cx)).await;
    }
}

impl InputStream for Reader {
    fn read(&mut self, limit: usize) -> StreamResult<Bytes> {
        let mut bytes = Vec::new();
        match self.0.try_read(limit, |part| bytes.extend_from_slice(part)) {
            Ok(0) if limit > 0 => Err(StreamError::Closed),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(StreamError::LastOperationFailed(error.into())),
            _ => Ok(bytes.into()),
        }
    }
}

#[async_trait::async_trait]
impl Pollable for Writer {
    async fn ready(&mut self) {
        self.1.wait_for(|cx| self.0.poll_writable(cx)).await;
    }
}

impl OutputStream for Writer {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        if bytes.len() > self.check_write()? {
            return Err(StreamError::trap("a write was larger than check-write permitted"));
        }
        match self.0.try_write([&bytes[..]]) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(StreamError::Closed),
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        self.0.room().map_err(|_| StreamError::Closed)
    }
}
