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
    #[error("WasmOperator {operator} did not become Ready: {cause}")]
    NotReady { operator: String, cause: String },
}

impl Error {
    /// The HTTP status with which the API server refused.
    pub fn api_code(&self) -> Option<u16> {
        if let Self::Api(error) = self { error.code } else { None }
    }
}
