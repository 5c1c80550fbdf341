//! Why a module could not be had.

use std::net::IpAddr;

use hibernal_api::{Reason, RequestError};
use hibernal_base::file::FileError;
use hibernal_base::{Digest, InvalidDigest};

/// A refusal or a failure. Its text is the whole cause. A URL in it has no credentials or query.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Bundle(#[from] hibernal_bundle::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Digest(#[from] InvalidDigest),
    #[error(transparent)]
    Api(#[from] RequestError),
    #[error(transparent)]
    Peer(#[from] hibernal_cluster::PeerError),
    #[error("module {0} is not in the store; install or push a bundle that holds it, or give spec.module.url")]
    Missing(Digest),
    #[error("no room for {wanted} more bytes: {limit}, and unused modules would free only {collectable}")]
    NoRoom { wanted: u64, limit: String, collectable: u64 },
    #[error("{host} is at {address}, which is {kind}; to download from there, list it in --allow-destination")]
    Destination { host: String, address: IpAddr, kind: &'static str },
    /// This may pass.
    #[error("cannot download {url}: {cause}")]
    Unreachable { url: String, cause: String },
    /// Trying again will not change this.
    #[error("cannot download {url}: {cause}")]
    Download { url: String, cause: String },
    /// Another login or a new token may change this.
    #[error("cannot download {url}: {cause}")]
    Unauthorized { url: String, cause: String },
    #[error("{url} has digest {actual}, not the expected {expected}")]
    WrongDigest { url: String, expected: Digest, actual: Digest },
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// What an operator's status calls it.
    pub fn reason(&self) -> Reason {
        match self {
            Self::Invalid(_) => Reason::InvalidSpec,
            Self::Missing(_) => Reason::ModuleMissing,
            Self::WrongDigest { .. } => Reason::DigestMismatch,
            Self::Destination { .. } => Reason::ModuleNotAllowed,
            Self::Bundle(hibernal_bundle::Error::TooLarge { .. }) => Reason::ModuleTooLarge,
            Self::NoRoom { .. } => Reason::StoreFull,
            _ => Reason::DownloadFailed,
        }
    }
}
