//! HTTP requests to servers that a WasmOperator or a channel names, under [the rule](hibernal_net::destination).

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use hibernal_base::root_cause;
use hibernal_bundle::read_text;
use hibernal_net::destination::{own_addresses, refusal};
use http::header::{AUTHORIZATION, LOCATION};
use http::{HeaderMap, StatusCode};
use hyper_util::client::proxy::matcher::Matcher;
use ipnet::IpNet;
use reqwest::{Certificate, Client, Response, redirect};
use tokio::time::{sleep, timeout};
use url::{Host, Url};

use crate::Error;
use crate::disk::blocking;
use crate::retry_after::Holds;

const REDIRECTS: usize = 10;
/// How often a busy server is asked again at once, and the longest pause that is waited out for that.
const RETRIES: (usize, Duration) = (2, Duration::from_secs(60));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server may be silent, and how long all of a small document may take.
const SILENCE: Duration = Duration::from_secs(60);
/// The size of a registry's manifest or token, or of a channel's list.
const DOCUMENT_LIMIT: usize = 1 << 20;

/// An HTTP client that connects only where the rule allows.
pub struct Web {
    allowed: Vec<IpNet>,
    authorities: Vec<Certificate>,
    holds: Holds,
}

impl Web {
    pub(crate) fn new(allowed: Vec<IpNet>, authority_files: &[PathBuf]) -> Result<Self, Error> {
        let mut authorities = Vec::new();
        for path in authority_files {
            match Certificate::from_pem_bundle(read_text(path, 4 << 20)?.as_bytes()) {
                Ok(certificates) if !certificates.is_empty() => authorities.extend(certificates),
                _ => return Err(Error::Invalid(format!("{} holds no PEM certificate", path.display()))),
            }
        }
        Ok(Self { allowed, authorities, holds: Holds::default() })
    }

    /// Sends a GET and follows redirects, though never from HTTPS to HTTP. The answer may have any status.
    pub async fn get(&self, first: &Url, mut headers: HeaderMap) -> Result<Response, Error> {
        let mut url = first.clone();
        for _ in 0..=REDIRECTS {
            let response = self.get_once(&url, &headers).await?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Ok(response) };
            let next = location.to_str().ok().and_then(|location| url.join(location).ok());
            let next = next.ok_or_else(|| refused(&url, "it redirects to something that is not a URL"))?;
            if next.scheme() != "https" && next.scheme() != url.scheme() {
                return Err(refused(&url, format!("it redirects to {}, which is not HTTPS", shown(&next))));
            }
            if next.origin() != url.origin() {
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        Err(refused(first, format!("it redirects more than {REDIRECTS} times")))
    }

    /// No request goes to a server before the time that it has asked for.
    async fn get_once(&self, url: &Url, headers: &HeaderMap) -> Result<Response, Error> {
        let mut retries = 0..RETRIES.0;
        loop {
            match self.holds.left(url) {
                left if left > RETRIES.1 => {
                    return Err(unreachable(url, "the server has asked for a pause, by Retry-After"));
                }
                left => sleep(left).await,
            }
            let request = self.client_for(url).await?.get(url.clone()).headers(headers.clone());
            let response = request.send().await.map_err(|error| unreachable(url, root_cause(&error)))?;
            if !self.holds.note(url, response.status(), response.headers()) || retries.next().is_none() {
                return Ok(response);
            }
        }
    }

    /// A client for one request. It connects to the addresses that were checked here, and resolves nothing itself,
    /// so a name cannot change its meaning in between.
    async fn client_for(&self, url: &Url) -> Result<Client, Error> {
        let proxied =
            url.origin().ascii_serialization().parse().is_ok_and(|uri| Matcher::from_env().intercept(&uri).is_some());
        let addresses = match self.resolve(url).await {
            // Behind a proxy, often only the proxy can resolve names.
            Err(Error::Unreachable { .. }) if proxied => Vec::new(),
            addresses => addresses?,
        };
        let mut builder = Client::builder()
            .user_agent(concat!("hibernald/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(SILENCE)
            .tls_certs_merge(self.authorities.clone());
        if !proxied {
            builder = builder.no_proxy().resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses);
        }
        hibernal_tls::install_provider();
        // Building reads the system's certificates.
        blocking(|| builder.build()).await.map_err(|error| refused(url, root_cause(&error)))
    }

    /// The host's addresses that may be connected to, of which there is at least one.
    async fn resolve(&self, url: &Url) -> Result<Vec<SocketAddr>, Error> {
        let port = url.port_or_known_default().unwrap_or_default();
        let mut addresses: Vec<SocketAddr> = match url.host().ok_or_else(|| refused(url, "it has no host"))? {
            Host::Ipv4(address) => vec![(address, port).into()],
            Host::Ipv6(address) => vec![(address, port).into()],
            Host::Domain(name) => match timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((name, port))).await {
                Ok(found) => found.map_err(|error| unreachable(url, error))?.collect(),
                Err(_) => return Err(unreachable(url, "no name server answered")),
            },
        };
        let own =
            own_addresses().map_err(|error| refused(url, format!("cannot list this node's addresses: {error}")))?;
        let mut error = unreachable(url, "its name has no address");
        addresses.retain(|address| {
            let Some(kind) = refusal(address.ip(), &own, &self.allowed) else { return true };
            error = Error::Destination { host: url.host_str().unwrap_or_default().into(), address: address.ip(), kind };
            false
        });
        if addresses.is_empty() { Err(error) } else { Ok(addresses) }
    }
}

/// Fails unless the status is a success. The body never enters a message: it may not be the caller's to read.
pub(crate) fn successful(url: &Url, response: Response) -> Result<Response, Error> {
    let status = response.status();
    let cause = format!("the server answered {status}");
    match status {
        _ if status.is_success() => Ok(response),
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => Err(unreachable(url, cause)),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::Unauthorized { url: shown(url), cause }),
        _ if status.is_server_error() => Err(unreachable(url, cause)),
        _ => Err(refused(url, cause)),
    }
}

/// The whole body of a successful answer that should be small.
pub async fn document(url: &Url, response: Response) -> Result<Vec<u8>, Error> {
    let (mut response, mut body) = (successful(url, response)?, Vec::new());
    let read = async {
        while let Some(chunk) = response.chunk().await.map_err(|error| unreachable(url, root_cause(&error)))? {
            if body.len() + chunk.len() > DOCUMENT_LIMIT {
                return Err(refused(url, format!("it is too large: the limit is {DOCUMENT_LIMIT} bytes")));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    };
    timeout(SILENCE, read).await.map_err(|_| unreachable(url, "the server is too slow"))?
}

/// A failure that may pass.
pub(crate) fn unreachable(url: &Url, cause: impl ToString) -> Error {
    Error::Unreachable { url: shown(url), cause: cause.to_string() }
}

/// A failure that trying again will not cure.
pub fn refused(url: &Url, cause: impl ToString) -> Error {
    Error::Download { url: shown(url), cause: cause.to_string() }
}

/// A URL without the parts that may hold a password or a token.
pub fn shown(url: &Url) -> String {
    format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_hold_no_credentials() {
        let url = "https://user:secret@example.com:8443/a/b.wasm?signature=secret#part".parse().unwrap();
        assert_eq!(shown(&url), "https://example.com:8443/a/b.wasm");
    }
}
