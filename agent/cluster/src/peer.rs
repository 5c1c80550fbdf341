//! Requests to another node. Each has a connection of its own, so that an idle node keeps none.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use hibernal_base::root_cause;
use hibernal_tls::peer_digest;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::{Body, Member, Nodes};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// How long an answer may be silent.
pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(20);
/// Room for a bundle's record with the manifests of four versions.
const MAX_JSON: usize = 64 << 20;

/// Why another node did not give what was asked of it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("node {node:?} does not answer: {cause}")]
pub struct PeerError {
    /// The other node.
    pub node: String,
    /// What happened.
    pub cause: String,
}

impl Member {
    /// Says that this node failed to answer.
    pub fn failed(&self, cause: impl Display) -> PeerError {
        PeerError { node: self.name.clone(), cause: cause.to_string() }
    }
}

/// The body of a request that has none.
pub fn empty() -> Body {
    Body::default()
}

impl Nodes {
    /// Sends a request to `peer`, and returns when the head of its answer is here. The exchange is broken off if the
    /// peer's term, or this node's tenure, ends.
    pub async fn send(
        self: &Arc<Self>,
        peer: &Member,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, PeerError> {
        let endpoint = peer.info.endpoint.ok_or_else(|| peer.failed("it does not listen yet"))?;
        let failed =
            |error: &dyn std::error::Error| peer.failed(format!("{}: {}", endpoint.address, root_cause(error)));
        let tls = self.identity().map_err(|error| failed(&error))?.client().map_err(|error| failed(&error))?;
        let connect = async {
            let socket = TcpStream::connect(endpoint.address).await?;
            socket.set_nodelay(true)?;
            TlsConnector::from(Arc::new(tls)).connect(endpoint.address.ip().into(), socket).await
        };
        let connected = timeout(CONNECT_LIMIT, Box::pin(connect)).await.map_err(|error| failed(&error))?;
        let stream = connected.map_err(|error| failed(&error))?;
        if peer_digest(stream.get_ref().1) != Some(endpoint.certificate) {
            self.hurry.notify_one();
            return Err(peer.failed(format!("the server at {} is not the one in its Lease", endpoint.address)));
        }
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await;
        let ((mut sender, connection), this) = (handshake.map_err(|error| failed(&error))?, self.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = connection => {}
                () = this.disowned(endpoint.certificate) => {}
            }
        });
        sender.send_request(request).await.map_err(|error| failed(&error))
    }

    /// The body at `path` on `peer`, if there is one.
    pub(crate) async fn open(self: &Arc<Self>, peer: &Member, path: &str) -> Result<Option<Incoming>, PeerError> {
        let request = Request::get(path).body(empty()).map_err(|error| peer.failed(error))?;
        let answer = timeout(STALL_LIMIT, self.send(peer, request)).await.map_err(|error| peer.failed(error))??;
        match answer.status() {
            StatusCode::OK => Ok(Some(answer.into_body())),
            StatusCode::NOT_FOUND => Ok(None),
            status => Err(peer.failed(format!("{path}: {status}"))),
        }
    }

    /// The JSON at `path` on `peer`, if there is any.
    pub async fn get<T: DeserializeOwned>(self: &Arc<Self>, peer: &Member, path: &str) -> Result<Option<T>, PeerError> {
        let Some(body) = self.open(peer, path).await? else { return Ok(None) };
        peer.read_json(body).await.map(Some)
    }
}

impl Member {
    /// Reads an answer of this node's as JSON.
    pub async fn read_json<T: DeserializeOwned>(&self, body: Incoming) -> Result<T, PeerError> {
        let whole = timeout(STALL_LIMIT, Limited::new(body, MAX_JSON).collect()).await;
        let bytes = whole.map_err(|error| self.failed(error))?.map_err(|error| self.failed(error))?.to_bytes();
        serde_json::from_slice(&bytes).map_err(|error| self.failed(format!("its answer is unreadable: {error}")))
    }
}
