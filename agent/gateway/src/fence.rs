//! Keeps the operators of a node that has lost its place from writing, however late they notice.
//!
//! A request is checked when it starts. Its bytes may then wait in a buffer, so each connection is checked as well.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use hibernal_client::Stream;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Says whether this node's operators may act.
pub trait Fence: Send + Sync + 'static {
    /// Numbers the unbroken time for which they may, as the clock stands at this very moment. Gateways and
    /// connections last no longer than the one in which they were opened.
    fn tenure(&self) -> Option<u64>;

    /// Succeeds if a write may be sent now, or says why not.
    fn confirm(&self) -> BoxFuture<'_, Result<(), String>>;

    /// Is told of each resource version in a watch. If the datastore goes back behind one, the tenure should end.
    fn saw_version(&self, _version: &str) {}
}

/// The tenure in which something was opened. Without a fence it never ends.
#[derive(Clone)]
pub(crate) struct Pass(Option<(Arc<dyn Fence>, Option<u64>)>);

impl Pass {
    pub(crate) fn new(fence: Option<&Arc<dyn Fence>>) -> Self {
        Self(fence.map(|fence| (fence.clone(), fence.tenure())))
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.0.as_ref().is_none_or(|(fence, tenure)| tenure.is_some() && fence.tenure() == *tenure)
    }

    pub(crate) fn saw_version(&self, version: &str) {
        self.0.iter().filter(|_| self.is_valid()).for_each(|(fence, _)| fence.saw_version(version));
    }

    /// Succeeds if a write may be sent now.
    pub(crate) async fn confirm(&self) -> Result<(), String> {
        if let Some((fence, _)) = &self.0 {
            fence.confirm().await?;
        }
        if self.is_valid() { Ok(()) } else { Err(LOST.into()) }
    }
}

const LOST: &str = "this node has lost its Lease";

/// A connection that sends nothing once its pass has run out.
pub(crate) struct Socket {
    stream: TokioIo<Stream>,
    pass: Pass,
}

impl Socket {
    pub(crate) fn new(stream: Stream, pass: Pass) -> Self {
        Self { stream: TokioIo::new(stream), pass }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !self.pass.is_valid() {
            return Poll::Ready(Err(io::Error::other(LOST)));
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
