//! The gateway's own failures, in the form that Kubernetes clients understand.

use http::StatusCode;
use serde_json::{Value, json};

use crate::Error;

/// A `v1` `Status` that reports a failure.
#[derive(Debug)]
pub(crate) struct Status {
    pub(crate) code: StatusCode,
    pub(crate) message: String,
}

impl Status {
    pub(crate) fn new(code: StatusCode, message: impl std::fmt::Display) -> Self {
        Self { code, message: format!("hibernal gateway: {message}") }
    }

    pub(crate) fn bad_request(message: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn reason(&self) -> String {
        hibernal_api::status(self.code, "").reason.unwrap_or_default()
    }

    pub(crate) fn to_json(&self) -> Value {
        json!(hibernal_api::status(self.code, &self.message))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::MissingServiceAccount(_) => Self::new(StatusCode::UNAUTHORIZED, error),
            _ => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}
