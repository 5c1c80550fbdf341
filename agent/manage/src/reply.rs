//! Responses, with failures in the form that Kubernetes clients expect.

use std::io;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use serde::Serialize;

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
        let mut response = json(&hibernal_api::status(self.code, &self.message));
        *response.status_mut() = self.code;
        response
    }
}

impl From<hibernal_installer::Error> for Failure {
    fn from(error: hibernal_installer::Error) -> Self {
        use hibernal_installer::Error::{Api, Busy, Module, NotInstalled, Peer};
        let code = match error {
            NotInstalled(_) => StatusCode::NOT_FOUND,
            Busy(_) => StatusCode::CONFLICT,
            Peer(_) => StatusCode::SERVICE_UNAVAILABLE,
            Module(hibernal_modules::Error::NoRoom { .. }) => StatusCode::INSUFFICIENT_STORAGE,
            Api(hibernal_api::RequestError { code: Some(403), .. }) => StatusCode::FORBIDDEN,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(code, error.to_string())
    }
}

impl From<hibernal_modules::Error> for Failure {
    fn from(error: hibernal_modules::Error) -> Self {
        hibernal_installer::Error::from(error).into()
    }
}

pub(crate) fn json(value: &impl Serialize) -> Response {
    whole("application/json", serde_json::to_vec(value).expect("the API's types have string keys only"))
}

pub(crate) fn whole(content_type: &'static str, body: Vec<u8>) -> Response {
    with_type(content_type, Full::from(body).map_err(|never| match never {}).boxed_unsync())
}

pub(crate) fn with_type(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
