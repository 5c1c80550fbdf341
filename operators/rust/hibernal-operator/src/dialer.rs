//! A guest's connections by name. The host resolves the name and speaks TLS, so a guest carries no code for either.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::pin::Pin;
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const DIALER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(127, 96, 0, 2), 80));

/// Asks the host for a connection. `verb` is `tcp` or `tls`.
pub async fn ask(verb: &str, host: &str, port: u16) -> io::Result<TcpStream> {
    if host.contains('\n') {
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("{host:?} is not a host")));
    }
    let stream = TcpStream::connect(DIALER).await?;
    let request = format!("{verb} {host}:{port}\n");
    let mut unsent = request.as_bytes();
    while !unsent.is_empty() {
        unsent = &unsent[stream.async_io(tokio::io::Interest::WRITABLE, || stream.try_write(unsent)).await?..];
    }
    // Byte by byte, since what follows the line is the caller's.
    let (mut line, mut next) = (Vec::new(), [0]);
    while stream.async_io(tokio::io::Interest::READABLE, || stream.try_read(&mut next)).await? > 0 && next != *b"\n" {
        line.extend(next);
    }
    let line = String::from_utf8_lossy(&line);
    let (word, text) = line.split_once(' ').unwrap_or((&line, ""));
    let kind = match word {
        "ok" => return Ok(stream),
        "denied" => ErrorKind::PermissionDenied,
        "unknown" => ErrorKind::NotFound,
        "refused" => ErrorKind::ConnectionRefused,
        "timeout" => ErrorKind::TimedOut,
        _ => ErrorKind::Other,
    };
    Err(io::Error::new(kind, format!("{host}:{port}: {word}: {text}")))
}

/// Connects an [`HttpClient`](crate::HttpClient).
#[derive(Clone, Debug)]
pub struct Connector;

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(async move {
            let (verb, port) = match uri.scheme_str() {
                Some("https") => ("tls", 443),
                Some("http") => ("tcp", 80),
                _ => return Err(io::Error::new(ErrorKind::InvalidInput, "the URL is neither http nor https")),
            };
            ask(verb, uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(port)).await.map(TokioIo::new)
        })
    }
}
