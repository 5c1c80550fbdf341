//! The ServiceAccount tokens that a spec's projected volumes ask for.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hibernal_api::{Failure, Reason};
use hibernal_gateway::Identity;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{ServiceAccount, ServiceAccountTokenProjection};
use kube::{Api, Client};
use tokio::time::{Instant, timeout};

use super::objects::TIMEOUT;

const DEFAULT_SECONDS: i64 = 3600;
/// As the kubelet does, a token is replaced at four fifths of its life, or after a day.
const LONGEST_USE: Duration = Duration::from_secs(86_400);

/// By audience and lifetime, each with the moment at which to replace it.
#[derive(Default)]
pub struct Tokens(BTreeMap<(Option<String>, i64), (Bytes, Instant)>);

impl Tokens {
    pub async fn get(
        &mut self,
        client: &Client,
        identity: &Identity,
        wanted: &ServiceAccountTokenProjection,
    ) -> Result<Bytes, Failure> {
        let audience = wanted.audience.clone().filter(|audience| !audience.is_empty());
        let key = (audience, wanted.expiration_seconds.unwrap_or(DEFAULT_SECONDS));
        if let Some((token, _)) = self.0.get(&key).filter(|(_, stale_at)| Instant::now() < *stale_at) {
            return Ok(token.clone());
        }
        let spec = TokenRequestSpec {
            audiences: key.0.iter().cloned().collect(),
            expiration_seconds: Some(key.1),
            ..Default::default()
        };
        let (request, params) = (TokenRequest { spec, ..Default::default() }, Default::default());
        let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &identity.namespace);
        let failed =
            |reason, cause: String| Failure::new(reason, format!("no token for ServiceAccount {identity}: {cause}"));
        let granted =
            timeout(TIMEOUT, accounts.create_token_request(&identity.service_account, &params, &request)).await;
        let granted =
            granted.map_err(|late| failed(Reason::ApiError, late.to_string()))?.map_err(|error| match error {
                kube::Error::Api(status) if status.code == 404 => failed(Reason::ServiceAccountMissing, status.message),
                kube::Error::Api(status) => failed(Reason::ApiError, status.message),
                error => failed(Reason::ApiError, hibernal_base::root_cause(&error)),
            })?;
        let life = Duration::from_secs(granted.spec.expiration_seconds.unwrap_or(key.1).unsigned_abs());
        let token = Bytes::from(granted.status.map(|status| status.token).unwrap_or_default());
        self.0.insert(key, (token.clone(), Instant::now() + LONGEST_USE.min(life / 5 * 4)));
        Ok(token)
    }

    pub fn stale_at(&self) -> Option<Instant> {
        self.0.values().map(|(_, stale_at)| *stale_at).min()
    }
}
