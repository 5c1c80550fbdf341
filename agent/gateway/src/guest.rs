//! A guest's connection. It keeps no buffer while it waits.

use std::{
    future::poll_fn,
    io::{self},
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

/// The most that a request line and its headers may take together.
pub const MAX_HEAD_BYTES: usize = 64 << 10;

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
    pub(crate) async fn read_ahead(&mut self) {
        while self.unread.len() <= MAX_HEAD_BYTES && poll_fn(|cx| self.poll_read_ahead(cx)).await {}
    }

    /// Discards what the guest sends until it closes the connection.
    pub(crate) async fn drain(&mut self) {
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
