//! What `fieldRef` and `resourceFieldRef` can name.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use hibernal_api::Amount;
use k8s_openapi::api::core::v1::ResourceFieldSelector;

use super::sizes::Sizes;
use crate::operator::{Desired, Operator};

pub struct Fields {
    pub operator: Arc<Operator>,
    pub desired: Arc<Desired>,
    pub node: String,
    /// Known if the environment asks for it.
    pub node_address: Option<IpAddr>,
    pub sizes: Sizes,
    pub cpu_limit: Option<f64>,
}

impl Fields {
    pub fn field(&self, path: &str) -> Result<String, String> {
        let entry = |prefix, map: &BTreeMap<String, String>| match path.strip_prefix(prefix)? {
            "" => Some(
                map.iter()
                    .map(|(key, value)| format!("{key}={}", serde_json::json!(value)))
                    .collect::<Vec<_>>()
                    .join("\n"),
            ),
            key => Some(map.get(key.strip_prefix("['")?.strip_suffix("']")?).cloned().unwrap_or_default()),
        };
        match path {
            "metadata.name" => Ok(self.operator.id.name.clone()),
            "metadata.namespace" => Ok(self.operator.id.namespace.clone()),
            "metadata.uid" => Ok(self.operator.id.uid.clone()),
            "spec.nodeName" => Ok(self.node.clone()),
            "spec.serviceAccountName" => Ok(self.desired.spec.service_account().into()),
            // A guest's network is its own, and this is where it finds itself in it.
            "status.podIP" | "status.podIPs" => Ok(Ipv4Addr::LOCALHOST.to_string()),
            "status.hostIP" | "status.hostIPs" if let Some(address) = self.node_address => Ok(address.to_string()),
            _ => entry("metadata.labels", &self.desired.labels)
                .or_else(|| entry("metadata.annotations", &self.desired.annotations))
                .ok_or_else(|| format!("an operator has no field {path:?}")),
        }
    }

    pub fn resource(&self, selector: &ResourceFieldSelector) -> Result<String, String> {
        let amount = match selector.resource.as_str() {
            "limits.memory" => self.sizes.memory_limit as f64,
            // A guest has one thread, so one core is all that it can use.
            "limits.cpu" => self.cpu_limit.unwrap_or(1.0),
            "limits.ephemeral-storage" => self.sizes.storage_limit as f64,
            "requests.memory" => self.sizes.memory_request as f64,
            "requests.cpu" => self.sizes.cpu_request,
            "requests.ephemeral-storage" => self.sizes.storage_request as f64,
            other => return Err(format!("an operator has no resource {other:?}; use one such as limits.memory")),
        };
        let divisor = selector.divisor.as_ref().map(|divisor| divisor.0.as_str()).filter(|divisor| *divisor != "0");
        let divisor = Amount::from(divisor.unwrap_or("1")).value().map_err(|error| error.to_string())?;
        // Rounded up, but not by the error of floating point.
        Ok(((amount / divisor - 1e-6).ceil() as u64).to_string())
    }
}
