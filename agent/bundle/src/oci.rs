//! Modules in an OCI registry: how they are named, and the logins for them.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
pub use oci_spec::distribution::Reference;
use serde::Deserialize;

use crate::Error;

/// The media type of the layer that holds the module.
pub const WASM_LAYER: &str = "application/wasm";

/// Reads `oci://REGISTRY/REPOSITORY`, then `:TAG` or `@DIGEST`.
pub fn parse_reference(url: &str) -> Result<Reference, Error> {
    let invalid = |cause: String| Error::Invalid(format!("{url:?} is not like oci://REGISTRY/REPOSITORY:TAG: {cause}"));
    let name = url.strip_prefix("oci://").ok_or_else(|| invalid("it has another scheme".into()))?;
    let reference = name.parse::<Reference>().map_err(|error| invalid(error.to_string()))?;
    // Otherwise `oci://registry/ring` would silently mean an account on Docker Hub.
    match name.split_once('/') {
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => Ok(reference),
        _ => Err(invalid("the registry needs a dot or a port in its name".into())),
    }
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
}
