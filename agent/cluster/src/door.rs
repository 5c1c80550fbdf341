//! Answers the other nodes, and nobody else: HTTP/1.1, one request for each connection.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use hibernal_bundle::Digest;
use http::{Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::tls::{KeyHolder, shown};
use crate::{Identity, Nodes, View, accept, now};

/// An unknown certificate may be that of a node which has just started, so a view older than this is read again.
const RECENT: Duration = Duration::from_secs(1);
const MAX_BUFFER: usize = 128 << 10;

/// The body of a request to another node, or of an answer.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;
/// An answer.
pub type Response = http::Response<Body>;
type Handler = Arc<dyn Fn(Request<Incoming>) -> BoxFuture<'static, Response> + Send + Sync>;

/// Handlers, each with the beginning of its paths.
#[derive(Default)]
pub(crate) struct Routes(Mutex<Vec<(String, Handler)>>);

/// An answer that is a status and some text.
pub fn status_response(status: StatusCode, text: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(text.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    response
}

/// An answer for [`Nodes::get`].
pub fn json_response(value: &impl serde::Serialize) -> Response {
    status_response(StatusCode::OK, serde_json::to_vec(value).expect("what nodes exchange has string keys only"))
}

impl Nodes {
    /// Gives `handler` the other nodes' requests whose paths begin with `prefix`.
    pub fn route<Answer>(&self, prefix: &str, handler: impl Fn(Request<Incoming>) -> Answer + Send + Sync + 'static)
    where
        Answer: Future<Output = Response> + Send + 'static,
    {
        self.routes.0.lock().push((prefix.to_owned(), Arc::new(move |request| handler(request).boxed())));
    }

    /// The certificate by which the other nodes know this one. A lone node never needs one.
    pub(crate) fn identity(&self) -> Result<Arc<Identity>, rcgen::Error> {
        match &mut *self.identity.lock() {
            Some(identity) => Ok(identity.clone()),
            none => Ok(none.insert(Identity::generate("hibernald")?.into()).clone()),
        }
    }

    /// Waits until no member has this certificate.
    pub(crate) async fn disowned(&self, certificate: Digest) {
        self.view_where(|view| !is_known(view, certificate)).await;
    }
}

fn is_known(view: Option<&View>, certificate: Digest) -> bool {
    let mut doors = view.into_iter().flat_map(View::peers).filter_map(|peer| peer.card.door);
    doors.any(|door| door.certificate == certificate)
}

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
        let tls = TlsAcceptor::from(Arc::new(identity.server(KeyHolder::shared()).map_err(|error| failed(&error))?));
        let socket = TcpListener::bind(wanted).await.map_err(|error| failed(&error))?;
        let (address, nodes) = (socket.local_addr().map_err(|error| failed(&error))?, nodes.clone());
        let task = tokio::spawn(accept(socket, move |socket| admit(nodes.clone(), tls.clone(), socket)));
        Ok(Self { address, certificate: Digest::of(identity.der()), _task: AbortOnDropHandle::new(task) })
    }
}

async fn admit(nodes: Arc<Nodes>, tls: TlsAcceptor, socket: TcpStream) -> Option<BoxFuture<'static, ()>> {
    let stream = tls.accept(socket).await.ok()?;
    let (certificate, arrived) = (shown(stream.get_ref().1)?, now());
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
