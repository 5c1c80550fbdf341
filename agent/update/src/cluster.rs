//! The Devices and the Lease, on the API server.

use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::{Device, DeviceStatus, OsStatus, WasmOperator};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use serde_json::json;

use crate::rollout::Node;

const LEASE_NAMESPACE: &str = "kube-system";
const LEASE: &str = "hibernal-os-update";
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) node: String,
}

/// Boxed, so that the task which mostly sleeps stays small.
async fn request<T>(what: &str, answer: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = Box::pin(tokio::time::timeout(TIMEOUT, answer)).await.context("the API server does not answer");
    answer.and_then(|answer| Ok(answer?)).with_context(|| format!("cannot {what}"))
}

impl Cluster {
    fn devices(&self) -> Api<Device> {
        Api::all(self.client.clone())
    }

    fn leases(&self) -> Api<Lease> {
        Api::namespaced(self.client.clone(), LEASE_NAMESPACE)
    }

    pub(crate) async fn install_definition(&self) -> Result<()> {
        request("define Devices", hibernal_api::install_definition(&self.client, Device::crd())).await
    }

    /// This node's Device, which is made if it is missing.
    pub(crate) async fn own_device(&self) -> Result<Device> {
        let (api, new) = (self.devices(), Device::new(&self.node, Default::default()));
        match request("read this node's Device", api.get_opt(&self.node)).await? {
            Some(device) => Ok(device),
            None => request("make this node's Device", api.create(&Default::default(), &new)).await,
        }
    }

    /// Writes the status, unless it is so already.
    pub(crate) async fn publish(&self, device: &mut Device, os: &OsStatus) -> Result<()> {
        if device.status.as_ref().is_none_or(|status| status.os != *os) {
            device.status = Some(DeviceStatus { os: os.clone() });
            let (api, params) = (self.devices(), Default::default());
            *device = request("write the Device's status", api.replace_status(&self.node, &params, device)).await?;
        }
        Ok(())
    }

    pub(crate) async fn nodes(&self) -> Result<Vec<Node>> {
        Ok(request("list the Devices", self.devices().list(&Default::default())).await?.iter().map(node).collect())
    }

    pub(crate) async fn operators(&self) -> Result<Vec<WasmOperator>> {
        Ok(request("list the operators", Api::all(self.client.clone()).list(&Default::default())).await?.items)
    }

    pub(crate) async fn lease(&self) -> Result<Option<Lease>> {
        request("read the update Lease", self.leases().get_opt(LEASE)).await
    }

    /// Takes or gives up the Lease, unless it has changed since `read`. A missing one is only made, without a holder.
    pub(crate) async fn hold(&self, read: Option<Lease>, holding: bool) -> Result<()> {
        let api = self.leases();
        let Some(mut lease) = read else {
            let empty = Patch::Apply(
                json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": LEASE}}),
            );
            let params = PatchParams::apply("hibernald");
            return request("make the update Lease", api.patch(LEASE, &params, &empty)).await.map(drop);
        };
        lease.spec = Some(LeaseSpec { holder_identity: holding.then(|| self.node.clone()), ..Default::default() });
        let replace = async {
            match api.replace(LEASE, &Default::default(), &lease).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
                other => other.map(drop),
            }
        };
        request("change the update Lease", replace).await
    }
}

pub(crate) fn holder(lease: &Option<Lease>) -> Option<&str> {
    lease.as_ref()?.spec.as_ref()?.holder_identity.as_deref()
}

pub(crate) fn node(device: &Device) -> Node {
    let os = device.status.clone().unwrap_or_default().os;
    let failed = os.failure.map(|failure| failure.version);
    let failed = failed.filter(|version| Some(version) != device.spec.ignored_failure.as_ref());
    Node {
        name: device.name_any(),
        server: os.server,
        kubernetes: os.kubernetes.parse().ok(),
        failed: failed.and_then(|version| version.parse().ok()),
    }
}
