//! A node's state, log, settings and restart. [`route`] lists the requests.

use hibernal_installer::Caller;
use hibernal_privileged::{Client as Privileged, route};
use http::request::Parts;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use crate::reply::{self, Failure, Response};
use crate::request::Action;

pub(crate) async fn answer(
    privileged: Option<&Privileged>,
    caller: &Caller,
    Action { name, subresource, .. }: &Action,
    head: &Parts,
    body: Incoming,
) -> Result<Response, Failure> {
    let privileged =
        privileged.ok_or_else(|| Failure::bad_request(format!("node {name:?} is not a Hibernal appliance")))?;
    let body = Limited::new(body, route::LARGEST_BODY).collect().await;
    let body = body.map_err(|error| Failure::bad_request(format!("cannot read the request: {error}")))?.to_bytes();
    let (request, content_type) =
        route::parse(head.method.as_str(), subresource, head.uri.query().unwrap_or(""), &body)
            .map_err(Failure::bad_request)?;
    if head.method != Method::GET {
        tracing::info!("{:?} asks for hosts/{subresource}", caller.user);
    }
    let answer = privileged.fetch(&request).await;
    Ok(reply::whole(
        content_type,
        answer.map_err(|error| Failure::new(StatusCode::UNPROCESSABLE_ENTITY, error.to_string()))?,
    ))
}
