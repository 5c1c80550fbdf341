//! Who a change is made as, and waiting for the API server.
//!
//! | Identity | Used for |
//! |---|---|
//! | the daemon's own | reading pull secrets, Events, the installer's token |
//! | the installer ServiceAccount | bundles from the sideload folder and the channel |
//! | a caller, impersonated | what is left of their push when they have applied it; their rollbacks and removals |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::{NAMESPACE, RequestError, items};
use hibernal_apply::Objects;
use hibernal_base::Backoff;
use http::{HeaderName, HeaderValue};
use k8s_openapi::api::authentication::v1::TokenRequest;
use kube::config::AuthInfo;
use kube::{Client, Config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Error;

const INSTALLER: &str = "hibernal-installer";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);

/// A user, as the API server authenticated them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    /// The user's name.
    pub user: String,
    /// The user's groups.
    pub groups: Vec<String>,
    /// The `X-Remote-Extra-` headers, by the rest of their names, which stay percent-encoded.
    pub extra: BTreeMap<String, Vec<String>>,
}

impl Caller {
    fn impersonation(&self) -> Result<Vec<(HeaderName, HeaderValue)>, Error> {
        let groups = self.groups.iter().map(|group| ("group".to_owned(), group));
        let extra = self.extra.iter().flat_map(|(key, values)| values.iter().map(move |v| (format!("extra-{key}"), v)));
        let headers = [("user".to_owned(), &self.user)].into_iter().chain(groups).chain(extra).map(|(name, value)| {
            Some((format!("impersonate-{name}").parse().ok()?, HeaderValue::from_bytes(value.as_bytes()).ok()?))
        });
        // With an empty name the API server would not impersonate, and would use the installer's rights.
        let headers = headers.collect::<Option<_>>().filter(|_| !self.user.trim().is_empty());
        headers.ok_or_else(|| Error::Invalid(format!("cannot act for the user {:?}", self.user)))
    }
}

/// Makes clients when they are needed, so that an idle device keeps no connection for installs.
#[derive(Clone)]
pub struct Clients {
    config: Arc<Config>,
}

impl Clients {
    /// `config` is the daemon's own. Its API server need not be up yet.
    pub fn new(mut config: Config) -> Self {
        config.read_timeout = Some(REQUEST_TIMEOUT);
        config.default_retry = false;
        Self { config: config.into() }
    }

    /// A client with the daemon's own rights.
    pub fn daemon(&self) -> Result<Client, Error> {
        connect(Config::clone(&self.config))
    }

    /// A bundle's objects, with the rights of `caller`, or of the installer if there is none.
    pub(crate) async fn objects(&self, bundle: &str, caller: Option<&Caller>) -> Result<Objects, Error> {
        Ok(Objects::new(self.installer(caller).await?, bundle))
    }

    async fn installer(&self, caller: Option<&Caller>) -> Result<Client, Error> {
        let mut config = Config::clone(&self.config);
        config.auth_info =
            AuthInfo { token: Some(installer_token(&self.daemon()?).await?.into()), ..Default::default() };
        config.headers = caller.map(Caller::impersonation).transpose()?.unwrap_or_default();
        connect(config)
    }

    /// Whether a kubelet has ever reported on a Node, as far as the installer may know.
    pub(crate) async fn sees_a_kubelet(&self) -> Result<bool, Error> {
        let request = http::Request::get("/api/v1/nodes?limit=20").body(Vec::new()).expect("the path is valid");
        let nodes = match self.installer(None).await?.request::<Value>(request).await {
            Err(kube::Error::Api(status)) if status.code == 403 => return Ok(false),
            answer => answer.map_err(RequestError::to("list the Nodes"))?,
        };
        let conditions = items(&nodes["items"]).map(|node| &node["status"]["conditions"]);
        Ok(conditions.flat_map(items).any(|condition| condition["type"] == "Ready"))
    }

    /// Runs `work` once the API server is up, and again whenever an outage made it fail. A failure that a healthy
    /// server might not repeat, such as a conflict, is tried `attempts` times.
    pub(crate) async fn retry<T, F>(&self, attempts: u32, work: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut backoff = Backoff::up_to(Duration::from_secs(30));
        loop {
            let mut outage = Backoff::up_to(Duration::from_secs(4));
            while !self.server_is_up().await {
                (outage.failures() == 2).then(|| tracing::info!("an install is waiting for the API server"));
                sleep(outage.jittered()).await;
            }
            let error = match Box::pin(work()).await {
                Err(error @ Error::Api(_)) => error,
                result => return result,
            };
            if self.server_is_up().await {
                if backoff.failures() + 1 >= attempts || !error.may_pass() {
                    return Err(error);
                }
                sleep(backoff.jittered()).await;
            }
        }
    }

