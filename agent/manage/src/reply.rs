//! Responses, with failures in the form that Kubernetes clients expect.

use std::io;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use serde::Serialize;
use serde_json::json;

pub(crate) type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

/// Why a request was not carried out.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) code: StatusCode,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn into_response(self) -> Response {
        let reason = match self.code {
            StatusCode::UNPROCESSABLE_ENTITY => "Invalid".to_owned(),
            StatusCode::PAYLOAD_TOO_LARGE => "RequestEntityTooLarge".to_owned(),
            code => code.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        let mut response = json(&json!({
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "code": self.code.as_u16(),
            "reason": reason,
            "message": self.message,
        }));
        *response.status_mut() = self.code;
        response
    }
}

impl From<hibernal_delivery::Error> for Failure {
    fn from(error: hibernal_delivery::Error) -> Self {
        use hibernal_delivery::Error::{Api, Busy, NoRoom, NotInstalled, Peer};
        let code = match error {
            NotInstalled(_) => StatusCode::NOT_FOUND,
            Busy(_) => StatusCode::CONFLICT,
            Peer(_) => StatusCode::SERVICE_UNAVAILABLE,
            NoRoom { .. } => StatusCode::INSUFFICIENT_STORAGE,
            Api { code: Some(403), .. } => StatusCode::FORBIDDEN,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(code, error.to_string())
    }
}

pub(crate) fn json(value: &impl Serialize) -> Response {
    let body = serde_json::to_vec(value).expect("the API's types have string keys only");
    with_type("application/json", Full::from(body).map_err(|never| match never {}).boxed_unsync())
}

pub(crate) fn with_type(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
