//! What the cluster knows about this machine: its addresses and its labels.

use std::net::{IpAddr, UdpSocket};

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client};

use crate::lease::code;
use crate::placement::Labels;

/// What there is to read, or nothing if it is absent or withheld. A bare API server has no Nodes.
fn optional<T>(read: kube::Result<T>) -> kube::Result<Option<T>> {
    match read {
        Err(error) if matches!(code(&error), Some(403 | 404)) => Ok(None),
        read => read.map(Some),
    }
}

pub(crate) async fn read_node(client: &Client, name: &str) -> kube::Result<Option<Node>> {
    optional(Api::all(client.clone()).get(&name.to_ascii_lowercase()).await)
}

/// The Node's labels, over those that a kubelet would have given it.
pub(crate) fn labels(name: &str, node: Option<&Node>) -> Labels {
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let known = [("hostname", name), ("arch", arch), ("os", std::env::consts::OS)];
    let known = known.map(|(key, value)| (format!("kubernetes.io/{key}"), value.to_owned()));
    known.into_iter().chain(node.and_then(|node| node.metadata.labels.clone()).unwrap_or_default()).collect()
}

fn on_this_machine<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    let addresses = texts.filter_map(|text| text.parse::<IpAddr>().ok());
    addresses.filter(|address| !address.is_unspecified() && UdpSocket::bind((*address, 0)).is_ok()).collect()
}

/// The Node's `InternalIP`s that this machine has.
pub(crate) fn internal_addresses(node: Option<&Node>) -> Vec<IpAddr> {
    let all = node.and_then(|node| node.status.as_ref()?.addresses.as_ref()).into_iter().flatten();
    on_this_machine(all.filter(|entry| entry.type_ == "InternalIP").map(|entry| &entry.address))
}

/// The addresses of this machine among the Node's, and then among the API server's. The latter serve where there is
/// no kubelet, and so no Node.
pub async fn own_addresses(client: &Client, node: &str) -> kube::Result<Vec<IpAddr>> {
    let mut found = internal_addresses(read_node(client, node).await?.as_ref());
    let slice = optional(Api::<EndpointSlice>::namespaced(client.clone(), "default").get("kubernetes").await)?;
    let slice = serde_json::to_value(slice).unwrap_or_default();
    let endpoints = slice["endpoints"].as_array().into_iter().flatten();
    let texts: Vec<String> = endpoints.filter_map(|endpoint| Some(endpoint["addresses"][0].as_str()?.into())).collect();
    found.extend(on_this_machine(texts.iter()));
    Ok(found)
}

/// The address from which this machine reaches `server`. No packet is sent.
pub(crate) async fn facing(server: &http::Uri) -> Option<IpAddr> {
    let host = server.host()?.trim_matches(['[', ']']);
    tokio::net::lookup_host((host, server.port_u16().unwrap_or(443))).await.ok()?.find_map(|server| {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(server).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
    })
}
