//! A ServiceAccount's short-lived token, renewed when it is next needed.

use std::time::Duration;

use hibernal_base::{name::is_path_segment, root_cause};
use http::HeaderValue;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::Api;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep_until, timeout},
};

use crate::{Error, Identity, Upstream};

const LIFETIME_SECONDS: i64 = 3600;
/// The least time between token requests, so that a guest cannot keep the host's own client busy.
const SPACING: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// While the old token is valid, requests wait only this long for a new one, and a failure is tried again after four
/// times as long.
const EARLY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Tokens {
    pub(crate) identity: Identity,
    latest: Mutex<Attempt>,
    fault: watch::Sender<Option<Error>>,
}

/// The outcome of a token request, which stands until `stale_at`.
struct Attempt {
    authorization: Result<HeaderValue, Error>,
    made_at: Instant,
    stale_at: Instant,
    /// Until then the token serves even if it cannot be renewed.
    valid_until: Instant,
}

impl Tokens {
    pub(crate) async fn open(upstream: &Upstream, identity: Identity) -> Result<Self, Error> {
        // The names become part of a URL that the host requests with its own rights.
        if !is_path_segment(&identity.namespace) || !is_path_segment(&identity.service_account) {
            return Err(Error::MissingServiceAccount(identity));
        }
        let first = Box::pin(Attempt::make(upstream, &identity, REQUEST_TIMEOUT)).await;
        first.authorization.clone()?;
        Ok(Self { identity, latest: Mutex::new(first), fault: watch::Sender::new(None) })
    }

    /// The value for an `Authorization` header.
    pub(crate) async fn current(&self, upstream: &Upstream) -> Result<HeaderValue, Error> {
        let mut latest = self.latest.lock().await;
        if Instant::now() >= latest.stale_at {
            sleep_until(latest.made_at + SPACING).await;
            let is_early = Instant::now() + EARLY_TIMEOUT < latest.valid_until;
            let limit = if is_early { EARLY_TIMEOUT } else { REQUEST_TIMEOUT };
            let next = Box::pin(Attempt::make(upstream, &self.identity, limit)).await;
            match next.authorization {
                Err(Error::Unreachable { .. } | Error::TokenRefused { .. }) if is_early => {
                    latest.stale_at = latest.valid_until.min(next.made_at + 4 * EARLY_TIMEOUT);
                }
                _ => *latest = next,
            }
            match &latest.authorization {
                Ok(_) => self.fault.send_if_modified(|fault| fault.take().is_some()),
                Err(gone @ Error::MissingServiceAccount(_)) => {
                    self.fault.send_if_modified(|fault| fault.replace(gone.clone()).is_none())
                }
                Err(_) => false,
            };
        }
        latest.authorization.clone()
    }

    /// Gives up a token that the API server did not accept, unless it has been replaced already.
    pub(crate) async fn discard(&self, rejected: &HeaderValue) {
        let mut latest = self.latest.lock().await;
        if latest.authorization.as_ref() == Ok(rejected) {
            (latest.stale_at, latest.valid_until) = (latest.made_at, latest.made_at);
        }
    }

    pub(crate) fn fault(&self) -> watch::Receiver<Option<Error>> {
        self.fault.subscribe()
    }
}

impl Attempt {
    async fn make(upstream: &Upstream, identity: &Identity, limit: Duration) -> Self {
        let answer = timeout(limit, request(upstream, identity)).await;
        let answer = answer.unwrap_or_else(|_| Err(upstream.unreachable(format!("no token in {limit:?}"))));
        // Ages are measured on the monotonic clock: a board's wall clock may be years out.
        let made_at = Instant::now();
        match answer {
            Ok((authorization, lifetime)) => {
                // Operators that started together should not all renew together.
                let stale_at = made_at + lifetime.mul_f64(0.6 + 0.3 * fastrand::f64());
                Self { authorization: Ok(authorization), made_at, stale_at, valid_until: made_at + lifetime }
            }
            Err(error) => {
                Self { authorization: Err(error), made_at, stale_at: made_at + SPACING, valid_until: made_at }
            }
        }
    }
}

async fn request(upstream: &Upstream, identity: &Identity) -> Result<(HeaderValue, Duration), Error> {
    let refused = |cause: &str| Error::TokenRefused { identity: identity.clone(), cause: cause.to_owned() };
    let spec = TokenRequestSpec { expiration_seconds: Some(LIFETIME_SECONDS), ..Default::default() };
    let wanted = TokenRequest { spec, ..Default::default() };
    let granted = upstream.with_host_client(|client| async move {
        let accounts = Api::<ServiceAccount>::namespaced(client, &identity.namespace);
        accounts.create_token_request(&identity.service_account, &Default::default(), &wanted).await
    });
    let granted = granted.await.map_err(|error| match error {
        kube::Error::Api(status) => match status.code {
            404 => Error::MissingServiceAccount(identity.clone()),
            429 | 500.. => upstream.unreachable(status.message),
            _ => refused(&status.message),
        },
        error => upstream.unreachable(root_cause(&error)),
    })?;

    let seconds = granted.spec.expiration_seconds.unwrap_or(LIFETIME_SECONDS).clamp(1, LIFETIME_SECONDS);
    let token = granted.status.map(|status| status.token);
    let token = token.filter(|token| !token.is_empty()).ok_or_else(|| refused("its answer holds none"))?;
    let mut authorization =
        HeaderValue::from_str(&format!("Bearer {token}")).map_err(|_| refused("its answer is not a token"))?;
    authorization.set_sensitive(true);
    Ok((authorization, Duration::from_secs(seconds.unsigned_abs())))
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    };

    use serde_json::json;
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_serves_until_it_expires_if_it_cannot_be_renewed() {
        let code = Arc::new(AtomicU16::new(201));
        let answer = {
            let (code, status) = (code.clone(), json!({"token": "a", "expirationTimestamp": "2100-01-01T00:00:00Z"}));
            let body = json!({"spec": {"audiences": []}, "status": status}).to_string();
            move |_| std::future::ready(http::Response::builder().status(code.load(Relaxed)).body(body.clone()))
        };
        let mut config = kube::Config::new("https://127.0.0.1:1".parse().unwrap());
        config.root_cert = Some(Vec::new());
        let upstream = Upstream::new(&config, kube::Client::new(tower::service_fn(answer), "default")).unwrap();
        let identity = Identity { namespace: "a".into(), service_account: "b".into() };
        let tokens = Tokens::open(&upstream, identity).await.unwrap();
        for (answer, seconds, serves) in [(500, 3300, true), (403, 200, true), (500, 101, false), (201, 2, true)] {
            code.store(answer, Relaxed);
            advance(Duration::from_secs(seconds)).await;
            assert_eq!(tokens.current(&upstream).await.is_ok(), serves, "{answer} after {seconds} s more");
        }
    }
}
