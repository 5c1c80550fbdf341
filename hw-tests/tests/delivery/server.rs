//! HTTPS servers on loopback, for downloads, token services and admission webhooks.

use std::convert::Infallible;
use std::fs;
use std::future::ready;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::{StreamExt, stream};
use hibernal_hw_tests::Authority;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

/// A server that stops when it is dropped.
pub struct Server {
    pub address: SocketAddr,
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    offline: AtomicBool,
    requests: Mutex<Vec<String>>,
}

impl Server {
    pub async fn start<F>(
        authority: &Authority,
        ip: Ipv4Addr,
        answer: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Result<Self>
    where
        F: Future<Output = Response<Bytes>> + Send,
    {
        hibernal_tls::install_provider();
        let provider = CryptoProvider::get_default().expect("it was just installed").clone();
        let identity = authority.server(&[&ip.to_string(), "localhost", "site.test"])?;
        let chain = vec![CertificateDer::from_pem_slice(identity.certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?;
        let tls = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let tls = tls.with_no_client_auth().with_single_cert(chain, key)?;
        let (tls, answer, state) = (TlsAcceptor::from(Arc::new(tls)), Arc::new(answer), Arc::new(State::default()));
        let listener = TcpListener::bind((ip, 0)).await?;
        let (address, shared) = (listener.local_addr()?, state.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                if shared.offline.load(SeqCst) {
                    continue;
                }
                let (tls, answer, state) = (tls.clone(), answer.clone(), shared.clone());
                connections.spawn(async move {
                    let serve = service_fn(|request: Request<Incoming>| async {
                        let (head, body) = request.into_parts();
                        let range = head.headers.get(header::RANGE).and_then(|range| range.to_str().ok());
                        state.requests.lock().push(format!("{} {}", head.uri.path(), range.unwrap_or("whole")));
                        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                        Ok::<_, Infallible>(answer(Request::from_parts(head, body)).await.map(unsized_body))
                    });
                    if let Ok(stream) = tls.accept(stream).await {
                        drop(http1::Builder::new().serve_connection(TokioIo::new(stream), serve).await);
                    }
                });
            }
        });
        Ok(Self { address, state, _task: AbortOnDropHandle::new(task) })
    }

    /// Serves the files of a folder on 127.0.0.1, at most `most` bytes of one before it drops the connection.
    pub async fn files(authority: &Authority, folder: PathBuf, most: usize) -> Result<Self> {
        Self::start(authority, Ipv4Addr::LOCALHOST, move |request| {
            let response = match fs::read(folder.join(&request.uri().path()[1..])) {
                Ok(file) => ranged(&request, file.into()).map(|body| body.slice(..most.min(body.len()))),
                Err(_) => status(StatusCode::NOT_FOUND),
            };
            ready(response)
        })
        .await
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}/{path}", self.address)
    }

    /// While offline it closes each new connection at once.
    pub fn set_offline(&self, offline: bool) {
        self.state.offline.store(offline, SeqCst);
    }

    /// Each request so far, as its path and then its range or `whole`.
    pub fn requests(&self) -> Vec<String> {
        self.state.requests.lock().clone()
    }
}

/// A body of unknown length, so that hyper keeps a `Content-Length` that promises more, and then hangs up.
fn unsized_body(bytes: Bytes) -> impl Body<Data = Bytes, Error = Infallible> {
    // The pause lets hyper send the bytes before it finds that no more follow.
    let pause = stream::once(sleep(Duration::from_millis(20))).filter_map(|()| ready(None));
    StreamBody::new(stream::iter([Ok(Frame::data(bytes))]).chain(pause))
}

pub fn status(code: StatusCode) -> Response<Bytes> {
    Response::builder().status(code).body(Bytes::new()).expect("the head is valid")
}

pub fn ranged(request: &Request<Bytes>, file: Bytes) -> Response<Bytes> {
    let range = request.headers().get(header::RANGE).and_then(|range| range.to_str().ok());
    let start = range.and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok());
    let response = match start {
        None => Response::builder(),
        Some(start) if start >= file.len() => return status(StatusCode::RANGE_NOT_SATISFIABLE),
        Some(start) => Response::builder()
            .status(StatusCode::PARTIAL_CONTENT)
            .header(header::CONTENT_RANGE, format!("bytes {start}-{}/{}", file.len() - 1, file.len())),
    };
    let body = file.slice(start.unwrap_or(0)..);
    response.header(header::CONTENT_LENGTH, body.len()).body(body).expect("the head is valid")
}
