//! `WasmOperator` resources, written as a user writes them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{ControlPlane, eventually};

/// A `WasmOperator` manifest.
#[derive(Clone, Debug)]
pub struct Operator {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its spec.
    pub spec: Value,
}

/// What an operator's status says of its current generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// The `Ready` condition. Absent until the host has seen this generation.
    pub ready: Option<bool>,
    /// That condition's reason.
    pub reason: String,
    /// That condition's message.
    pub message: String,
    /// How often the guest was restarted.
    pub restarts: u64,
    /// The node that runs it.
    pub node: String,
}

impl Operator {
    /// An operator with default settings that runs the module at `url`.
    pub fn new(namespace: &str, name: &str, url: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into(), spec: json!({"module": {"url": url}}) }
    }

    /// Merges `patch` into the spec. Objects merge, lists grow, and other values replace.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.spec, patch);
        self
    }

    /// The whole resource.
    pub fn manifest(&self) -> Value {
        json!({
            "apiVersion": "hibernal.dev/v1alpha1",
            "kind": "WasmOperator",
            "metadata": {"name": self.name, "namespace": self.namespace},
            "spec": self.spec,
        })
    }

    /// Creates or changes the resource.
    pub async fn apply(self, cluster: &ControlPlane) -> Result<Self> {
        cluster.apply(&self.manifest()).await?;
        Ok(self)
    }

    /// Reads the status.
    pub async fn status(&self, cluster: &ControlPlane) -> Result<Status> {
        let object = cluster.get(&self.manifest()).await?;
        let status = &object["status"];
        let current = |condition: &&Value| {
            condition["type"] == "Ready" && condition["observedGeneration"] == object["metadata"]["generation"]
        };
        let condition = status["conditions"].as_array().into_iter().flatten().find(current).unwrap_or(&Value::Null);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Ok(Status {
            ready: condition["status"].as_str().map(|status| status == "True"),
            reason: text(&condition["reason"]),
            message: text(&condition["message"]),
            restarts: status["restarts"].as_u64().unwrap_or(0),
            node: text(&status["node"]),
        })
    }

    /// Waits for a status that `wanted` accepts.
    pub async fn reaches(
        &self,
        cluster: &ControlPlane,
        what: &str,
        wanted: impl Fn(&Status) -> bool,
    ) -> Result<Status> {
        eventually(&format!("{}/{} to show {what}", self.namespace, self.name), async || {
            let status = self.status(cluster).await?;
            ensure!(wanted(&status), "it shows {status:?}");
            Ok(status)
        })
        .await
    }

    /// Waits for `Ready=True`.
    pub async fn ready(&self, cluster: &ControlPlane) -> Result<Status> {
        self.reaches(cluster, "Ready=True", |status| status.ready == Some(true)).await
    }

    /// Waits for `Ready=False` with `cause` in the reason or message, in any letter case.
    pub async fn not_ready(&self, cluster: &ControlPlane, cause: &str) -> Result<Status> {
        self.reaches(cluster, &format!("Ready=False because of {cause:?}"), |status| {
            let said = format!("{} {}", status.reason, status.message);
            status.ready == Some(false) && said.to_lowercase().contains(&cause.to_lowercase())
        })
        .await
    }
}

fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                merge(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(target), Value::Array(patch)) => target.extend(patch),
        (target, patch) => *target = patch,
    }
}
