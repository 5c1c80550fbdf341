//! Finding a module in an OCI registry, in the CNCF Wasm artifact layout.
//!
//! oci-client's HTTP client cannot be put under the destination rule.

use hibernal_base::Digest;
use hibernal_bundle::oci::{Reference, WASM_LAYER};
use http::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use reqwest::Response;
use serde_json::Value;
use url::Url;

use crate::Error;
use crate::mirrors::Source;
use crate::web::{Web, document, refused};

/// The layer types of the tools that came before the CNCF layout.
const OLDER_LAYERS: [&str; 2] =
    ["application/vnd.wasm.content.layer.v1+wasm", "application/vnd.module.wasm.content.layer.v1+wasm"];
const MANIFESTS: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
                         application/vnd.docker.distribution.manifest.v2+json, \
                         application/vnd.docker.distribution.manifest.list.v2+json";
/// How many manifests of an index, and of the indexes in it, are looked at.
const MAX_MANIFESTS: usize = 8;

/// One repository, and the permission to pull from it once that has been asked for.
pub(crate) struct Repository<'a> {
    web: &'a Web,
    reference: Reference,
    base: Url,
    /// Base64 of `user:password`.
    login: Option<String>,
    pub(crate) headers: HeaderMap,
}

impl<'a> Repository<'a> {
    pub(crate) fn new(web: &'a Web, Source { reference, base }: &Source, login: Option<String>) -> Self {
        Self { web, reference: reference.clone(), base: base.clone(), login, headers: HeaderMap::new() }
    }

    pub(crate) fn url(&self, collection: &str, name: &str) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("HTTP URLs have paths").pop_if_empty().extend([collection, name]);
        url
    }

    /// The digest of the module that the reference names.
    pub(crate) async fn module(&mut self) -> Result<Digest, Error> {
        let name = self.reference.digest().or(self.reference.tag()).unwrap_or("latest").to_owned();
        let url = self.url("manifests", &name);
        let (mut candidates, mut problem) = (vec![name], "its index has no wasm platform".to_owned());
        for _ in 0..MAX_MANIFESTS {
            let Some(name) = candidates.pop() else { break };
            let manifest = self.manifest(&name).await?;
            candidates.extend(wasm_entries(&manifest).iter().rev().map(Digest::to_string));
            let is_wasm =
                |layer: &&Value| OLDER_LAYERS.iter().chain([&WASM_LAYER]).any(|kind| layer["mediaType"] == *kind);
            match manifest["layers"].as_array().map(|layers| Vec::from_iter(layers.iter().filter(is_wasm))).as_deref() {
                Some([layer]) => return Ok(layer["digest"].as_str().unwrap_or_default().parse()?),
                None if manifest["manifests"].is_array() => {}
                _ => problem = format!("it is not a Wasm artifact, which has one {WASM_LAYER} layer"),
            }
        }
        Err(refused(&url, problem))
    }

    /// Gets a new token.
    pub(crate) async fn renew(&mut self) -> Result<(), Error> {
        self.headers.clear();
        self.module().await.map(drop)
    }

    async fn manifest(&mut self, name: &str) -> Result<Value, Error> {
        let url = self.url("manifests", name);
        let accepting = |headers: &HeaderMap| {
            let mut headers = headers.clone();
            headers.insert(ACCEPT, HeaderValue::from_static(MANIFESTS));
            headers
        };
        let mut response = self.web.get(&url, accepting(&self.headers)).await?;
        // Only the registry itself may ask for the login, not a server that it redirected to.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            self.authorize(&url, &response).await?;
            response = self.web.get(&url, accepting(&self.headers)).await?;
        }
        let body = document(&url, self.permitted(&url, response)?).await?;
        if name.contains(':') && name.parse::<Digest>()? != Digest::of(&body) {
            return Err(refused(&url, "the manifest does not have that digest"));
        }
        serde_json::from_slice(&body).map_err(|_| refused(&url, "the manifest is not JSON"))
    }

    /// Answers the registry's challenge, with the login itself or with a token that the login is exchanged for.
    async fn authorize(&mut self, url: &Url, challenged: &Response) -> Result<(), Error> {
        let secret = |value: String| {
            let mut value = HeaderValue::try_from(value).map_err(|_| refused(url, "the credentials are not text"))?;
            value.set_sensitive(true);
            Ok::<_, Error>(HeaderMap::from_iter([(AUTHORIZATION, value)]))
        };
        let basic = self.login.as_ref().map(|login| secret(format!("Basic {login}"))).transpose()?.unwrap_or_default();
        let Some(mut realm) = token_url(challenged.headers()) else {
            self.headers = basic;
            return Ok(());
        };
        if realm.scheme() != "https" && realm.scheme() != url.scheme() {
            return Err(refused(url, "its token service is not HTTPS"));
        }
        realm.query_pairs_mut().append_pair("scope", &format!("repository:{}:pull", self.reference.repository()));
        let answer = document(&realm, self.permitted(&realm, self.web.get(&realm, basic).await?)?).await?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        self.headers =
            secret(format!("Bearer {}", token.ok_or_else(|| refused(&realm, "the answer holds no token"))?))?;
        Ok(())
    }

    fn permitted(&self, url: &Url, response: Response) -> Result<Response, Error> {
        let status = response.status();
        if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Ok(response);
        }
        let advice = match self.login {
            Some(_) => "check the pull secret's user and password".into(),
            None => format!("name a Secret with a login for {} in spec.module.pullSecrets", self.reference.registry()),
        };
        Err(refused(url, format!("the server answered {status}; {advice}")))
    }
}

