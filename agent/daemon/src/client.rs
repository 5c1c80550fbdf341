//! The daemon's own client. It speaks HTTP/2, whose pings show within seconds that a connection has gone silent.

use std::sync::Arc;
use std::time::Duration;

use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

/// The pause before a ping on a quiet connection, and the wait for its answer or for a new connection.
const PATIENCE: Duration = Duration::from_secs(15);

pub fn pinging(config: &kube::Config) -> anyhow::Result<kube::Client> {
    let (mut tcp, mut tls) = (HttpConnector::new(), config.rustls_client_config()?);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(PATIENCE));
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
        Some(name) => Arc::new(FixedServerNameResolver::new(name.clone().try_into()?)),
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    // All requests wait for the one connection that is being made, so its handshake must not hang.
    let connector =
        ServiceBuilder::new().map_future(Box::pin).timeout(PATIENCE).service(HttpsConnector::new(tcp, tls, true, name));
    let client: legacy::Client<_, Body> = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_only(true)
        .http2_keep_alive_interval(PATIENCE)
        .http2_keep_alive_timeout(PATIENCE)
        .http2_keep_alive_while_idle(true)
        .build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(RetryLayer::new(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(client);
    Ok(kube::Client::new(service, &config.default_namespace))
}
