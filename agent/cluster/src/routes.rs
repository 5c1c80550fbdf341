//! The answers that one node gives another.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use parking_lot::Mutex;

/// The body of a request to another node, or of an answer.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// An answer.
pub type Response = http::Response<Body>;

type Handler = Arc<dyn Fn(Request<Incoming>) -> BoxFuture<'static, Response> + Send + Sync>;

/// Handlers, each with the beginning of its paths.
#[derive(Default)]
pub(crate) struct Routes(pub(crate) Mutex<Vec<(String, Handler)>>);

/// An answer that is a status and some text.
pub fn status_response(status: StatusCode, text: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(text.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    response
}

/// An answer for [`Nodes::get`](crate::Nodes::get).
pub fn json_response(value: &impl serde::Serialize) -> Response {
    status_response(StatusCode::OK, serde_json::to_vec(value).expect("what nodes exchange has string keys only"))
}
