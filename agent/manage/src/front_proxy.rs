//! Who may connect, and whom a request speaks for.
//!
//! The API server authenticates the user, connects with its front-proxy certificate, and names the user in
//! headers. Those headers are believed only because no other certificate gets past the handshake.

use std::collections::BTreeMap;
use std::sync::Arc;

use hibernal_installer::Caller;
use hibernal_tls::{Identity, subject};
use http::HeaderMap;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;

use crate::Error;

/// Where the API server publishes what its front proxy looks like.
pub(crate) const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

/// The API server's `--requestheader-*` settings.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    authorities: String,
    /// Common names. As in Kubernetes, an empty list admits every certificate that the authorities signed.
    allowed_names: Vec<String>,
    username_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Settings {
    /// Reads the `data` of [`CONFIG_MAP`].
    pub(crate) fn parse(data: &serde_json::Value) -> Result<Self, Error> {
        let list = |key: &str| match data[key].as_str() {
            None | Some("") => Ok(Vec::new()),
            Some(json) => serde_json::from_str::<Option<Vec<String>>>(json)
                .map(Option::unwrap_or_default)
                .map_err(|error| Error::FrontProxy(format!("{key} is not a list of strings: {error}"))),
        };
        let authorities = data["requestheader-client-ca-file"].as_str().ok_or_else(|| {
            Error::FrontProxy("it names no authority; start the API server with --requestheader-client-ca-file".into())
        })?;
        Ok(Self {
            authorities: authorities.to_owned(),
            allowed_names: list("requestheader-allowed-names")?,
            username_headers: list("requestheader-username-headers")?,
            group_headers: list("requestheader-group-headers")?,
            extra_prefixes: list("requestheader-extra-headers-prefix")?,
        })
    }

    /// Whether a certificate that passed the handshake is the front proxy's.
    pub(crate) fn admits(&self, certificate: &CertificateDer<'_>) -> bool {
        self.allowed_names.is_empty()
            || subject::user(certificate).is_some_and(|name| self.allowed_names.contains(&name))
    }

    /// The user that the front proxy names, if it names one. The keys of `extra` stay percent-encoded.
    pub(crate) fn user(&self, headers: &HeaderMap) -> Option<Caller> {
        let text = |value: &http::HeaderValue| String::from_utf8(value.as_bytes().to_vec()).ok();
        let values = |names: &[String]| -> Vec<String> {
            let all = names.iter().flat_map(|name| headers.get_all(name.as_str()));
            all.filter(|value| !value.is_empty()).filter_map(text).collect()
        };
        let mut extra = BTreeMap::<String, Vec<String>>::new();
        for prefix in self.extra_prefixes.iter().map(|prefix| prefix.to_ascii_lowercase()) {
            for (name, value) in headers {
                if let Some(key) = name.as_str().strip_prefix(&prefix) {
                    extra.entry(key.to_owned()).or_default().extend(text(value));
                }
            }
        }
        Some(Caller {
            user: values(&self.username_headers).into_iter().next()?,
            groups: values(&self.group_headers),
            extra,
        })
    }
}

/// [`Settings`], with the TLS configuration that enforces them.
pub(crate) struct FrontProxy {
    pub(crate) settings: Settings,
    pub(crate) tls: Arc<ServerConfig>,
}

impl FrontProxy {
    pub(crate) fn new(settings: Settings, identity: &Identity) -> Result<Self, Error> {
        let unusable = |error: &dyn std::fmt::Display| Error::FrontProxy(format!("its authority is unusable: {error}"));
        let verifier =
            hibernal_tls::client_verifier(settings.authorities.as_bytes()).map_err(|error| unusable(&error))?;
        let tls = identity.server(Some(verifier)).map_err(|error| unusable(&error))?;
        Ok(Self { settings, tls: Arc::new(tls) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(allowed_names: &str) -> Settings {
        Settings::parse(&json!({
            "requestheader-client-ca-file": "",
            "requestheader-allowed-names": allowed_names,
            "requestheader-username-headers": r#"["X-Remote-User"]"#,
            "requestheader-group-headers": r#"["X-Remote-Group"]"#,
            "requestheader-extra-headers-prefix": r#"["X-Remote-Extra-"]"#,
        }))
        .unwrap()
    }

    #[test]
    fn only_allowed_names_are_admitted() {
        let named = |name| Identity::generate(name).unwrap().der().clone();
        assert!(settings(r#"["other","proxy"]"#).admits(&named("proxy")));
        assert!(!settings(r#"["proxy"]"#).admits(&named("proxy2")));
        assert!(!settings(r#"["proxy"]"#).admits(&CertificateDer::from(&b"proxy"[..])));
        assert!(settings("[]").admits(&named("anyone")));
    }

    #[test]
    fn headers_name_the_user() {
        let mut headers = HeaderMap::new();
        headers.append("x-remote-group", "ops".parse().unwrap());
        assert_eq!(settings("[]").user(&headers), None);

        headers.append("x-remote-user", http::HeaderValue::from_bytes("zoë".as_bytes()).unwrap());
        headers.append("x-remote-group", "a,b".parse().unwrap());
        headers.append("x-remote-extra-example.org%2fscope", "read".parse().unwrap());
        let expected = Caller {
            user: "zoë".into(),
            groups: vec!["ops".into(), "a,b".into()],
            extra: [("example.org%2fscope".into(), vec!["read".into()])].into(),
        };
        assert_eq!(settings("[]").user(&headers), Some(expected));
    }

    #[test]
    fn settings_without_a_usable_authority_are_refused() {
        let error = Settings::parse(&json!({"client-ca-file": "x"})).unwrap_err();
        assert!(error.to_string().contains("--requestheader-client-ca-file"), "{error}");
        assert!(FrontProxy::new(settings("[]"), &Identity::generate("x").unwrap()).is_err());
    }
}
