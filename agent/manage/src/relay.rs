//! Passing requests on to the node that can answer them. That node checks the caller's rights again.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use hibernal_api::manage::{InstanceStatus, List};
use hibernal_cluster::{Body, Member, Nodes, PeerError, empty};
use hibernal_installer::Caller;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::reply::{Failure, Response};

/// Holds the [`Caller`], as JSON in base64. It is believed only from another node.
const CALLER: &str = "x-hibernal-caller";
/// A list does not wait longer for one node.
const LIST_LIMIT: Duration = Duration::from_secs(8);

/// Whom another node's request speaks for.
pub(crate) fn caller(headers: &HeaderMap) -> Option<Caller> {
    serde_json::from_slice(&BASE64_STANDARD.decode(headers.get(CALLER)?).ok()?).ok()
}

async fn send(
    nodes: &Arc<Nodes>,
    peer: &Member,
    caller: &Caller,
    head: &Parts,
    body: Body,
) -> Result<http::Response<Incoming>, PeerError> {
    let caller = BASE64_STANDARD.encode(serde_json::to_vec(caller).expect("a caller has string keys only"));
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let mut request = Request::builder().method(&head.method).uri(target).header(CALLER, caller);
    if let Some(length) = head.headers.get(CONTENT_LENGTH).filter(|_| head.method != http::Method::GET) {
        request = request.header(CONTENT_LENGTH, length);
    }
    nodes.send(peer, request.body(body).map_err(|error| peer.failed(error))?).await
}

/// Has `node` answer, and streams both bodies.
pub(crate) async fn forward(
    nodes: &Arc<Nodes>,
    node: &str,
    caller: &Caller,
    head: &Parts,
    body: Incoming,
) -> Result<Response, Failure> {
    let view = nodes.view();
    let Some(peer) = view.as_ref().and_then(|view| view.member(node)) else {
        let members: Vec<_> = view.iter().flat_map(|view| &view.members).map(|member| &member.name).collect();
        return Err(Failure::not_found(format!("node {node:?} is not in the cluster now; its nodes are {members:?}")));
    };
    if peer.info.visitor {
        return Err(Failure::not_found(format!(
            "node {node:?} is a visitor, which shows its output only where it runs"
        )));
    }
    let answer = send(nodes, peer, caller, head, body.map_err(io::Error::other).boxed_unsync()).await;
    let (head, body) =
        answer.map_err(|error| Failure::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?.into_parts();
    let mut response = Response::new(body.map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = head.status;
    response.headers_mut().extend(head.headers.get(CONTENT_TYPE).map(|kind| (CONTENT_TYPE, kind.clone())));
    Ok(response)
}

/// Adds the other nodes' instances to `list`, and a warning for each node that does not give them.
pub(crate) async fn gather(nodes: &Arc<Nodes>, caller: &Caller, head: &Parts, list: &mut List<InstanceStatus>) {
    let Some(view) = nodes.view() else { return };
    let ask = async |peer: &Member| {
        let answered = async {
            match send(nodes, peer, caller, head, empty()).await? {
                answer if answer.status() == StatusCode::OK => peer.read_json(answer.into_body()).await,
                answer => Err(peer.failed(answer.status())),
            }
        };
        match peer.available {
            true => timeout(LIST_LIMIT, answered).await.map_err(|error| peer.failed(error))?,
            false => Err::<List<InstanceStatus>, _>(peer.failed("it has stopped renewing its Lease")),
        }
    };
    for answer in join_all(view.peers().map(ask)).await {
        match answer {
            Ok(theirs) => list.items.extend(theirs.items),
            Err(error) => list.warnings.push(format!("{error}; its operators are left out")),
        }
    }
}
