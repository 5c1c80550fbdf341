//! A TCP connection to the API server, through the context's proxy if it has one.

use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::Context as _;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt};

/// What leads to the server. Its TLS, if any, is the proxy's.
pub type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Opens [`Stream`]s.
#[derive(Clone)]
pub struct Dialer {
    /// The settings of its sockets.
    pub tcp: HttpConnector,
    proxy: Option<(Intercept, Arc<ClientConfig>)>,
}

impl Dialer {
    /// A proxy that speaks TLS must have its certificate from the cluster's authorities.
    pub fn new(config: &kube::Config) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let Some(url) = &config.proxy_url else { return Ok(Self { tcp, proxy: None }) };
        let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
        Ok(Self { tcp, proxy: Some((proxy.context("its proxy is not a URL")?, crate::anonymous_tls(config)?.into())) })
    }

    /// Connects to the host and port of `server`.
    pub async fn dial(self, server: Uri) -> Result<Stream, BoxError> {
        let Some((proxy, tls)) = self.proxy else { return Ok(self.tcp.oneshot(server).await?.into()) };
        if matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h")) {
            let mut socks = SocksV5::new(proxy.uri().clone(), self.tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return Ok(socks.oneshot(server).await?.into());
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpsConnector::from((self.tcp, tls)));
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        Ok(tunnel.oneshot(server).await?)
    }
}

impl Service<Uri> for Dialer {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        self.clone().dial(server).boxed()
    }
}
