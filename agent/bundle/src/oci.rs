//! Modules in an OCI registry: how they are named, and the logins for them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
pub use oci_spec::distribution::Reference;
use serde::Deserialize;
use serde_json::{Map, Value};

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

/// The logins, as base64 of `user:password`, that a Docker `config.json` or the older `.dockercfg` holds for a reference.
/// The entry that covers most of the reference's path comes first.
pub fn docker_logins(config: &[u8], reference: &Reference) -> Result<Vec<String>, serde_json::Error> {
    #[derive(Deserialize)]
    struct Entry {
        auth: Option<String>,
        username: Option<String>,
        password: Option<String>,
    }
    let wanted =
        [reference.registry(), reference.resolve_registry()].map(|host| format!("{host}/{}/", reference.repository()));
    let mut config: Map<String, Value> = serde_json::from_slice(config)?;
    let entries = config.remove("auths").map_or(Ok(config), serde_json::from_value)?;
    let logins = entries.into_iter().filter_map(|(key, entry)| {
        let entry = Entry::deserialize(entry).ok()?;
        let place = key.split_once("://").map_or(key.as_str(), |(_, rest)| rest).trim_end_matches('/');
        let place = format!("{}/", place.trim_end_matches("/v1").trim_end_matches("/v2"));
        let pair = entry
            .username
            .zip(entry.password)
            .map(|(user, password)| BASE64_STANDARD.encode(format!("{user}:{password}")));
        let login = entry.auth.filter(|auth| !auth.is_empty()).or(pair)?;
        // A `*` stands for one label of a host's name.
        let covers = |wanted: &String| match place.strip_prefix("*.") {
            Some(rest) => wanted
                .split_once('.')
                .is_some_and(|(label, tail)| !label.contains(['/', ':']) && tail.starts_with(rest)),
            None => wanted.starts_with(&place),
        };
        wanted.iter().any(covers).then_some((Reverse(place.len()), login))
    });
    Ok(logins.collect::<BTreeSet<_>>().into_iter().map(|(_, login)| login).collect())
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
            "*.b.test": {"auth": "any"},
            "example.com/team": {"username": "a", "password": "b"},
            "https://index.docker.io/v1/": {"auth": "hub"},
        }});
        let logins =
            |config: &Value, url| docker_logins(config.to_string().as_bytes(), &parse_reference(url).unwrap()).unwrap();
        for config in [&config, &config["auths"]] {
            assert_eq!(logins(config, "oci://example.com/teams/ring"), ["host"]);
            assert_eq!(logins(config, "oci://example.com/team/ring"), ["YTpi", "host"]);
            assert_eq!(logins(config, "oci://docker.io/team/ring"), ["hub"]);
            assert_eq!(logins(config, "oci://eu.b.test/ring"), ["any"]);
            for url in [
                "oci://example.com:5000/ring",
                "oci://example.com.test/ring",
                "oci://a.test/example.com/ring",
                "oci://a.eu.b.test/ring",
                "oci://localhost/x.b.test/ring",
            ] {
                assert!(logins(config, url).is_empty(), "{url}");
            }
        }
    }
}
