//! Makes an ordinary [`kube::Client`], in Hibernal or natively.
//!
//! Call [`client`] where you would call `Client::try_default`, on a `current_thread` tokio runtime. Nothing else about
//! an operator changes. [`http_client`] and [`connect`] reach outside services, and [`TcpListener`] and [`serve`]
//! answer on a port.
//!
//! ```no_run
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let client = hibernal_operator::client().await?;
//!     println!("{}", client.apiserver_version().await?.git_version);
//!     Ok(())
//! }
//! ```

#[cfg(target_os = "wasi")]
mod dialer;
#[cfg(target_os = "wasi")]
mod guest;
#[cfg(target_os = "wasi")]
mod listener;
mod outside;
mod server;

use kube::{Client, Config};

#[cfg(target_os = "wasi")]
pub use listener::TcpListener;
pub use outside::{HttpClient, connect, http_client};
pub use server::serve;
#[cfg(not(target_os = "wasi"))]
pub use tokio::net::TcpListener;

/// Why there is no client.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The configuration is missing or wrong.
    #[error("cannot load the Kubernetes configuration: {0}")]
    Config(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// kube refused the configuration.
    #[error("cannot make a Kubernetes client: {0}")]
    Client(#[source] Box<kube::Error>),
}

/// A client with default settings.
pub async fn client() -> Result<Client, Error> {
    client_with(config().await?)
}

/// The way to the API server: the gateway in Hibernal, and whatever [`Config::infer`] finds elsewhere.
pub async fn config() -> Result<Config, Error> {
    #[cfg(target_os = "wasi")]
    return guest::config().map_err(Error::Config);
    #[cfg(not(target_os = "wasi"))]
    Config::infer().await.map_err(|error| Error::Config(error.into()))
}

/// A client for a [`config`] that you have adjusted.
///
/// In Hibernal the address, namespace, extra headers and `default_retry` apply. Credentials, TLS and the timeouts of
/// the real connection are the gateway's.
pub fn client_with(config: Config) -> Result<Client, Error> {
    #[cfg(target_os = "wasi")]
    let client = guest::client(config);
    #[cfg(not(target_os = "wasi"))]
    let client = Client::try_from(config).map_err(Box::new);
    client.map_err(Error::Client)
}
