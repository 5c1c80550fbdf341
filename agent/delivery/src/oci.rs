//! Finding a module in an OCI registry, in the CNCF Wasm artifact layout.
//!
//! oci-client supplies the types, but its HTTP client cannot be put under the destination rule.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hibernal_bundle::Digest;
use http::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use oci_client::Reference;
use oci_client::manifest::{OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, WASM_LAYER_MEDIA_TYPE};
use reqwest::Response;
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::Error;
use crate::web::{Web, document, refused};

/// The media type of the layer that holds the module.
pub const WASM_LAYER: &str = "application/wasm";
/// The layer types of the tools that came before the CNCF layout.
const OLDER_LAYERS: [&str; 2] = [WASM_LAYER_MEDIA_TYPE, "application/vnd.module.wasm.content.layer.v1+wasm"];

/// Reads `oci://REGISTRY/REPOSITORY`, then `:TAG` or `@DIGEST`.
pub fn parse_reference(url: &str) -> Result<Reference, Error> {
    let invalid = |cause: String| Error::Invalid(format!("{url:?} is not like oci://REGISTRY/REPOSITORY:TAG: {cause}"));
    let name = url.strip_prefix("oci://").ok_or_else(|| invalid("it has another scheme".into()))?;
    let reference: Reference = name.parse().map_err(|error: oci_client::ParseError| invalid(error.to_string()))?;
    // Otherwise `oci://registry/ring` would silently mean an account on Docker Hub.
    match name.split_once('/') {
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => Ok(reference),
        _ => Err(invalid("the registry needs a dot or a port in its name".into())),
    }
}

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
    pub(crate) fn new(
        web: &'a Web,
        reference: Reference,
        plain_http: bool,
        login: Option<String>,
    ) -> Result<Self, Error> {
        let scheme = if plain_http { "http" } else { "https" };
        let base = format!("{scheme}://{}/v2/{}/", reference.resolve_registry(), reference.repository());
        let base = base.parse().map_err(|error| Error::Invalid(format!("{base:?} is not a URL: {error}")))?;
        Ok(Self { web, reference, base, login, headers: HeaderMap::new() })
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
        let mut manifest = self.manifest(&name).await?;
        if let Some(platforms) = manifest["manifests"].as_array() {
            let wasm =
                platforms.iter().find(|entry| entry["platform"]["architecture"] == "wasm" || platforms.len() == 1);
            let digest = wasm.and_then(|entry| entry["digest"].as_str()?.parse::<Digest>().ok());
            manifest = self
                .manifest(&digest.ok_or_else(|| refused(&url, "its index has no wasm platform"))?.to_string())
                .await?;
        }
        let is_wasm = |layer: &&Value| OLDER_LAYERS.iter().chain([&WASM_LAYER]).any(|kind| layer["mediaType"] == *kind);
        match manifest["layers"].as_array().into_iter().flatten().filter(is_wasm).collect::<Vec<_>>()[..] {
            [layer] => Ok(layer["digest"].as_str().unwrap_or_default().parse()?),
            _ => Err(refused(&url, format!("it is not a Wasm artifact, which has one {WASM_LAYER} layer"))),
        }
    }

    async fn manifest(&mut self, name: &str) -> Result<Value, Error> {
        let url = self.url("manifests", name);
        let docker = oci_client::manifest::IMAGE_MANIFEST_MEDIA_TYPE;
        let accept = format!("{OCI_IMAGE_MEDIA_TYPE}, {OCI_IMAGE_INDEX_MEDIA_TYPE}, {docker}");
        let accepting = |headers: &HeaderMap| {
            let mut headers = headers.clone();
            headers.insert(ACCEPT, HeaderValue::from_str(&accept).expect("media types are ASCII"));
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

/// The login, as base64 of `user:password`, that a Docker `config.json` holds for a reference. The entry that
/// covers most of the reference's path wins.
pub fn docker_login(config: &[u8], reference: &Reference) -> Result<Option<String>, serde_json::Error> {
    #[derive(Deserialize)]
    struct Config {
        #[serde(default)]
        auths: BTreeMap<String, Entry>,
    }
    #[derive(Deserialize)]
    struct Entry {
        auth: Option<String>,
        username: Option<String>,
        password: Option<String>,
    }
    let wanted =
        [reference.registry(), reference.resolve_registry()].map(|host| format!("{host}/{}/", reference.repository()));
    let logins = serde_json::from_slice::<Config>(config)?.auths.into_iter().filter_map(|(key, entry)| {
        let place = key.split_once("://").map_or(key.as_str(), |(_, rest)| rest).trim_end_matches('/');
        let place = format!("{}/", place.trim_end_matches("/v1").trim_end_matches("/v2"));
        let pair = entry
            .username
            .zip(entry.password)
            .map(|(user, password)| BASE64_STANDARD.encode(format!("{user}:{password}")));
        let login = entry.auth.filter(|auth| !auth.is_empty()).or(pair)?;
        wanted.iter().any(|wanted| wanted.starts_with(&place)).then_some((place.len(), login))
    });
    Ok(logins.max().map(|(_, login)| login))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_reference_names_its_registry() {
        assert_eq!(parse_reference("oci://registry:5000/site/ring:v1").unwrap().registry(), "registry:5000");
        for url in
            ["oci://ring", "oci://registry/ring:v1", "oci://example.com/Ring", "example.com/ring", "oci://a.b/../c"]
        {
            assert!(parse_reference(url).is_err(), "{url}");
        }
    }

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = json!({"auths": {
            "example.com": {"auth": "host"},
            "example.com/team": {"username": "a", "password": "b"},
            "https://index.docker.io/v1/": {"auth": "hub"},
        }});
        let login = |url| docker_login(config.to_string().as_bytes(), &parse_reference(url).unwrap()).unwrap();
        assert_eq!(login("oci://example.com/teams/ring").as_deref(), Some("host"));
        assert_eq!(login("oci://example.com/team/ring").as_deref(), Some("YTpi"));
        assert_eq!(login("oci://docker.io/team/ring").as_deref(), Some("hub"));
        for url in ["oci://example.com:5000/ring", "oci://example.com.test/ring", "oci://a.test/example.com/ring"] {
            assert_eq!(login(url), None, "{url}");
        }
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