/// The entries of an index that may be Wasm, those that say so first.
fn wasm_entries(index: &Value) -> Vec<Digest> {
    let entries = index["manifests"].as_array().map_or(&[][..], Vec::as_slice);
    let says_so = |entry: &&Value| {
        let starts = |field, start| entry["platform"][field].as_str().is_some_and(|text: &str| text.starts_with(start));
        starts("architecture", "wasm") || starts("os", "wasi")
    };
    let is_open = |entry: &&Value| !says_so(entry) && (entry["platform"].is_null() || entries.len() == 1);
    let candidates = entries.iter().filter(says_so).chain(entries.iter().filter(is_open));
    candidates.filter_map(|entry| entry["digest"].as_str()?.parse().ok()).collect()
}

/// Where a Bearer challenge says to ask for a token.
fn token_url(headers: &HeaderMap) -> Option<Url> {
    let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    let mut challenges = values.flat_map(|value| http_auth::parse_challenges(value).unwrap_or_default());
    let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let param = |name| {
        bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
    };
    let mut url: Url = param("realm")?.parse().ok()?;
    url.query_pairs_mut().extend_pairs(param("service").map(|service| ("service", service)));
    Some(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_gives_its_wasm_entries_before_those_with_no_platform() {
        let platforms = [None, Some(("linux", "amd64")), Some(("unknown", "unknown")), Some(("wasi", "wasm32"))];
        let entry = |(at, platform): (u8, Option<(&str, &str)>)| {
            let platform =
                platform.map(|(os, architecture)| serde_json::json!({"os": os, "architecture": architecture}));
            serde_json::json!({"digest": Digest::of(&[at]), "platform": platform})
        };
        let index = serde_json::json!({"manifests": Vec::from_iter((0..).zip(platforms).map(entry))});
        assert_eq!(wasm_entries(&index), [Digest::of(&[3]), Digest::of(&[0])]);
    }

    #[test]
    fn a_bearer_challenge_leads_to_its_token_service() {
        let url =
            |challenge| token_url(&HeaderMap::from_iter([(WWW_AUTHENTICATE, HeaderValue::from_static(challenge))]));
        let bearer = r#"Basic realm="x", Bearer realm="https://auth.test/token",scope="a,b",service="the registry""#;
        assert_eq!(url(bearer).unwrap().as_str(), "https://auth.test/token?service=the+registry");
        assert_eq!(url(r#"Basic realm="https://auth.test""#), None);
    }
}
