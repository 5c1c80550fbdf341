//! A bounded byte stream between two ends.
//!
//! Unlike `tokio::io::duplex`, it reports readiness without consuming data, as WASI's polling needs, and an empty
//! stream holds no buffer.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

use crate::NetError;

/// The most bytes that wait in one direction of a stream.
pub const BUFFER_BYTES: usize = 64 << 10;

/// One direction.
#[derive(Default)]
struct Pipe {
    data: VecDeque<u8>,
    closed: bool,
    /// Takes nothing yet, because the connection is still being made.
    opening: bool,
    /// What the reader gets in place of the end of the stream.
    fault: Option<NetError>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Pipe {
    fn close(&mut self) {
        self.closed = true;
        wake(&mut self.reader);
        wake(&mut self.writer);
    }

    fn room(&self) -> io::Result<usize> {
        if self.closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        Ok(if self.opening { 0 } else { BUFFER_BYTES - self.data.len() })
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

struct Connection {
    pipes: [Mutex<Pipe>; 2],
    _permit: OwnedSemaphorePermit,
}

/// One end of a connection. Dropping it closes both directions.
pub struct Stream {
    connection: Arc<Connection>,
    side: usize,
    /// Counts this end against the sockets of the guest that opened it.
    pub(crate) socket: Option<OwnedSemaphorePermit>,
}

impl Stream {
    pub(crate) fn pair(permit: OwnedSemaphorePermit) -> (Self, Self) {
        let connection = Arc::new(Connection { pipes: Default::default(), _permit: permit });
        (Self { connection: connection.clone(), side: 0, socket: None }, Self { connection, side: 1, socket: None })
    }

    fn incoming(&self) -> MutexGuard<'_, Pipe> {
        self.connection.pipes[self.side].lock()
    }

    fn outgoing(&self) -> MutexGuard<'_, Pipe> {
        self.connection.pipes[1 - self.side].lock()
    }

    /// Hands at most `limit` waiting bytes to `sink`, in order, and counts them. 0 is the end of the stream, and
    /// `WouldBlock` means that nothing has arrived.
    pub fn try_read(&self, limit: usize, mut sink: impl FnMut(&[u8])) -> io::Result<usize> {
        let mut pipe = self.incoming();
        if pipe.data.is_empty() && !pipe.closed {
            return Err(ErrorKind::WouldBlock.into());
        }
        if let Some(fault) = pipe.fault.filter(|_| pipe.data.is_empty()) {
            return Err(io::Error::other(fault));
        }
        let count = limit.min(pipe.data.len());
        let (front, back) = pipe.data.as_slices();
        let from_front = count.min(front.len());
        sink(&front[..from_front]);
        sink(&back[..count - from_front]);
        if count == pipe.data.len() {
            pipe.data = VecDeque::new();
        } else {
            pipe.data.drain(..count);
        }
        wake(&mut pipe.writer);
        Ok(count)
    }

    /// Writes as much of `parts` as fits. `WouldBlock` means that nothing does.
    pub fn try_write<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>) -> io::Result<usize> {
        let mut pipe = self.outgoing();
        let room = pipe.room()?;
        if room == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let mut count = 0;
        for part in parts {
            let part = &part[..part.len().min(room - count)];
            pipe.data.extend(part);
            count += part.len();
        }
        if count > 0 {
            wake(&mut pipe.reader);
        }
        Ok(count)
    }

    /// How many bytes a write would take now.
    pub fn room(&self) -> io::Result<usize> {
        self.outgoing().room()
    }

    /// Ready, with the number of waiting bytes, when a read would not block.
    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let mut pipe = self.incoming();
        if pipe.data.is_empty() && !pipe.closed {
            pipe.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(pipe.data.len())
    }

