//! Hibernal's custom resource types, and the definitions that `hibernald` installs for them.

pub mod backup;
mod device;
pub mod manage;
mod network;
mod operator;
mod status;
mod units;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use device::*;
pub use network::*;
pub use operator::*;
pub use status::*;
pub use units::{Amount, Span, UnitError};

/// The API group of every Hibernal resource.
pub const GROUP: &str = "hibernal.dev";

/// Changing this annotation on a [`WasmOperator`] restarts it.
pub const RESTARTED_AT: &str = "hibernal.dev/restarted-at";

/// The text of an error's innermost cause, which says what happened. The layers around it only name libraries.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The definitions that every daemon installs. An appliance adds that of [`Device`].
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![WasmOperator::crd()]
}