    /// A server that is starting answers 403 and 404 for things that it has not loaded yet, so ask if it is ready.
    async fn server_is_up(&self) -> bool {
        let Ok(client) = self.daemon() else { return false };
        for path in ["/readyz", "/apis/hibernal.dev/v1alpha1"] {
            let request = http::Request::get(path).body(Vec::new().into()).expect("the path is valid");
            if !client.send(request).await.is_ok_and(|response| response.status().is_success()) {
                return false;
            }
        }
        true
    }
}

fn connect(config: Config) -> Result<Client, Error> {
    let unusable = |error| Error::Invalid(format!("cannot make a client for the API server: {error:#}"));
    hibernal_client::connect(&config).map_err(unusable)
}

async fn post<T: serde::de::DeserializeOwned>(client: &Client, path: &str, body: Value) -> kube::Result<T> {
    let request = http::Request::post(path).header("content-type", "application/json").body(body.to_string().into());
    client.request(request.map_err(kube::Error::HttpError)?).await
}

/// A short-lived token of the installer. If its ServiceAccount does not exist, it is made a cluster administrator,
/// because that is what a trusted signing key is. An account that exists keeps the rights that it was given.
async fn installer_token(daemon: &Client) -> Result<String, Error> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{INSTALLER}/token");
    let request = || post::<TokenRequest>(daemon, &path, json!({"spec": {"expirationSeconds": 3600}}));
    let mut answer = request().await;
    if matches!(&answer, Err(kube::Error::Api(status)) if status.code == 404) {
        create_installer(daemon)
            .await
            .map_err(RequestError::to(format!("create ServiceAccount {NAMESPACE}/{INSTALLER}")))?;
        answer = request().await;
    }
    let answer = answer.map_err(RequestError::to(format!("get a token for ServiceAccount {NAMESPACE}/{INSTALLER}")))?;
    let status = serde_json::to_value(answer.status).unwrap_or_default();
    Ok(status["token"].as_str().unwrap_or_default().to_owned())
}

async fn create_installer(daemon: &Client) -> kube::Result<()> {
    let create = async |path: &str, object: Value| match post::<Value>(daemon, path, object).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
        result => result.map(|_| true),
    };
    create("/api/v1/namespaces", json!({"metadata": {"name": NAMESPACE}})).await?;
    let binding = json!({
        "metadata": {"name": INSTALLER},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": INSTALLER}],
    });
    if create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await? {
        // The authorizer learns of a binding a moment after it is stored.
        let user = format!("system:serviceaccount:{NAMESPACE}:{INSTALLER}");
        let review =
            json!({"spec": {"user": user, "resourceAttributes": {"verb": "*", "group": "*", "resource": "*"}}});
        for _ in 0..100 {
            let answer: Value =
                post(daemon, "/apis/authorization.k8s.io/v1/subjectaccessreviews", review.clone()).await?;
            if answer["status"]["allowed"] == true {
                break;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
    // Last, so that an interruption leaves no account without its binding.
    let account = json!({"metadata": {"name": INSTALLER}});
    create(&format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts"), account).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_is_impersonated_whole() {
        let extra = [("example.com%2fscope".to_owned(), vec!["read".to_owned()])].into();
        let caller = Caller { user: "zoë".into(), groups: vec!["a".into(), "b".into()], extra };
        let headers = caller.impersonation().unwrap();
        let lines: Vec<_> = headers
            .iter()
            .map(|(name, value)| format!("{name}: {}", String::from_utf8_lossy(value.as_bytes())))
            .collect();
        let extra = "impersonate-extra-example.com%2fscope: read";
        assert_eq!(lines, ["impersonate-user: zoë", "impersonate-group: a", "impersonate-group: b", extra]);
    }

    #[test]
    fn a_caller_who_cannot_be_named_never_gets_the_installers_rights() {
        for user in ["", " ", "a\r\nb"] {
            assert!(Caller { user: user.into(), ..Caller::default() }.impersonation().is_err(), "{user:?}");
        }
    }
}