    /// Ready, with the room, when a write would not block.
    pub fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let mut pipe = self.outgoing();
        match pipe.room() {
            Ok(0) => {
                pipe.writer = Some(cx.waker().clone());
                Poll::Pending
            }
            room => Poll::Ready(room.unwrap_or(0)),
        }
    }

    /// Ready when the connection has been made, or has failed to be.
    pub fn poll_open(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.outgoing().opening { self.poll_writable(cx).map(drop) } else { Poll::Ready(()) }
    }

    /// Whether the connection could be made. `None` while that is still being tried.
    pub fn opened(&self) -> Option<Result<(), NetError>> {
        let (opening, closed) = {
            let pipe = self.outgoing();
            (pipe.opening, pipe.closed)
        };
        match (opening, closed) {
            (false, _) => Some(Ok(())),
            (true, false) => None,
            (true, true) => Some(Err(self.incoming().fault.unwrap_or(NetError::Reset))),
        }
    }

    /// Holds back the other end's writes until [`open`](Self::open).
    pub(crate) fn hold(&self) {
        self.incoming().opening = true;
    }

    pub(crate) fn open(&self) {
        let mut pipe = self.incoming();
        pipe.opening = false;
        wake(&mut pipe.writer);
    }

    /// Ends the connection. The other end reads what was written, and then `error`.
    pub(crate) fn fail(&self, error: NetError) {
        let mut pipe = self.outgoing();
        if !pipe.closed {
            pipe.fault = Some(error);
            pipe.close();
        }
        drop(pipe);
        self.close_read();
    }

    /// Writes all of `bytes`.
    pub(crate) async fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            poll_fn(|cx| self.poll_writable(cx)).await;
            bytes = &bytes[self.try_write([bytes])?..];
        }
        Ok(())
    }

    /// Returns once the other end reads no more. Only the task that writes may wait for this.
    pub(crate) async fn abandoned(&self) {
        poll_fn(|cx| {
            let mut pipe = self.outgoing();
            pipe.writer = Some(cx.waker().clone());
            if pipe.closed { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    /// Discards what is waiting, and makes the other end's writes fail.
    pub fn close_read(&self) {
        let mut pipe = self.incoming();
        pipe.data = VecDeque::new();
        pipe.close();
    }

    /// Lets the other end read what was written, and then the end of the stream.
    pub fn close_write(&self) {
        self.outgoing().close();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close_read();
        self.close_write();
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_readable(cx));
        Poll::Ready(self.try_read(buf.remaining(), |bytes| buf.put_slice(bytes)).map(drop))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_writable(cx));
        Poll::Ready(self.try_write(bufs.iter().map(|buf| &**buf)))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close_write();
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::Semaphore;

    use super::*;

    pub(crate) fn pair() -> (Stream, Stream) {
        Stream::pair(Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap())
    }

    #[tokio::test]
    async fn bytes_arrive_whole_and_in_order_however_they_are_cut() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let sent: Vec<u8> = (0..300_000).map(|_| rng.u8(..)).collect();
            let (mut near, mut far) = pair();
            let (write_size, read_size) = (rng.usize(1..100_000), rng.usize(1..100_000));
            let write = async {
                for chunk in sent.chunks(write_size) {
                    near.write_all(chunk).await.unwrap();
                }
                near.shutdown().await.unwrap();
            };
            let read = async {
                let (mut received, mut buffer) = (Vec::new(), vec![0; read_size]);
                while let count @ 1.. = far.read(&mut buffer).await.unwrap() {
                    received.extend_from_slice(&buffer[..count]);
                }
                received
            };
            assert!(tokio::join!(write, read).1 == sent, "seed {seed}");
        }
    }

    #[test]
    fn the_buffer_is_bounded_and_freed_when_empty() {
        let (near, far) = pair();
        assert_eq!(near.try_write([&vec![1; 2 * BUFFER_BYTES][..]]).unwrap(), BUFFER_BYTES);
        assert_eq!(near.try_write([&[1][..]]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(far.try_read(usize::MAX, |_| ()).unwrap(), BUFFER_BYTES);
        assert_eq!(far.incoming().data.capacity(), 0);
    }

    #[test]
    fn a_dropped_end_leaves_its_bytes_and_refuses_more() {
        let (near, far) = pair();
        near.try_write([&b"bye"[..]]).unwrap();
        drop(near);
        assert_eq!(far.try_write([&b"x"[..]]).unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(far.try_read(10, |_| ()).unwrap(), 3);
        assert_eq!(far.try_read(10, |_| ()).unwrap(), 0);
    }
}
