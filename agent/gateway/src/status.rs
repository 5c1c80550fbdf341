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

    pub(crate) fn reason(&self) -> &'static str {
        match self.code.as_u16() {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            405 => "MethodNotAllowed",
            410 => "Expired",
            413 | 431 => "RequestEntityTooLarge",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            _ => "InternalError",
        }
    }

    pub(crate) fn to_json(&self) -> Value {
        json!({
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": self.message,
            "reason": self.reason(),
            "code": self.code.as_u16(),
        })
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
