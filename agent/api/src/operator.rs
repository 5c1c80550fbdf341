//! The `WasmOperator` resource: what to run, and how.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar, LocalObjectReference};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Amount, NetworkSpec, Probe, Span, UnitError, Volume, VolumeMount, WasmOperatorStatus};

/// The memory limit of an operator that states none.
pub const DEFAULT_MEMORY_LIMIT: u64 = 256 << 20;

/// The quota of the scratch folder of an operator that states none.
pub const DEFAULT_SCRATCH_LIMIT: u64 = 16 << 20;

/// A Kubernetes operator that runs as WebAssembly inside `hibernald`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "hibernal.dev",
    version = "v1alpha1",
    kind = "WasmOperator",
    root = "StrictOperator",
    doc = "A Kubernetes operator that runs as WebAssembly inside hibernald.",
    namespaced,
    shortname = "wop",
    status = "WasmOperatorStatus",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Restarts","type":"integer","jsonPath":".status.restarts"}"#,
    printcolumn = r#"{"name":"Policy","type":"string","jsonPath":".spec.idle.policy"}"#,
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".status.node"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Priority","type":"string","priority":1,"jsonPath":".spec.priority"}"#,
    printcolumn = r#"{"name":"Module","type":"string","priority":1,"jsonPath":".spec.module.url"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct WasmOperatorSpec {
    /// The WebAssembly to run.
    pub module: ModuleSource,
    /// The ServiceAccount, in the same namespace, that the operator acts as. Defaults to "default".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Command-line arguments. `$(NAME)` expands from `env`, as in a Pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Environment variables, as in a Pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// ConfigMaps and Secrets whose keys become environment variables, as in a Pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<EnvFromSource>,
    /// What `volumeMounts` can name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
    /// Where the operator sees each volume.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<VolumeMount>,
    /// Where the operator may connect to, and which of its ports are exposed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Box<NetworkSpec>>,
    /// What must pass for the operator to be Ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness_probe: Option<Box<Probe>>,
    /// Labels that a node must have to run the operator, as in a Pod.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// Memory, CPU and scratch space.
    #[serde(default)]
    pub resources: Resources,
    /// Who gives way when memory is short.
    #[serde(default)]
    pub priority: Priority,
    /// When the operator is swapped out.
    #[serde(default)]
    pub idle: Idle,
    /// Stops the operator and keeps the resource.
    #[serde(default)]
    pub suspend: bool,
}

impl WasmOperatorSpec {
    /// The name of the ServiceAccount that the operator acts as.
    pub fn service_account(&self) -> &str {
        self.service_account_name.as_deref().filter(|name| !name.is_empty()).unwrap_or("default")
    }
}

/// Where a module comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModuleSource {
    /// A `file://`, `https://` or `oci://` URL. Omitted for a module that is already in the store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 4096))]
    pub url: Option<String>,
    /// `sha256:` and the module's hash in hexadecimal. Required, except with `file://` and `oci://`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub digest: Option<String>,
    /// Secrets, in the same namespace, that hold credentials for an `oci://` registry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pull_secrets: Vec<LocalObjectReference>,
}

/// What an operator may use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// Upper bounds.
    #[serde(default)]
    pub limits: Limits,
    /// What the operator expects to use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests: Option<Box<Requests>>,
}

/// What an operator expects to use. Nothing is set aside for it while it sleeps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requests {
    /// The memory that is made free for its start. The limit defaults to at least this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Amount>,
    /// For the operator to read with `resourceFieldRef`. CPU is shared by priority.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Amount>,
    /// The quota of its writable folders defaults to at least this.
    #[serde(default, rename = "ephemeral-storage", skip_serializing_if = "Option::is_none")]
    pub ephemeral_storage: Option<Amount>,
}

/// Upper bounds on memory, CPU and scratch files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    /// The largest linear memory, such as `64Mi`. Defaults to `256Mi`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Amount>,
    /// The share of one core, such as `500m`. By default, any idle CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Amount>,
    /// The most that the files in `/tmp` and each `emptyDir` may hold together. They are kept in memory. Defaults to `16Mi`.
    #[serde(default, rename = "ephemeral-storage", skip_serializing_if = "Option::is_none")]
    pub ephemeral_storage: Option<Amount>,
}

impl Limits {
    /// The CPU limit in cores, if there is one.
    pub fn cpu_cores(&self) -> Result<Option<f64>, UnitError> {
        self.cpu.as_ref().map(Amount::value).transpose()
    }
}

/// Who gives way when memory is short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Priority {
    /// Evicted last.
    LatencyCritical,
    /// Evicted after `BestEffort`.
    #[default]
    Normal,
    /// Evicted first.
    BestEffort,
}

/// When an operator is swapped out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Idle {
    /// How the moment is chosen.
    #[serde(default)]
    pub policy: IdlePolicy,
    /// For `Fixed`: the time since the last outside work.
    #[serde(default = "default_after")]
    pub after: Span,
    /// How late a short housekeeping ticker may fire while the operator is swapped. `0s` keeps tickers exact.
    #[serde(default = "default_slack")]
    pub max_timer_slack: Span,
}

fn default_after() -> Span {
    Span("30s".into())
}

fn default_slack() -> Span {
    Span("60s".into())
}

impl Default for Idle {
    fn default() -> Self {
        Self { policy: IdlePolicy::default(), after: default_after(), max_timer_slack: default_slack() }
    }
}

/// How the moment to swap out is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum IdlePolicy {
    /// Learns the operator's idle gaps, and swaps when that pays.
    #[default]
    Predictive,
    /// Swaps after a fixed time with no outside work.
    Fixed,
    /// Stays in memory.
    Never,
}

/// Which operator is meant. It is shown as `namespace/name`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "as in its metadata")]
pub struct OperatorId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl std::fmt::Display for OperatorId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
