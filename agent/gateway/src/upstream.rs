//! Where the API server is, and how to open a connection to it that proves nothing about the host.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use hibernal_api::root_cause;
use http::{Uri, uri::Authority};
use kube::client::ConfigExt;
use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, sync::Semaphore};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    Error,
    fence::{Fence, Pass, Socket},
    pool::{Lease, Pool},
    turns::Traffic,
};

/// The host's client opens a connection for each request in flight, and a thousand operators may start at once.
const CONCURRENT_TOKEN_REQUESTS: usize = 4;

/// The gateway's deadlines.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The longest that one upstream watch lasts, in whole seconds. The API server authorises each anew.
    pub reauthorise_every: Duration,
    /// The pause between pings on each upstream connection.
    pub ping_every: Duration,
    /// How long a ping or a new connection may go unanswered, and sent bytes unacknowledged.
    pub answer_within: Duration,
    /// How long a guest may leave a watch event unread before the upstream watch is closed until it reads on.
    pub stalled_after: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            // Just over the 290 s that kube-rs asks for, so that each of its watches needs one request.
            reauthorise_every: Duration::from_secs(295),
            ping_every: Duration::from_secs(30),
            answer_within: Duration::from_secs(15),
            stalled_after: Duration::from_secs(10),
        }
    }
}

/// The connections to the API server that all guests share. Cheap to clone.
#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    timing: Timing,
    pool: Pool,
    traffic: Traffic,
    host_client: kube::Client,
    token_requests: Semaphore,
}

impl Upstream {
    /// Prepares to reach the server in `config`, without connecting and without using its credentials.
    ///
    /// `host_client` is used only to request tokens.
    pub fn new(config: &kube::Config, host_client: kube::Client) -> Result<Self, Error> {
        Self::with_timing(config, host_client, Timing::default())
    }

    /// Like [`Upstream::new`], with other deadlines.
    pub fn with_timing(config: &kube::Config, host_client: kube::Client, timing: Timing) -> Result<Self, Error> {
        let endpoint =
            Endpoint::new(config).map_err(|cause| Error::Config { server: config.cluster_url.to_string(), cause })?;
        let token_requests = Semaphore::new(CONCURRENT_TOKEN_REQUESTS);
        let (pool, traffic) = Default::default();
        Ok(Self(Arc::new(Shared { endpoint, timing, pool, traffic, host_client, token_requests })))
    }

    /// Puts all that is opened from now on behind `fence`. Only the first call counts.
    pub fn fenced(self, fence: impl Fence) -> Self {
        self.0.endpoint.fence.get_or_init(|| Arc::new(fence));
        self
    }

    pub(crate) fn pass(&self) -> Pass {
        self.0.endpoint.pass()
    }

    pub(crate) fn timing(&self) -> &Timing {
        &self.0.timing
    }

    pub(crate) fn traffic(&self) -> &Traffic {
        &self.0.traffic
    }

    /// The server's URL for a guest's path and query.
    pub(crate) fn uri(&self, target: &str) -> Result<Uri, http::Error> {
        let Endpoint { authority, path_prefix, .. } = &self.0.endpoint;
        let target = [path_prefix, target].concat();
        Uri::builder().scheme("https").authority(authority.clone()).path_and_query(target).build()
    }

    /// Reserves room for one request, connecting if need be.
    pub(crate) async fn lease(&self) -> Result<Lease, Error> {
        self.0.pool.lease(&self.0.endpoint, self.timing()).await.map_err(|cause| self.unreachable(cause))
    }

    /// Waits for a turn with the host's client.
    pub(crate) async fn with_host_client<F: Future>(&self, call: impl FnOnce(kube::Client) -> F) -> F::Output {
        let _turn = self.0.token_requests.acquire().await;
        call(self.0.host_client.clone()).await
    }

    pub(crate) fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { server: self.0.endpoint.authority.to_string(), cause }
    }
}

/// The API server's address and TLS settings.
pub(crate) struct Endpoint {
    authority: Authority,
    path_prefix: String,
    server_name: ServerName<'static>,
    tls: TlsConnector,
    fence: OnceLock<Arc<dyn Fence>>,
}

impl Endpoint {
    fn new(config: &kube::Config) -> Result<Self, String> {
        let url = &config.cluster_url;
        let (Some("https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err("operators' tokens travel only over TLS, so give an https:// URL".into());
        };
        if authority.as_str().contains('@') {
            return Err("remove the user name from the URL".into());
        }
        let name = config.tls_server_name.as_deref().unwrap_or(bare_host(authority));
        let server_name =
            ServerName::try_from(name.to_owned()).map_err(|_| format!("{name:?} is not a valid TLS server name"))?;

        let mut anonymous = config.clone();
        anonymous.auth_info = Default::default();
        let mut tls = anonymous.rustls_client_config().map_err(|error| root_cause(&error))?;
        tls.alpn_protocols = vec![b"h2".to_vec()];

        let path_prefix = url.path().trim_end_matches('/').to_owned();
        Ok(Self {
            authority: authority.clone(),
            path_prefix,
            server_name,
            tls: Arc::new(tls).into(),
            fence: OnceLock::new(),
        })
    }

    pub(crate) fn pass(&self) -> Pass {
        Pass::new(self.fence.get())
    }

    /// Opens a TLS connection on which the server has agreed to HTTP/2.
    pub(crate) async fn connect(&self, pass: Pass, timing: Timing) -> std::io::Result<TlsStream<Socket>> {
        let port = self.authority.port_u16().unwrap_or(443);
        let socket = TcpStream::connect((bare_host(&self.authority), port)).await?;
        socket.set_nodelay(true)?;
        let socket = Socket::new(socket, pass, timing.answer_within)?;
        let stream = self.tls.connect(self.server_name.clone(), socket).await?;
        match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => Ok(stream),
            _ => Err(std::io::Error::other("it does not offer HTTP/2; name the API server itself, not a proxy")),
        }
    }
}

/// The host without the brackets that an IPv6 address has in a URL.
fn bare_host(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}
