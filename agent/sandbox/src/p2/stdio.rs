//! A component's standard output and standard error, which never block.

use bytes::Bytes;
use wasmtime::Result;
use wasmtime::component::{HasData, Resource, ResourceTable};
use wasmtime_wasi::p2::bindings::cli::{stderr, stdout};
use wasmtime_wasi::p2::{DynOutputStream, OutputStream, Pollable, StreamError, StreamResult};

use crate::Output;
use crate::limits::MAX_TRANSFER_BYTES;

struct Console(Output);

#[async_trait::async_trait]
impl Pollable for Console {
    async fn ready(&mut self) {}
}

impl OutputStream for Console {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        if bytes.len() > MAX_TRANSFER_BYTES {
            return Err(StreamError::trap("a write was larger than check-write permitted"));
        }
        (self.0)(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_TRANSFER_BYTES)
    }
}

/// What output uses of a store.
pub(super) struct Stdio<'a> {
    pub(super) table: &'a mut ResourceTable,
    pub(super) output: &'a Output,
}

impl HasData for Stdio<'static> {
    type Data<'a> = Stdio<'a>;
}

impl stdout::Host for Stdio<'_> {
    fn get_stdout(&mut self) -> Result<Resource<DynOutputStream>> {
        Ok(self.table.push::<DynOutputStream>(Box::new(Console(self.output.clone())))?)
    }
}

impl stderr::Host for Stdio<'_> {
    fn get_stderr(&mut self) -> Result<Resource<DynOutputStream>> {
        stdout::Host::get_stdout(self)
    }
}
