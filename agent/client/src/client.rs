//! Clients with a context's credentials.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::cause;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::middleware::AuthLayer;
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

use crate::Dialer;
use crate::tls::tls;

/// The pause before a ping on a quiet connection, and the wait for its answer or for a new connection.
const PATIENCE: Duration = Duration::from_secs(15);

/// A client that speaks HTTP/1.1, so a request that times out takes its connection with it.
pub fn connect(config: &Config) -> Result<Client> {
    build(config, false)
}

/// A client that speaks HTTP/2, whose pings show within seconds that a connection has gone silent.
pub fn connect_pinging(config: &Config) -> Result<Client> {
    // All requests wait for the one connection that is being made, so its handshake must not hang.
    let mut config = config.clone();
    (config.connect_timeout, config.read_timeout, config.write_timeout) = (Some(PATIENCE), None, None);
    build(&config, true)
}

fn build(config: &Config, pings: bool) -> Result<Client> {
    let mut tls = tls(config)?;
    tls.alpn_protocols.extend(pings.then(|| b"h2".to_vec()));
    let name: Arc<dyn ResolveServerName + Send + Sync> = match config.tls_server_name.clone() {
        Some(name) => Arc::new(FixedServerNameResolver::new(name.try_into().context("its tls-server-name")?)),
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    let mut connector = TimeoutConnector::new(HttpsConnector::new(Dialer::new(config)?, tls, false, name));
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let client: legacy::Client<_, Body> = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_only(pings)
        .http2_keep_alive_interval(PATIENCE)
        .http2_keep_alive_timeout(PATIENCE)
        .http2_keep_alive_while_idle(true)
        .build(connector);

    let token = Token::of(config)?.map(Arc::new);
    let others = if token.is_some() { None } else { other_credentials(config)? };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(others)
        .map_request(move |mut request: Request<Body>| {
            request.headers_mut().extend(token.as_ref().map(|token| (AUTHORIZATION, token.header())));
            request
        })
        .layer(config.extra_headers_layer().map_err(unusable).context("cannot act as another user")?)
        .map_err(BoxError::from)
        .service(client);
    Ok(Client::new(service, &config.default_namespace))
}

fn unusable(error: kube::Error) -> anyhow::Error {
    anyhow::Error::msg(cause(&error))
}

/// Those of a plugin, a provider or a password. kube panics if it is given a token that no header can hold.
fn other_credentials(config: &Config) -> Result<Option<AuthLayer>> {
    let is_foreign = config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some();
    let reporter = is_foreign.then(panic::take_hook).inspect(|_| panic::set_hook(Box::new(|_| {})));
    let layer = panic::catch_unwind(AssertUnwindSafe(|| config.auth_layer()));
    reporter.into_iter().for_each(panic::set_hook);
    layer.ok().context("the token from its plugin or provider is not one line of text")?.map_err(unusable)
}

/// A bearer token that is given in the kubeconfig, or in a file that may be renewed.
struct Token {
    file: Option<String>,
    last: Mutex<HeaderValue>,
}

impl Token {
    fn of(config: &Config) -> Result<Option<Self>> {
        let file = config.auth_info.token_file.clone();
        let first = match (&config.auth_info.token, &file) {
            (Some(token), _) => bearer(token.expose_secret())?,
            (None, Some(file)) => read(file)?,
            (None, None) => return Ok(None),
        };
        Ok(Some(Self { file, last: first.into() }))
    }

    fn header(&self) -> HeaderValue {
        let renewed = self.file.as_deref().and_then(|file| read(file).ok());
        let mut last = self.last.lock();
        if let Some(renewed) = renewed {
            *last = renewed;
        }
        last.clone()
    }
}

fn read(file: &str) -> Result<HeaderValue> {
    bearer(&std::fs::read_to_string(file).with_context(|| format!("cannot read its tokenFile {file:?}"))?)
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let header = HeaderValue::try_from(format!("Bearer {}", token.trim())).ok().filter(|_| !token.trim().is_empty());
    let mut header = header.context("its token is empty, or is not one line of text")?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_is_trimmed_and_followed_and_its_last_good_content_is_kept() {
        let (file, mut config) = (tempfile::NamedTempFile::new().unwrap(), Config::new(Default::default()));
        config.auth_info.token_file = file.path().to_str().map(Into::into);
        assert!(Token::of(&config).is_err());
        std::fs::write(&file, "one\r\n").unwrap();
        let token = Token::of(&config).unwrap().unwrap();
        for (content, sent) in [("one\n", "Bearer one"), ("two", "Bearer two"), ("", "Bearer two")] {
            std::fs::write(&file, content).unwrap();
            assert_eq!(token.header(), sent);
        }
    }
}
