//! The site's proxy and certificate authorities, which k3s and `hibernald` both follow.

use anyhow::Result;
use hibernal_config::{CLUSTER_NETWORKS, Certificate, Config};

use crate::Root;
use crate::interfaces::STEADY_ADDRESS;

const AUTHORITIES: &str = "run/hibernal/authorities.pem";

pub(crate) fn write_authorities(root: &Root, config: &Config) -> Result<()> {
    root.write_public(AUTHORITIES, &config.certificate_authorities.iter().map(Certificate::to_pem).collect::<String>())
}

/// The path of the file with the site's authorities, if it has any.
pub(crate) fn authorities(config: &Config) -> Option<String> {
    (!config.certificate_authorities.is_empty()).then(|| format!("/{AUTHORITIES}"))
}

/// Lines for an `EnvironmentFile`. What is in the cluster, or on a fixed address's network, is reached directly.
pub(crate) fn proxy_environment(config: &Config) -> String {
    let Some(proxy) = &config.proxy else { return String::new() };
    let own = config.network.address.into_iter().chain(config.wireguard.as_ref().map(|tunnel| tunnel.address));
    let networks = own.chain(CLUSTER_NETWORKS).map(|network| network.trunc().to_string());
    let names = ["localhost", "127.0.0.0/8", "::1", ".svc", ".local"].into_iter().chain(config.join_host());
    let direct =
        names.map(str::to_owned).chain([STEADY_ADDRESS.to_string()]).chain(networks).chain(proxy.except.clone());
    format!("HTTP_PROXY={0}\nHTTPS_PROXY={0}\nNO_PROXY={1}\n", proxy.url, Vec::from_iter(direct).join(","))
}

#[cfg(test)]
mod tests {
    use hibernal_config::Proxy;

    use super::*;

    #[test]
    fn the_cluster_and_the_own_network_bypass_the_proxy() {
        let mut config = Config { join: Some("https://barn.example:6443".into()), ..Config::named("shed") };
        assert_eq!(proxy_environment(&config), "");
        config.network.address = "192.0.2.7/24".parse().ok();
        config.proxy = Some(Proxy { url: "http://p:3128".into(), except: vec!["site.example".into()] });
        let direct = "localhost,127.0.0.0/8,::1,.svc,.local,barn.example,203.0.113.254,192.0.2.0/24,10.42.0.0/16,\
                      10.43.0.0/16,site.example";
        let expected = format!("HTTP_PROXY=http://p:3128\nHTTPS_PROXY=http://p:3128\nNO_PROXY={direct}\n");
        assert_eq!(proxy_environment(&config), expected);
    }
}
