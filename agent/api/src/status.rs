//! What `hibernald` reports about an operator.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The type of the one condition that an operator has.
pub const READY: &str = "Ready";

/// In the message of an operator that is Ready, this comes before a right that it has been refused.
pub const REFUSAL_NOTE: &str = "; note: ";

/// The observed state of an operator. Swapping never changes it, so that it causes no datastore writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WasmOperatorStatus {
    /// `Ready` is true while the operator runs, resident or swapped. Otherwise it gives the cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The node that runs the operator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The `holderIdentity` of that node's Lease when it claimed the operator. The claim ends with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    /// The node that has asked to run the operator next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nominated_node: Option<String>,
    /// How often the operator has ended by itself and been started again.
    #[serde(default)]
    pub restarts: u32,
    /// The digest of the module that was last started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module_digest: Option<String>,
    /// The annotation `hibernal.dev/reloaded-at` that the conditions are about. An install sets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reloaded_at: Option<String>,
    /// Why the operator last ended by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_termination: Option<Termination>,
}

impl WasmOperatorStatus {
    /// The `Ready` condition, once there is one.
    pub fn ready(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == READY)
    }
}

/// An end that nobody asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Termination {
    /// One word, such as `Trapped` or `OutOfMemory`.
    pub reason: String,
    /// The details.
    pub message: String,
}
