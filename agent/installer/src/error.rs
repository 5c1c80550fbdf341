//! Why a change to a bundle was refused, or failed.

use hibernal_api::RequestError;
use hibernal_base::file::FileError;
use hibernal_cluster::PeerError;
use hibernal_modules::Error as ModuleError;

/// A refusal or a failure. Its text is the whole cause.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Bundle(#[from] hibernal_bundle::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Api(#[from] RequestError),
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error(transparent)]
    Module(ModuleError),
    #[error("version {version} of {name} is older than version {newer}; only `hibernal rollback` goes back")]
    Older { name: String, version: u64, newer: u64 },
    #[error("version {1} of {0} is already installed with other contents; give the new bundle a higher version")]
    SameVersion(String, u64),
    #[error("version {1} of {0} was rolled back or removed; push it to have it again, or make a higher version")]
    Withdrawn(String, u64),
    #[error("no bundle named {0:?} is installed")]
    NotInstalled(String),
    #[error("bundle {0} is being changed; try again when that has ended")]
    Busy(String),
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether the same request might succeed later.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self, Self::Api(error) if error.may_pass())
    }
}

impl From<hibernal_apply::Error> for Error {
    fn from(error: hibernal_apply::Error) -> Self {
        if let hibernal_apply::Error::Api(error) = error { Self::Api(error) } else { Self::Invalid(error.to_string()) }
    }
}

impl From<ModuleError> for Error {
    fn from(error: ModuleError) -> Self {
        match error {
            ModuleError::Api(error) => Self::Api(error),
            ModuleError::Peer(error) => Self::Peer(error),
            other => Self::Module(other),
        }
    }
}
