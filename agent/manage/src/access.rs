//! Asks the API server whether a user may make a request. It has asked itself before proxying; this server does
//! not depend on that, and asks again while a log is followed.

use std::collections::BTreeMap;

use hibernal_api::manage::{GROUP, VERSION};
use hibernal_installer::Caller;
use http::{Request, StatusCode};
use kube::Client;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::reply::Failure;
use crate::request::Action;

pub(crate) async fn authorize(client: &Client, caller: &Caller, action: &Action) -> Result<(), Failure> {
    let Action { verb, namespace, resource, name, subresource } = action;
    let extra: BTreeMap<_, _> =
        caller.extra.iter().map(|(key, values)| (percent_decode_str(key).decode_utf8_lossy(), values)).collect();
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {
            "user": caller.user,
            "groups": caller.groups,
            "extra": extra,
            "resourceAttributes": {
                "group": GROUP, "version": VERSION, "verb": verb, "namespace": namespace,
                "resource": resource, "name": name, "subresource": subresource,
            },
        },
    });
    let request = Request::post("/apis/authorization.k8s.io/v1/subjectaccessreviews")
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(review.to_string().into_bytes())
        .expect("the path and header are constants");
    let answer: Value = client.request(request).await.map_err(|error| {
        Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("hibernald cannot check your rights: {}", hibernal_base::root_cause(&error)),
        )
    })?;
    if answer["status"]["allowed"] == true {
        return Ok(());
    }
    let what = if subresource.is_empty() { resource.clone() } else { format!("{resource}/{subresource}") };
    let place =
        if namespace.is_empty() { "at the cluster scope".into() } else { format!("in namespace {namespace:?}") };
    Err(Failure::new(StatusCode::FORBIDDEN, format!("user {:?} cannot {verb} {what} of {GROUP} {place}", caller.user)))
}
