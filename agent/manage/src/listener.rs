//! Accepts the front proxy's connections, and no others.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::front_proxy::FrontProxy;
use crate::routes::{Origin, Routes};

/// Longer than the API server keeps an idle connection, so that it is the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BUFFER: usize = 128 << 10;

/// The front proxy as last read from the API server; `None` until then.
pub(crate) type Trusted = watch::Receiver<Option<Arc<FrontProxy>>>;

/// Serves `listener` until dropped. `refused` is told of each refused peer: the authority may have been rotated.
pub(crate) async fn serve(listener: TcpListener, trusted: Trusted, refused: Arc<Notify>, routes: Arc<Routes>) {
    let admit = move |socket| {
        let (trusted, refused, routes) = (trusted.clone(), refused.clone(), routes.clone());
        async move {
            let proxy = trusted.borrow().clone()?;
            let admitted = handshake(socket, proxy).await;
            admitted.is_none().then(|| refused.notify_one());
            admitted.map(|(stream, proxy)| converse(stream, proxy, trusted, routes))
        }
    };
    hibernal_net::accept(listener, admit).await;
}

async fn handshake(socket: TcpStream, proxy: Arc<FrontProxy>) -> Option<(TlsStream<TcpStream>, Arc<FrontProxy>)> {
    let stream = TlsAcceptor::from(proxy.tls.clone()).accept(socket).await.ok()?;
    let certificate = stream.get_ref().1.peer_certificates()?.first()?;
    proxy.settings.admits(certificate).then_some((stream, proxy))
}

/// Answers requests until the peer leaves, or the settings under which it was admitted are replaced.
async fn converse(stream: TlsStream<TcpStream>, proxy: Arc<FrontProxy>, mut trusted: Trusted, routes: Arc<Routes>) {
    let service = service_fn(|request: http::Request<_>| {
        let (user, routes) = (proxy.settings.user(request.headers()), routes.clone());
        // Boxed, so that an idle connection does not hold room for the largest handler.
        Box::pin(async move { Ok::<_, Infallible>(routes.answer(Origin::ApiServer, user, request).await) })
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
