//! Reading a request: its path as RBAC sees it, its parameters, and a small JSON body.

use std::str::FromStr;

use hibernal_api::manage::BASE_PATH;
use hibernal_base::name::is_path_segment;
use http::Method;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use crate::reply::Failure;

const MAX_JSON_BYTES: usize = 4096;

/// A request, as RBAC sees it. An empty field is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Action {
    pub(crate) verb: &'static str,
    pub(crate) namespace: String,
    pub(crate) resource: String,
    pub(crate) name: String,
    pub(crate) subresource: String,
}

pub(crate) fn no_instance(action: &Action) -> Failure {
    Failure::not_found(format!("this device has no operator {:?} in namespace {:?}", action.name, action.namespace))
}

/// Reads a path as the API server does. Only plain names pass, so that the two cannot read it differently.
pub(crate) fn action(method: &Method, path: &str) -> Option<Action> {
    let segments: Vec<&str> = path.strip_prefix(BASE_PATH)?.strip_prefix('/')?.split('/').collect();
    let (namespace, rest) = match segments.as_slice() {
        all if !all.iter().copied().all(is_path_segment) => return None,
        ["namespaces", namespace, rest @ ..] => (*namespace, rest),
        rest => ("", rest),
    };
    let (resource, name, subresource) = match *rest {
        [resource] => (resource, "", ""),
        [resource, name] => (resource, name, ""),
        [resource, name, subresource] => (resource, name, subresource),
        _ => return None,
    };
    let verb = match *method {
        Method::GET if name.is_empty() => "list",
        Method::GET => "get",
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => return None,
    };
    let [namespace, resource, name, subresource] = [namespace, resource, name, subresource].map(str::to_owned);
    Some(Action { verb, namespace, resource, name, subresource })
}

/// A request's parameters.
pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    /// Refuses the standard parameters that it would be wrong to ignore.
    pub(crate) fn parse(query: &str) -> Result<Self, Failure> {
        let pairs: Vec<_> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let unsupported = pairs.iter().find(|(key, value)| match key.as_str() {
            "watch" => value != "false",
            "labelSelector" | "fieldSelector" | "dryRun" => !value.is_empty(),
            _ => false,
        });
        match unsupported {
            Some((key, _)) => Err(Failure::bad_request(format!("this API does not support the parameter {key}"))),
            None => Ok(Self(pairs)),
        }
    }

    pub(crate) fn get<T: FromStr<Err: std::fmt::Display>>(&self, key: &str) -> Result<Option<T>, Failure> {
        let Some((_, value)) = self.0.iter().find(|(found, _)| found == key) else { return Ok(None) };
        value.parse().map(Some).map_err(|error| Failure::bad_request(format!("{key}={value:?}: {error}")))
    }
}

/// Reads a body that should be `what`.
pub(crate) async fn json<T: DeserializeOwned>(what: &str, body: Incoming) -> Result<T, Failure> {
    let invalid = |cause: &dyn std::fmt::Display| Failure::bad_request(format!("not {what}: {cause}"));
    let body = Limited::new(body, MAX_JSON_BYTES).collect().await.map_err(|error| invalid(&error))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|error| invalid(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(method: Method, path: &str) -> Option<String> {
        let Action { verb, namespace, resource, name, subresource } = action(&method, &format!("{BASE_PATH}{path}"))?;
        Some([verb, &namespace, &resource, &name, &subresource].join("|"))
    }

    #[test]
    fn paths_read_as_rbac_reads_them() {
        for (method, path, expected) in [
            (Method::GET, "/instances", "list||instances||"),
            (Method::GET, "/namespaces/a/instances", "list|a|instances||"),
            (Method::GET, "/namespaces/a/instances/b.c/log", "get|a|instances|b.c|log"),
            (Method::POST, "/bundles/b/rollback", "create||bundles|b|rollback"),
        ] {
            assert_eq!(read(method, path).as_deref(), Some(expected));
        }
    }

    #[test]
    fn paths_that_could_be_read_in_two_ways_are_not_read() {
        for path in [
            "x/instances",
            "/namespaces/a",
            "/namespaces//instances",
            "/namespaces/a/../b/instances",
            "/namespaces/a/instances/b%2flog",
            "/namespaces/a/instances/b/log/more",
            "/instances/",
        ] {
            assert_eq!(read(Method::GET, path), None, "{path}");
        }
    }

    #[test]
    fn bad_parameters_are_named() {
        assert!(Query::parse("watch=1").is_err() && Query::parse("dryRun=All").is_err());
        let query = Query::parse("watch=false&labelSelector=&limit=500&tailLines=-1").unwrap();
        assert!(query.get::<usize>("tailLines").unwrap_err().message.starts_with("tailLines=\"-1\""));
        assert_eq!(query.get::<bool>("follow").unwrap(), None);
    }
}
