//! Why a delivery failed.

use std::fmt::Display;
use std::net::IpAddr;

use hibernal_api::root_cause;
use hibernal_bundle::Digest;

/// A refusal or a failure. Its text is the whole cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A bundle, a digest or a file is at fault.
    #[error(transparent)]
    Bundle(#[from] hibernal_bundle::Error),
    /// The API server refused a request, or could not be reached.
    #[error("cannot {action}: {message}")]
    Api {
        /// What was attempted.
        action: String,
        /// The HTTP status, if there was an answer.
        code: Option<u16>,
        /// The server's or the connection's explanation.
        message: String,
    },
    /// Another node could not be asked, or broke off.
    #[error(transparent)]
    Peer(#[from] hibernal_cluster::PeerError),
    /// A manifest's kind is not served.
    #[error("{0}: the cluster does not serve this kind and version; correct it, or bundle its definition")]
    UnknownKind(String),
    /// A replay.
    #[error("version {version} of {name} is older than version {newer}; only `hibernal rollback` goes back")]
    Older {
        /// The bundle's name.
        name: String,
        /// The refused version.
        version: u64,
        /// The version that the device has, or had until it was removed.
        newer: u64,
    },
    /// One version number, two contents.
    #[error("version {1} of {0} is already installed with other contents; give the new bundle a higher version")]
    SameVersion(String, u64),
    /// An administrator took this version away, and a stick or a channel still offers it.
    #[error("version {1} of {0} was rolled back or removed; push it to have it again, or make a higher version")]
    Withdrawn(String, u64),
    /// There is no such bundle.
    #[error("no bundle named {0:?} is installed")]
    NotInstalled(String),
    /// Another change to the bundle is under way.
    #[error("bundle {0} is being changed; try again when that has ended")]
    Busy(String),
    /// A module that is named by digest alone is absent or damaged.
    #[error("module {0} is not in the store; install or push a bundle that holds it, or give spec.module.url")]
    MissingModule(Digest),
    /// An operator did not start, or did not keep running.
    #[error("WasmOperator {operator} did not become Ready: {cause}")]
    NotReady {
        /// Its namespace and name.
        operator: String,
        /// What its status says.
        cause: String,
    },
    /// The quota or the disk is full of files that are in use.
    #[error("no room for {wanted} more bytes: {limit}, and unused modules would free only {collectable}")]
    NoRoom {
        /// The bytes that were asked for.
        wanted: u64,
        /// Which limit was met.
        limit: String,
        /// The bytes that nothing needs.
        collectable: u64,
    },
    /// A download led to an address that is not allowed.
    #[error("{host} is at {address}, which is {kind}; to download from there, list it in --allow-destination")]
    Destination {
        /// The name in the URL.
        host: String,
        /// What it resolved to.
        address: IpAddr,
        /// Why that is refused.
        kind: &'static str,
    },
    /// A server could not be reached or failed, which may pass.
    #[error("cannot download {url}: {cause}")]
    Unreachable {
        /// The URL, without credentials or query.
        url: String,
        /// What happened.
        cause: String,
    },
    /// A server gave an answer that trying again will not change.
    #[error("cannot download {url}: {cause}")]
    Download {
        /// The URL, without credentials or query.
        url: String,
        /// What happened.
        cause: String,
    },
    /// A download is not the file that was asked for.
    #[error("{url} has digest {actual}, not the expected {expected}")]
    WrongDigest {
        /// The URL, without credentials or query.
        url: String,
        /// The digest that was asked for.
        expected: Digest,
        /// The digest of what came.
        actual: Digest,
    },
    /// Any other refusal.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// For `map_err`: says what a failed API request was for.
    pub(crate) fn api(action: impl Display) -> impl FnOnce(kube::Error) -> Self {
        move |error| match error {
            kube::Error::Api(status) => {
                Self::Api { action: action.to_string(), code: Some(status.code), message: status.message }
            }
            other => Self::Api { action: action.to_string(), code: None, message: root_cause(&other) },
        }
    }

    /// The HTTP status with which the API server refused.
    pub fn api_code(&self) -> Option<u16> {
        if let Self::Api { code, .. } = self { *code } else { None }
    }
}
