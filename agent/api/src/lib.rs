//! Hibernal's custom resources, the management API's wire types, and the Kubernetes objects that several crates write.

pub mod backup;
mod bounds;
mod definition;
mod device;
mod endpoints;
mod failure;
mod kubernetes;
pub mod manage;
mod network;
mod operator;
mod probe;
mod resource;
mod status;
mod units;
mod volume;

pub use definition::install_definition;
pub use device::*;
pub use endpoints::{endpoint_slice, endpoints};
pub use failure::{Failure, Reason};
pub use kubernetes::{RequestError, cause, event, explain, includes, status};
pub use network::*;
pub use operator::*;
pub use probe::*;
pub use resource::{AnyJson, WasmOperator};
pub use status::*;
pub use units::{Amount, Span, UnitError};
pub use volume::*;

/// The API group of every Hibernal resource.
pub const GROUP: &str = "hibernal.dev";

/// Changing this annotation on a [`WasmOperator`] restarts it.
pub const RESTARTED_AT: &str = "hibernal.dev/restarted-at";

/// An install sets this annotation to restart an operator whose configuration or rights it has changed. A tag keeps its
/// meaning, and `status.reloadedAt` follows.
pub const RELOADED_AT: &str = "hibernal.dev/reloaded-at";

/// The namespace of the objects that `hibernald` keeps for itself. Whoever may write the Leases there counts as a node.
pub const NAMESPACE: &str = "hibernal-system";

/// The elements of a list that may be absent.
pub fn items(list: &serde_json::Value) -> std::slice::Iter<'_, serde_json::Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// On a [`WasmOperator`]: as JSON, the `spec.module` that it can be rolled back to.
pub const PREVIOUS_MODULE: &str = "hibernal.dev/previous-module";

/// On a Service that has no selector: the name of the operator whose `spec.network.listen` may name it.
pub const SERVED_BY: &str = "hibernal.dev/operator";

/// On a CustomResourceDefinition, as `true`: its conversion webhook is given its operator's certificate.
pub const INJECT_CA: &str = "hibernal.dev/inject-ca";
