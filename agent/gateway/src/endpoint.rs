//! Where the API server is, and how to open a connection to it that proves nothing about the host.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use hibernal_base::root_cause;
use hibernal_client::{Dialer, anonymous_tls};
use http::uri::Authority;
use rustls::pki_types::ServerName;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::fence::{Fence, Pass, Socket};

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

/// The API server's address and TLS settings.
pub(crate) struct Endpoint {
    pub(crate) authority: Authority,
    pub(crate) path_prefix: String,
    server_name: ServerName<'static>,
    dialer: Dialer,
    tls: TlsConnector,
    pub(crate) fence: OnceLock<Arc<dyn Fence>>,
}

impl Endpoint {
    pub(crate) fn new(config: &kube::Config) -> Result<Self, String> {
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

        let unusable = |error| format!("{error:#}");
        let (mut tls, dialer) = (anonymous_tls(config).map_err(unusable)?, Dialer::new(config).map_err(unusable)?);
        tls.alpn_protocols = vec![b"h2".to_vec()];

        let path_prefix = url.path().trim_end_matches('/').to_owned();
        Ok(Self {
            authority: authority.clone(),
            path_prefix,
            server_name,
            dialer,
            tls: Arc::new(tls).into(),
            fence: OnceLock::new(),
        })
    }

    pub(crate) fn pass(&self) -> Pass {
        Pass::new(self.fence.get())
    }

    /// Opens a TLS connection on which the server has agreed to HTTP/2.
    pub(crate) async fn connect(&self, pass: Pass, timing: Timing) -> std::io::Result<TlsStream<Socket>> {
        let mut dialer = self.dialer.clone();
        // The kernel would otherwise deliver sent bytes whenever a cut link came back, even for a process that is gone.
        dialer.tcp.set_tcp_user_timeout(Some(timing.answer_within));
        let server = format!("https://{}", self.authority).parse().map_err(std::io::Error::other)?;
        let socket =
            Socket::new(dialer.dial(server).await.map_err(|error| std::io::Error::other(root_cause(&*error)))?, pass);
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
