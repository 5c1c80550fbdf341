//! `spec.readinessProbe`.

use k8s_openapi::api::core::v1::HTTPHeader;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A check that must pass for the operator to be Ready. It is made only while the operator is in memory anyway.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    /// A request that must get a status from 200 to 399. Give this or `tcpSocket`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http_get: Option<HttpGet>,
    /// A port that must be open. Give this or `httpGet`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tcp_socket: Option<TcpSocket>,
    /// The time from the operator's start to the first check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initial_delay_seconds: Option<u16>,
    /// The time between checks while the operator is Ready and in memory. Defaults to 10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period_seconds: Option<u16>,
    /// How long a check may take. It is at least 10, because an operator has one thread.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u16>,
    /// How many checks in a row must pass for it to become Ready. Defaults to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub success_threshold: Option<u16>,
    /// How many checks in a row must fail for it to stop being Ready. Defaults to 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_threshold: Option<u16>,
}

/// An HTTP request to one of the operator's ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HttpGet {
    /// The port in the operator's own network. It need not be exposed.
    #[schemars(range(min = 1))]
    pub port: u16,
    /// The path and query. Defaults to `/`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 4096))]
    pub path: Option<String>,
    /// With `HTTPS` the certificate is not checked, as for a Pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<Scheme>,
    /// Further headers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub http_headers: Vec<HTTPHeader>,
}

/// Whether a request goes over TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    /// It does not.
    Http,
    /// It does.
    Https,
}

/// A connection to one of the operator's ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TcpSocket {
    /// The port in the operator's own network. It need not be exposed.
    #[schemars(range(min = 1))]
    pub port: u16,
}
