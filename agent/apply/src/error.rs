//! Why objects were not applied, or did not run.

use hibernal_api::RequestError;

/// A refusal or a failure. Its text is the whole cause.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Api(#[from] RequestError),
    #[error("{0}: the cluster does not serve this kind and version; correct it, or bundle its definition")]
    UnknownKind(String),
    #[error("the objects were not applied within {0} s")]
    Late(u64),
    #[error("{object} did not become Ready: {cause}")]
    NotReady { object: String, cause: String },
    #[error("{object} was not admitted: {cause}")]
    NotAdmitted { object: String, cause: String },
    #[error("{object} is being deleted, and still waits for {awaited}")]
    Terminating { object: String, awaited: String },
}

impl Error {
    /// The HTTP status with which the API server refused.
    pub fn api_code(&self) -> Option<u16> {
        if let Self::Api(error) = self { error.code } else { None }
    }

    /// Whether the object, its namespace or its kind is not there.
    pub(crate) fn is_missing(&self) -> bool {
        matches!(self, Self::UnknownKind(_)) || self.api_code() == Some(404)
    }

    /// Whether the same request might succeed later.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Api(error) if error.may_pass())
    }
}
