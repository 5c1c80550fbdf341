//! Answers the other nodes, and nobody else: HTTP/1.1, one request for each connection.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use hibernal_base::Digest;
use hibernal_net::accept;
use hibernal_tls::{KeyHolder, peer_digest};
use http::{Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::nodes::is_known;
use crate::{Nodes, now, status_response};

/// An unknown certificate may be that of a node which has just started, so a view older than this is read again.
const RECENT: Duration = Duration::from_secs(1);
const MAX_BUFFER: usize = 128 << 10;

/// An open port. Dropping it closes its connections too.
pub(crate) struct Listener {
    pub(crate) address: SocketAddr,
    pub(crate) certificate: Digest,
    _task: AbortOnDropHandle<()>,
}

impl Listener {
    pub(crate) async fn open(nodes: &Arc<Nodes>, wanted: SocketAddr) -> Result<Self, String> {
        let failed = |error: &dyn std::fmt::Display| format!("cannot listen for other nodes on {wanted}: {error}");
        let identity = nodes.identity().map_err(|error| failed(&error))?;
        let tls =
            TlsAcceptor::from(Arc::new(identity.server(Some(KeyHolder::shared())).map_err(|error| failed(&error))?));
        let socket = TcpListener::bind(wanted).await.map_err(|error| failed(&error))?;
        let (address, nodes) = (socket.local_addr().map_err(|error| failed(&error))?, nodes.clone());
        let accepting = accept(socket, move |socket| admit(nodes.clone(), tls.clone(), socket));
        let task = tokio::spawn(hibernal_base::essential("the listener for other nodes", accepting));
        Ok(Self { address, certificate: Digest::of(identity.der()), _task: AbortOnDropHandle::new(task) })
    }
}

async fn admit(nodes: Arc<Nodes>, tls: TlsAcceptor, socket: TcpStream) -> Option<BoxFuture<'static, ()>> {
    let stream = tls.accept(socket).await.ok()?;
    let (certificate, arrived) = (peer_digest(stream.get_ref().1)?, now());
    if !is_known(nodes.view().as_deref(), certificate) {
        tokio::time::sleep((nodes.view()?.as_of + RECENT).saturating_sub(arrived)).await;
        if nodes.view()?.as_of < arrived {
            nodes.refresh().await.ok()?;
        }
    }
    is_known(nodes.view().as_deref(), certificate).then_some(())?;
    let conversation = async move {
        let service = service_fn(|request: Request<Incoming>| {
            let routes = nodes.routes.0.lock();
            let answer = match routes.iter().find(|(prefix, _)| request.uri().path().starts_with(prefix)) {
                Some((_, handler)) => handler(request),
                None => std::future::ready(status_response(StatusCode::NOT_FOUND, "no such path")).boxed(),
            };
            answer.map(Ok::<_, Infallible>)
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).keep_alive(false).max_buf_size(MAX_BUFFER);
        tokio::select! {
            _ = server.serve_connection(TokioIo::new(stream), service) => {}
            () = nodes.disowned(certificate) => {}
        }
    };
    Some(conversation.boxed())
}
