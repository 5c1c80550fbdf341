//! Accepts the front proxy's connections, and no others.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::front_proxy::FrontProxy;
use crate::routes::Routes;

/// Unfinished handshakes. One more ends the oldest, so silent connections cannot lock the API server out.
const MAX_HANDSHAKES: usize = 32;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, so that it is the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BUFFER: usize = 128 << 10;

/// The front proxy as last read from the API server; `None` until then.
pub(crate) type Trusted = watch::Receiver<Option<Arc<FrontProxy>>>;

/// Serves `listener` until dropped. `refused` is told of each refused peer: the authority may have been rotated.
pub(crate) async fn serve(listener: TcpListener, trusted: Trusted, refused: Arc<Notify>, routes: Arc<Routes>) {
    let mut handshakes = JoinSet::new();
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    let Some(proxy) = trusted.borrow().clone() else { continue };
                    oldest_first.retain(|handshake| !handshake.is_finished());
                    if oldest_first.len() >= MAX_HANDSHAKES && let Some(oldest) = oldest_first.pop_front() {
                        oldest.abort();
                    }
                    oldest_first.push_back(handshakes.spawn(handshake(socket, proxy)));
                }
                Err(error) => {
                    tracing::warn!("the management API cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
            Some(ended) = handshakes.join_next() => match ended {
                Ok(Some((stream, proxy))) => {
                    connections.spawn(converse(stream, proxy, trusted.clone(), routes.clone()));
                }
                _ => refused.notify_one(),
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn handshake(socket: TcpStream, proxy: Arc<FrontProxy>) -> Option<(TlsStream<TcpStream>, Arc<FrontProxy>)> {
    socket.set_nodelay(true).ok()?;
    let accept = TlsAcceptor::from(proxy.tls.clone()).accept(socket);
    let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, accept).await.ok()?.ok()?;
    let certificate = stream.get_ref().1.peer_certificates()?.first()?;
    proxy.settings.admits(certificate).then_some((stream, proxy))
}

/// Answers requests until the peer leaves, or the settings under which it was admitted are replaced.
async fn converse(stream: TlsStream<TcpStream>, proxy: Arc<FrontProxy>, mut trusted: Trusted, routes: Arc<Routes>) {
    let service = service_fn(|request: http::Request<_>| {
        let (user, routes) = (proxy.settings.user(request.headers()), routes.clone());
        // Boxed, so that an idle connection does not hold room for the largest handler.
        Box::pin(async move { Ok::<_, Infallible>(routes.answer(user, request).await) })
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_BUFFER)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        biased;
        _ = trusted.wait_for(|current| !current.as_ref().is_some_and(|current| Arc::ptr_eq(current, &proxy))) => {}
        _ = connection => {}
    }
}
