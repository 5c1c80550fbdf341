//! Resolves the names of Services as the cluster's DNS would, which the host does not use and a device may not run.

use std::net::IpAddr;
use std::time::Duration;

use hibernal_net::{CLUSTER_DOMAIN, InCluster};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, Client};

/// How long a name that may be outside the cluster waits for the API server.
const SHORT_NAME_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
struct Name<'a> {
    /// One endpoint of a headless Service.
    host: Option<&'a str>,
    service: &'a str,
    namespace: &'a str,
    /// It cannot be a name outside the cluster.
    is_full: bool,
}

/// The Service that a Pod in the namespace `own` would try first for `name`.
fn parse<'a>(name: &'a str, own: &'a str) -> Option<Name<'a>> {
    let full = name.strip_suffix(CLUSTER_DOMAIN).unwrap_or(name).strip_suffix(".svc");
    let (host, service, namespace) = match (full, &full.unwrap_or(name).split('.').collect::<Vec<_>>()[..]) {
        (None, &[service]) => (None, service, own),
        (_, &[service, namespace]) => (None, service, namespace),
        (Some(_), &[host, service, namespace]) => (Some(host), service, namespace),
        _ => return None,
    };
    Some(Name { host, service, namespace, is_full: full.is_some() })
}

/// Looks up `name`, which is in lower case and has only a host name's characters, for an operator in `namespace`.
pub async fn find(client: &Client, namespace: &str, name: &str) -> kube::Result<InCluster> {
    match find_once(client, namespace, name).await? {
        // An ExternalName may be another Service's.
        InCluster::Outside(alias) if alias != name => find_once(client, namespace, &alias).await,
        found => Ok(found),
    }
}

async fn find_once(client: &Client, own: &str, text: &str) -> kube::Result<InCluster> {
    let outside = InCluster::Outside(text.into());
    let Some(name) = parse(text, own) else { return Ok(outside) };
    let services = Api::<Service>::namespaced(client.clone(), name.namespace);
    let lookup = services.get_opt(name.service);
    let found = if name.is_full {
        lookup.await
    } else {
        tokio::time::timeout(SHORT_NAME_WAIT, lookup).await.unwrap_or(Ok(None))
    };
    let spec = match found {
        Ok(Some(service)) => service.spec.unwrap_or_default(),
        // Names outside must not depend on the API server.
        _ if !name.is_full => return Ok(outside),
        missing => return missing.map(|_| InCluster::Addresses(Vec::new())),
    };
    if let Some(alias) = spec.external_name {
        return Ok(InCluster::Outside(alias.trim_end_matches('.').into()));
    }
    let own_addresses = addresses(spec.cluster_ips.iter().flatten());
    if name.host.is_none() && !own_addresses.is_empty() {
        return Ok(InCluster::Addresses(own_addresses));
    }
    let of_service = ListParams::default().labels(&format!("kubernetes.io/service-name={}", name.service));
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), name.namespace).list(&of_service).await?;
    let endpoints = slices.iter().flat_map(|slice| &slice.endpoints).filter(|endpoint| {
        let is_ready = endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false);
        is_ready && name.host.is_none_or(|host| endpoint.hostname.as_deref() == Some(host))
    });
    Ok(InCluster::Addresses(addresses(endpoints.flat_map(|endpoint| &endpoint.addresses))))
}

fn addresses<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.filter_map(|text| text.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_in_a_pod() {
        for (text, host, namespace, is_full) in [
            ("db", None, "own", false),
            ("db.shop", None, "shop", false),
            ("db.shop.svc", None, "shop", true),
            ("db.shop.svc.cluster.local", None, "shop", true),
            ("db-0.db.shop.svc", Some("db-0"), "shop", true),
        ] {
            assert_eq!(parse(text, "own"), Some(Name { host, service: "db", namespace, is_full }), "{text}");
        }
        for text in ["api.example.com", "db.shop.svc.example.com", "db.shop.cluster.local"] {
            assert_eq!(parse(text, "own"), None, "{text}");
        }
    }
}
