//! A guest's listener. tokio's own calls `fcntl` on each socket that it accepts, which the WASI libc of Rust 1.95
//! does not support.

use std::io;
use std::mem::ManuallyDrop;
use std::net::{self, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::net::TcpStream;

/// Stands in for `tokio::net::TcpListener`, which it is in a native build.
// It holds the listening socket as a stream, because tokio tells only a stream's owner when it is ready.
#[derive(Debug)]
pub struct TcpListener(TcpStream);

impl TcpListener {
    /// Listens at `address`, in the operator's own network.
    pub async fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let listener = net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        TcpStream::from_std(OwnedFd::from(listener).into()).map(Self)
    }

    /// Waits for the next connection.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        // SAFETY: `self` keeps the descriptor open, and this second owner is never dropped.
        let listener = ManuallyDrop::new(unsafe { net::TcpListener::from_raw_fd(self.0.as_raw_fd()) });
        let (stream, peer) = self.0.async_io(Interest::READABLE, || listener.accept()).await?;
        stream.set_nonblocking(true)?;
        Ok((TcpStream::from_std(stream)?, peer))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
