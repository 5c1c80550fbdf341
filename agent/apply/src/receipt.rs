//! What the datastore remembers of a bundle: the ConfigMap `hibernal-system/bundle-NAME`.

use hibernal_api::{NAMESPACE, RequestError};
use hibernal_bundle::Manifest;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;

const KEY: &str = "receipt.json";

/// It is written at the end of each change that holds.
#[derive(Default, Serialize, Deserialize)]
pub struct Receipt {
    /// Goes up with each change.
    pub serial: u64,
    /// What names the objects that were then installed.
    pub objects: Vec<Manifest>,
}

impl Receipt {
    /// One that is missing or damaged has the serial number 0.
    pub async fn read(client: Client, bundle: &str) -> Result<Self, RequestError> {
        let found = Api::<ConfigMap>::namespaced(client, NAMESPACE).get_opt(&format!("bundle-{bundle}")).await;
        let found = found.map_err(RequestError::to(format!("read the receipt of bundle {bundle}")))?;
        Ok(found.and_then(|map| serde_json::from_str(map.data?.get(KEY)?).ok()).unwrap_or_default())
    }

    /// Replaces the bundle's receipt.
    pub async fn write(&self, client: Client, bundle: &str) -> Result<(), RequestError> {
        let (name, data) = (format!("bundle-{bundle}"), json!({KEY: json!(self).to_string()}));
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
        let (api, params) = (Api::<ConfigMap>::namespaced(client, NAMESPACE), PatchParams::apply("hibernald").force());
        let written = api.patch(&name, &params, &Patch::Apply(object)).await;
        written.map(drop).map_err(RequestError::to(format!("write the receipt of bundle {bundle}")))
    }
}
