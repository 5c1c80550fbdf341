//! What is kept of a guest's request.

use std::borrow::Cow;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header, request::Parts};

use crate::{Activity, Identity, status::Status};

/// Headers that describe one connection, and so never cross the gateway.
const HOP_BY_HOP: [&str; 6] = ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];
/// Headers that the gateway sets itself, or that claim an identity or an origin.
const DROPPED: [&str; 10] = [
    // Inflating inside a guest costs more than the bytes do on a local link, and would hide a watch's events.
    "accept-encoding",
    "authorization",
    "content-length",
    "cookie",
    "expect",
    "forwarded",
    ELECTION,
    "host",
    "http2-settings",
    "x-real-ip",
];
/// Marks a request as part of a leader election.
const ELECTION: &str = "hibernal-election";
const DROPPED_PREFIXES: [&str; 4] = ["proxy-", "sec-websocket-", "x-forwarded-", "x-remote-"];

/// A request's head, with nothing left in it that chooses a server or a credential.
///
/// It shares no memory with the buffer that it was parsed from, because a watch keeps it for hours.
#[derive(Clone, Debug)]
pub(crate) struct Head {
    pub(crate) method: Method,
    /// The path and query.
    pub(crate) target: String,
    pub(crate) headers: Box<[(HeaderName, HeaderValue)]>,
    /// It is for a Lease, and the guest has marked it as its leader election's.
    pub(crate) is_election: bool,
}

impl Head {
    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD)
    }

    pub(crate) fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// The same request, with `value` as its only value of `name`.
    pub(crate) fn with_header(&self, name: HeaderName, value: HeaderValue) -> Self {
        let others = self.headers.iter().filter(|(other, _)| *other != name).cloned();
        Self { headers: others.chain([(name.clone(), value)]).collect(), ..self.clone() }
    }

    /// Leases are renewed on a timer, and reviews are how a guest admits a scrape. Neither is work.
    pub(crate) fn activity(&self) -> Activity {
        let is_review = matches!(
            self.path(),
            "/apis/authentication.k8s.io/v1/tokenreviews" | "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        );
        if is_review || is_for_one_lease(&self.method, self.path()) { Activity::Poll } else { Activity::Work }
    }

    pub(crate) fn new(parts: &Parts, identity: &Identity) -> Result<Self, Status> {
        check_bearer(&parts.headers, identity)?;
        if parts.method == Method::CONNECT {
            return Err(Status::new(StatusCode::METHOD_NOT_ALLOWED, "CONNECT is refused: this is not a proxy"));
        }
        // An offer of h2c may be ignored; the client then carries on in HTTP/1.1.
        if tokens(&parts.headers, header::UPGRADE).any(|protocol| !protocol.eq_ignore_ascii_case("h2c")) {
            return Err(Status::bad_request(
                "connection upgrades (exec, attach, port-forward, WebSocket watches) are not supported",
            ));
        }
        // The scheme and authority of an absolute URI are ignored, as the Host header is.
        let path = parts.uri.path();
        if !path.starts_with('/') || decode_path(path).split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err(Status::bad_request(format!("the path {path:?} must start with / and hold no . or .. part")));
        }
        let target = parts.uri.query().map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));

        let headers = parts.headers.iter().filter(|(name, _)| is_forwarded(name, &parts.headers));
        let copies = headers.filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)));
        let is_election = parts.headers.contains_key(ELECTION) && is_for_one_lease(&parts.method, path);
        Ok(Self { method: parts.method.clone(), target, headers: copies.collect(), is_election })
    }
}

fn is_for_one_lease(method: &Method, path: &str) -> bool {
    let Some(rest) = path.strip_prefix("/apis/coordination.k8s.io/v1/namespaces/") else { return false };
    match rest.split('/').collect::<Vec<_>>()[..] {
        [_, "leases"] => method == Method::POST,
        [_, "leases", _] => matches!(*method, Method::GET | Method::PUT | Method::PATCH),
        _ => false,
    }
}

/// Refuses a token that names someone else. Dropped, it would leave the request with the operator's rights.
fn check_bearer(headers: &HeaderMap, identity: &Identity) -> Result<(), Status> {
    let subject = |value: &HeaderValue| {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(value.to_str().ok()?.split('.').nth(1)?).ok()?;
        Some(serde_json::from_slice::<serde_json::Value>(&claims).ok()?["sub"].as_str()?.to_owned())
    };
    match headers.get_all(header::AUTHORIZATION).iter().filter_map(subject).find(|it| *it != identity.user_name()) {
        None => Ok(()),
        Some(other) => Err(Status::new(
            StatusCode::FORBIDDEN,
            format!("the request has a token of {other:?}, but acts as {}; use impersonation", identity.user_name()),
        )),
    }
}

fn is_forwarded(name: &HeaderName, all: &HeaderMap) -> bool {
    !is_hop_by_hop(name)
        && !DROPPED.contains(&name.as_str())
        && !DROPPED_PREFIXES.iter().any(|prefix| name.as_str().starts_with(prefix))
        // Without its impersonation, a request would have more rights than it was meant to.
        && (name.as_str().starts_with("impersonate-") || !connection_has(all, name.as_str()))
}

pub(crate) fn is_hop_by_hop(name: &HeaderName) -> bool {
    HOP_BY_HOP.contains(&name.as_str())
}

/// Whether the `Connection` header lists `option`.
pub(crate) fn connection_has(headers: &HeaderMap, option: &str) -> bool {
    tokens(headers, header::CONNECTION).any(|token| token.eq_ignore_ascii_case(option))
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

/// A path as the API server's router sees it.
pub(crate) fn decode_path(path: &str) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(path).decode_utf8_lossy()
}
