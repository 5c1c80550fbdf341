//! What one context of a kubeconfig means.

use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::Config;
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use url::{Host, Url};

const SOCKS_PORT: u16 = 1080;

/// The server and the credentials of `context`, or of the current one.
pub fn config(kubeconfig: &Kubeconfig, context: Option<&str>) -> Result<Config> {
    let name = context.or(kubeconfig.current_context.as_deref()).context("it has no current context")?;
    let context = kubeconfig.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref());
    let context = context.with_context(|| format!("it has no context {name:?}"))?;
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
    let cluster = cluster.with_context(|| format!("it has no cluster {:?}, which {name:?} names", context.cluster))?;
    let user = kubeconfig.auth_infos.iter().find(|it| Some(&it.name) == context.user.as_ref());

    let server = server(cluster)?;
    let mut config = Config::new(server.as_str().parse().context("its server is not a URL")?);
    config.default_namespace = context.namespace.clone().unwrap_or(config.default_namespace);
    config.proxy_url = proxy(cluster, &server, |name| env::var(name).ok())?;
    config.auth_info = user.and_then(|user| user.auth_info.clone()).unwrap_or_default();
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some(cluster.try_into()?);
    }
    if server.scheme() == "http" {
        // No credential travels in the clear.
        let AuthInfo { impersonate, impersonate_groups, .. } = config.auth_info;
        config.auth_info = AuthInfo { impersonate, impersonate_groups, ..AuthInfo::default() };
        return Ok(config);
    }
    config.tls_server_name = cluster.tls_server_name.clone();
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    let (data, file) = (cluster.certificate_authority_data.as_deref(), cluster.certificate_authority.as_deref());
    if let Some(pem) = data_or_file("certificate-authority", data, file)? {
        let authorities = certificates("certificate-authority", &pem)?;
        config.root_cert = Some(authorities.iter().map(|der| der.to_vec()).collect());
    }
    Ok(config)
}

fn server(cluster: &Cluster) -> Result<Url> {
    let text = cluster.server.as_deref().context("its cluster has no server")?;
    let has_authority = cluster.certificate_authority.is_some() || cluster.certificate_authority_data.is_some();
    let mut url = match text.contains("://") {
        true => Url::parse(text),
        false if has_authority => bail!("its server {text:?} must begin with https://"),
        false => Url::parse(&format!("http://{text}")),
    }
    .context("its server is not a URL")?;
    ensure!(matches!(url.scheme(), "http" | "https"), "its server must begin with https://");
    url.set_query(None);
    url.set_fragment(None);
    Ok(url)
}

/// The cluster's own proxy is always used. That of the environment is not, for loopback and for `NO_PROXY`.
fn proxy(cluster: &Cluster, server: &Url, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Uri>> {
    let either_case = |name: String| {
        [name.to_uppercase(), name].iter().filter_map(|name| variable(name)).find(|value| !value.is_empty())
    };
    let is_loopback = match server.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    // The matcher knows no ports, so an entry for the server's own port loses it.
    let port = format!(":{}", server.port_or_known_default().unwrap_or_default());
    let exempt = either_case("no_proxy".into()).unwrap_or_default();
    let exempt: Vec<_> = exempt.split(',').map(|it| it.trim().trim_end_matches(&port)).collect();
    let matcher = Matcher::builder().all("proxy").no(exempt.join(",").replace("*.", ".")).build();
    let is_exempt = is_loopback || exempt.contains(&"*") || matcher.intercept(&server.as_str().parse()?).is_none();
    let inherited = either_case(format!("{}_proxy", server.scheme())).filter(|_| !is_exempt);
    let Some(text) = cluster.proxy_url.clone().or(inherited) else { return Ok(None) };

    let mut url = Url::parse(&if text.contains("://") { text } else { format!("http://{text}") })
        .context("its proxy is not a URL")?;
    match url.scheme() {
        "http" | "https" => {}
        "socks5" | "socks5h" => _ = url.set_port(url.port().or(Some(SOCKS_PORT))),
        other => bail!("its proxy begins with {other}://; use http://, https:// or socks5://"),
    }
    url.as_str().parse().map(Some).context("its proxy is not a URL")
}

/// What `field` gives in its two forms: as base64, or as a file's name.
pub(crate) fn data_or_file(field: &str, data: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>> {
    let decode = |data| BASE64_STANDARD.decode(data).ok().with_context(|| format!("its {field}-data is not base64"));
    let read = |file| fs::read(file).with_context(|| format!("cannot read its {field} {file:?}"));
    data.map(decode).or_else(|| file.map(read)).transpose()
}

pub(crate) fn certificates(field: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
    ensure!(!found.is_empty(), "its {field} holds no PEM certificate");
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environments_proxy_is_used_where_go_uses_it() {
        for (server, own, exempt, expected) in [
            ("https://site.test:6443", None, "", Some("http://outer:3128/")),
            ("http://site.test", None, "", None),
            ("https://127.0.0.1:6443", None, "", None),
            ("https://localhost", None, "", None),
            ("https://10.1.2.3", None, ",10.0.0.0/8", None),
            ("https://10.1.2.3", None, "*", None),
            ("https://a.site.test", None, "other, *.site.test", None),
            ("https://site.test:6443", None, "site.test:6443", None),
            ("https://site.test:6443", None, "site.test:80", Some("http://outer:3128/")),
            ("https://127.0.0.1", Some("socks5://inner"), "*", Some("socks5://inner:1080/")),
        ] {
            let cluster = Cluster { proxy_url: own.map(Into::into), ..Cluster::default() };
            let set = [("https_proxy", "outer:3128"), ("ALL_PROXY", "ignored"), ("NO_PROXY", exempt)];
            let variable = |name: &str| set.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
            let chosen = proxy(&cluster, &server.parse().unwrap(), variable).unwrap();
            assert_eq!(chosen.map(|uri| uri.to_string()).as_deref(), expected, "{server} with {exempt:?}");
        }
    }

    #[test]
    fn a_server_without_tls_gets_no_credential() {
        let text = "{contexts: [{name: a, context: {cluster: a, user: a}}], users: [{name: a, user: {token: t}}],
                     clusters: [{name: a, cluster: {server: 'localhost:8001'}}]}";
        let config = config(&Kubeconfig::from_yaml(text).unwrap(), Some("a")).unwrap();
        assert!(config.cluster_url == "http://localhost:8001/" && config.auth_info.token.is_none());
    }
}
