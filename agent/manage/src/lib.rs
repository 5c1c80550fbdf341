//! The aggregated API behind the CLI: live state, logs, uploads and bundles.
//!
//! Only the API server can connect, so every request has passed Kubernetes' authentication, RBAC and audit. One node
//! is registered with it, and passes on to the others what only they can answer.
//! [`hibernal_api::manage`] lists the requests.

mod access;
mod bundles;
mod discovery;
mod front_proxy;
mod hosts;
mod listener;
mod logs;
mod receiver;
mod recovery;
mod registration;
mod relay;
mod reply;
mod request;
mod routes;
mod server;
mod transfer;
mod updates;
mod uploads;

use std::net::SocketAddr;
use std::time::SystemTime;

use futures::stream::BoxStream;
use hibernal_api::manage::InstanceStatus;
use hibernal_base::root_cause;
pub use server::{Config, Node, Server};

/// What the API needs to know about the operators that the daemon runs.
pub trait Operators: Send + Sync + 'static {
    /// The operators in `namespace`, or in all, in any order. Asking must not wake them.
    fn instances(&self, namespace: Option<&str>) -> Vec<Instance>;

    /// The daemon's metrics: their content type, and the text.
    fn metrics(&self) -> (&'static str, String);

    /// The node that an operator's status names.
    fn node_of(&self, namespace: &str, name: &str) -> Option<String>;

    /// An operator's log, or its last `tail` lines. With `follow`, new lines come until it is deleted or moves.
    fn log(
        &self,
        namespace: &str,
        name: &str,
        tail: Option<usize>,
        follow: bool,
    ) -> Option<BoxStream<'static, LogLine>>;
}

/// One operator's live state.
#[derive(Clone, Debug)]
pub struct Instance {
    /// The WasmOperator's namespace.
    pub namespace: String,
    /// The WasmOperator's name.
    pub name: String,
    /// The state.
    pub status: InstanceStatus,
}

/// One line of a guest's output.
#[derive(Clone, Debug)]
pub struct LogLine {
    /// When it was written.
    pub time: SystemTime,
    /// The text, as the guest wrote it.
    pub text: String,
}

/// Why the API cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API server could never be sent to this address.
    #[error(
        "Kubernetes does not route to {0}; give an address of the node that is not loopback or link-local, or 0.0.0.0"
    )]
    Unroutable(SocketAddr),
    /// The port could not be opened.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
    /// The serving certificate could not be made.
    #[error("cannot make a serving certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    /// The API server's front proxy cannot be recognised.
    #[error("cannot use ConfigMap kube-system/extension-apiserver-authentication: {0}")]
    FrontProxy(String),
    /// Nothing says where this node is.
    #[error("neither Node {0:?} nor the API server has an address on this machine; give one in place of 0.0.0.0")]
    NoAddress(String),
    /// A cluster has one management API, and another daemon holds it.
    #[error("node {0:?} serves it; this node takes over if that one stops")]
    ServedElsewhere(String),
    /// A request to the API server failed.
    #[error("{request} failed: {}", root_cause(source))]
    Kubernetes {
        /// The method and path.
        request: String,
        /// The cause.
        source: Box<kube::Error>,
    },
    /// The API server did not answer.
    #[error("the API server did not answer in time")]
    Timeout,
}
