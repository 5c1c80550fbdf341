//! What leads a Service without a selector to one address of the daemon's.

use std::net::IpAddr;

use serde_json::{Value, json};

/// An EndpointSlice for the Service `name`, with these `ports`.
pub fn endpoint_slice(name: &str, address: IpAddr, ports: &Value) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/service-name": name, "endpointslice.kubernetes.io/managed-by": "hibernald"},
        },
        "addressType": if address.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": [{"addresses": [address], "conditions": {"ready": true}}],
        "ports": ports,
    })
}

/// The same as Endpoints, which are all that an API server of 1.33 or older follows to a webhook or an aggregated API.
pub fn endpoints(name: &str, address: IpAddr, ports: &Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Endpoints",
        "metadata": {"name": name, "labels": {"endpointslice.kubernetes.io/skip-mirror": "true"}},
        "subsets": [{"addresses": [{"ip": address}], "ports": ports}],
    })
}
