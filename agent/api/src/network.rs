//! `spec.network`: the ways out of an operator's network, and into it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An operator's own network. It is closed but for the API server and what is listed here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkSpec {
    /// Where the operator may connect to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub egress: Vec<EgressRule>,
    /// The operator's ports that a Service leads to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub listen: Vec<ListenPort>,
    /// The name of that Service, which the host makes. Defaults to the operator's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub service_name: Option<String>,
}

/// TCP ports of a named host or of a range of addresses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EgressRule {
    /// A name, `*.` and a domain for every name below it, or one address. Give this or `cidr`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub host: Option<String>,
    /// A range of addresses, such as `10.0.0.0/8`. Give this or `host`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub cidr: Option<String>,
    /// The ports.
    #[schemars(length(min = 1, max = 64), inner(range(min = 1)))]
    pub ports: Vec<u16>,
}

/// A TCP port that the operator listens on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListenPort {
    /// The port in the operator's own network.
    #[schemars(range(min = 1))]
    pub port: u16,
    /// The port of the Service. Defaults to `port`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub service_port: Option<u16>,
    /// The port's name in the Service. In the host's Service it defaults to `tcp-` and the Service's port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub name: Option<String>,
    /// A Service of your own that has this port, in place of the one that the host makes. It must have no selector,
    /// and the annotation `hibernal.dev/operator` with the operator's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub service: Option<String>,
    /// Every connection is a scrape, and so does not count as work. `GET /metrics` is known for one without this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metrics: bool,
    /// The host speaks TLS to callers, with a certificate that it renews and gives to webhook configurations.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tls: bool,
}
