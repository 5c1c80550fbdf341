//! The `wasi:io` streams of an open file.

use bytes::Bytes;
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

use crate::FileError;
use crate::files::Node;
use crate::limits::MAX_TRANSFER_BYTES;

/// A file, and where in it the next byte is read.
pub(super) struct Reader(pub(super) Node, pub(super) u64);
/// A file, and where in it the next byte is written. `None` is its end.
pub(super) struct Writer(pub(super) Node, pub(super) Option<u64>);

/// `filesystem-error-code` turns this back into a code.
fn failed(error: FileError) -> StreamError {
    StreamError::LastOperationFailed(wasmtime::Error::new(error))
}

#[async_trait::async_trait]
impl Pollable for Reader {
    async fn ready(&mut self) {}
}

impl InputStream for Reader {
    fn read(&mut self, limit: usize) -> StreamResult<Bytes> {
        if self.1 >= self.0.size() {
            return Err(StreamError::Closed);
        }
        let bytes = self.0.read(self.1, limit.min(MAX_TRANSFER_BYTES)).map_err(failed)?;
        self.1 += bytes.len() as u64;
        Ok(bytes)
    }
}

#[async_trait::async_trait]
impl Pollable for Writer {
    async fn ready(&mut self) {}
}

impl OutputStream for Writer {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let end = self.0.write(self.1, &bytes).map_err(failed)?;
        self.1 = self.1.and(Some(end));
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_TRANSFER_BYTES)
    }
}
