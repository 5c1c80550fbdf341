//! The client of a guest, which speaks plain HTTP to its gateway.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::{env, fs, io};

use http::Uri;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::config::Kubeconfig;
use kube::{Client, Config};
use tokio::net::TcpStream;
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

/// Reads the kubeconfig that the host provides.
///
/// [`Config::infer`] panics on WASI, which cannot split a list of paths. The host writes JSON, so no YAML parser has
/// to be linked in.
pub fn config() -> Result<Config, Box<dyn Error + Send + Sync>> {
    let path = env::var("KUBECONFIG").map_err(|_| "KUBECONFIG is not set; run this module in hibernald")?;
    let text = fs::read_to_string(&path).map_err(|error| format!("reading {path}: {error}"))?;
    let kubeconfig: Kubeconfig = serde_json::from_str(&text).map_err(|error| format!("parsing {path}: {error}"))?;
    Ok(Config::try_from(kubeconfig)?)
}

/// Builds kube's usual stack without its connection pool's timer, which would wake a swapped guest for nothing.
pub fn client(config: Config) -> Result<Client, Box<kube::Error>> {
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_idle_timeout(None)
        .pool_max_idle_per_host(1)
        .build::<_, Body>(tower::service_fn(|uri| Box::pin(connect(uri))));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// hyper's own connector calls `fcntl` on its socket, which the WASI libc of Rust 1.95 does not support.
async fn connect(uri: Uri) -> io::Result<TokioIo<TcpStream>> {
    let ip = uri.host().and_then(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().ok());
    let ip = ip.ok_or_else(|| io::Error::other(format!("{uri} does not name an IP address")))?;
    Ok(TokioIo::new(TcpStream::connect(SocketAddr::new(ip, uri.port_u16().unwrap_or(80))).await?))
}
