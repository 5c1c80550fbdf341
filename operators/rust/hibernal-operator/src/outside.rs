//! Connections to anything but the API server. In Hibernal they go where `spec.network.egress` allows.

use std::io;

use bytes::Bytes;
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpStream;

#[cfg(target_os = "wasi")]
use crate::dialer::{self, Connector};

#[cfg(not(target_os = "wasi"))]
type Connector = hyper_rustls::HttpsConnector<hyper_util::client::legacy::connect::HttpConnector>;

/// A hyper client for `http://` and `https://` URLs.
pub type HttpClient = Client<Connector, Full<Bytes>>;

/// A client that trusts the system's certificate authorities, or those in the file that `SSL_CERT_FILE` names.
pub fn http_client() -> io::Result<HttpClient> {
    #[cfg(target_os = "wasi")]
    let connector = Connector;
    #[cfg(not(target_os = "wasi"))]
    let connector = {
        use rustls_platform_verifier::ConfigVerifierExt;
        let tls = rustls::ClientConfig::with_platform_verifier().map_err(io::Error::other)?;
        hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build()
    };
    // With no timer, the pool checks a connection's age when it is next used, and never wakes the operator.
    Ok(Client::builder(TokioExecutor::new()).pool_max_idle_per_host(1).build(connector))
}

/// Connects to a name or an address. A denial is [`io::ErrorKind::PermissionDenied`].
///
/// tokio's own lookup of a name needs a thread, which WASI lacks.
pub async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    #[cfg(target_os = "wasi")]
    return dialer::ask("tcp", host, port).await;
    #[cfg(not(target_os = "wasi"))]
    TcpStream::connect((host, port)).await
}
