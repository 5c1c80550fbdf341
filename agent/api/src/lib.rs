//! Hibernal's custom resource types, and the definitions that `hibernald` installs for them.

pub mod backup;
mod device;
pub mod manage;
mod network;
mod operator;
mod probe;
mod status;
mod units;
mod volume;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use device::*;
pub use network::*;
pub use operator::*;
pub use probe::*;
pub use status::*;
pub use units::{Amount, Span, UnitError};
pub use volume::*;

/// The API group of every Hibernal resource.
pub const GROUP: &str = "hibernal.dev";

/// Changing this annotation on a [`WasmOperator`] restarts it.
pub const RESTARTED_AT: &str = "hibernal.dev/restarted-at";

/// On a Service that has no selector: the name of the operator whose `spec.network.listen` may name it.
pub const SERVED_BY: &str = "hibernal.dev/operator";

/// On a CustomResourceDefinition, as `true`: its conversion webhook is given its operator's certificate.
pub const INJECT_CA: &str = "hibernal.dev/inject-ca";

/// The text of an error's innermost cause, which says what happened. The layers around it only name libraries.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The definitions that every daemon installs. An appliance adds that of [`Device`].
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![WasmOperator::crd()]
}
