//! From a request to the code that answers it.

use std::str::FromStr;
use std::sync::Arc;

use hibernal_api::manage::{BASE_PATH, List, Object};
use hibernal_cluster::Nodes;
use hibernal_delivery::{Caller, Delivery};
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use kube::Client;

use crate::access::{Action, authorize};
use crate::logs::Logs;
use crate::recovery::Recovery;
use crate::reply::{self, Failure, Response};
use crate::updates::Updates;
use crate::uploads::Uploads;
use crate::{Operators, bundles, discovery, relay};

/// Who has sent a request. One from another node is never passed on again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    ApiServer,
    Node,
}

pub(crate) struct Routes {
    pub(crate) nodes: Arc<Nodes>,
    pub(crate) client: Client,
    pub(crate) operators: Arc<dyn Operators>,
    pub(crate) delivery: Arc<Delivery>,
    pub(crate) logs: Logs,
    pub(crate) uploads: Uploads,
    pub(crate) updates: Updates,
    pub(crate) recovery: Recovery,
}

impl Routes {
    pub(crate) async fn answer(&self, origin: Origin, caller: Option<Caller>, request: Request<Incoming>) -> Response {
        self.route(origin, caller, request).await.unwrap_or_else(Failure::into_response)
    }

    /// The node that alone can answer, if it is another.
    fn elsewhere(&self, action: &Action) -> Option<String> {
        let node = match action.resource.as_str() {
            _ if action.name.is_empty() => None,
            "hosts" => Some(action.name.clone()),
            "instances" => self.operators.node_of(&action.namespace, &action.name),
            _ => None,
        };
        node.filter(|node| node != self.nodes.name())
    }

    async fn route(
        &self,
        origin: Origin,
        caller: Option<Caller>,
        request: Request<Incoming>,
    ) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let Some(action) = action(&head.method, head.uri.path()) else {
            let document = discovery::document(head.uri.path()).filter(|_| head.method == Method::GET);
            return document.map(|document| reply::json(&document)).ok_or_else(|| Failure::not_found("no such path"));
        };
        let caller = caller.ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, "the API server named no user"))?;
        let query = Query::parse(head.uri.query().unwrap_or_default())?;
        authorize(&self.client, &caller, &action).await?;
        match (self.elsewhere(&action), origin) {
            (Some(node), Origin::ApiServer) => return relay::forward(&self.nodes, &node, &caller, &head, body).await,
            (Some(node), Origin::Node) => {
                return Err(Failure::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("it has just moved to node {node:?}"),
                ));
            }
            (None, _) => {}
        }

        let Action { verb, namespace, resource, name, subresource } = &action;
        let (namespaced, named) = (!namespace.is_empty(), !name.is_empty());
        match (*verb, resource.as_str(), subresource.as_str()) {
            ("list", "instances", "") => {
                let own = self.operators.instances(Some(namespace.as_str()).filter(|_| namespaced));
                let wrap = |one: crate::Instance| Object::new("Instance", Some(&one.namespace), &one.name, one.status);
                let mut list = List::new("Instance", own.into_iter().map(wrap).collect());
                if origin == Origin::ApiServer {
                    relay::gather(&self.nodes, &caller, &head, &mut list).await;
                }
                list.items.sort_by_cached_key(|one| (one.metadata.namespace.clone(), one.metadata.name.clone()));
                Ok(reply::json(&list))
            }
            ("get", "instances", "") if namespaced => {
                let found = self.operators.instances(Some(namespace)).into_iter().find(|one| one.name == *name);
                let status = found.ok_or_else(|| no_instance(&action))?.status;
                Ok(reply::json(&Object::new("Instance", Some(namespace), name, status)))
            }
            ("get", "instances", "log") if namespaced => self.logs.stream(&*self.operators, caller, action, &query),

            ("create", "uploads", "") if namespaced && !named => self.uploads.begin(caller, namespace, body).await,
            ("patch", "uploads", "") if namespaced && named => {
                let offset = query.get("offset")?.ok_or_else(|| Failure::bad_request("a chunk needs an offset"))?;
                self.uploads.find(&caller, &action)?.append(offset, body).await
            }
            ("get", "uploads", "") if namespaced => Ok(self.uploads.find(&caller, &action)?.reply()),
            ("create", "uploads", "finish") if namespaced => Ok(self.uploads.find(&caller, &action)?.finish().await),

            ("list", "bundles", "") if !namespaced => bundles::list(&self.delivery),
            ("get", "bundles", "") if !namespaced => bundles::get(&self.delivery, name),
            ("create", "bundles", "rollback") if !namespaced => {
                bundles::rollback(&self.delivery, name, query.get("version")?, caller).await
            }
            ("delete", "bundles", "") if !namespaced && named => bundles::remove(&self.delivery, name, caller).await,
            (_, "hosts", "backup" | "reset") if !namespaced => self.recovery.answer(caller, &action, &query).await,

            (_, "hosts", "update" | "rollback") if !namespaced => {
                self.updates.answer(&self.delivery, &action, &query, body).await
            }
            _ => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("there is no {verb} at this path"))),
        }
    }
}

pub(crate) fn no_instance(action: &Action) -> Failure {
    Failure::not_found(format!("this device has no operator {:?} in namespace {:?}", action.name, action.namespace))
}

/// Reads a path as the API server does. Only plain names pass, so that the two cannot read it differently.
fn action(method: &Method, path: &str) -> Option<Action> {
    let segments: Vec<&str> = path.strip_prefix(BASE_PATH)?.strip_prefix('/')?.split('/').collect();
    let plain = |segment: &&str| {
        segment.starts_with(|first: char| first.is_ascii_alphanumeric())
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let (namespace, rest) = match segments.as_slice() {
        all if !all.iter().all(plain) => return None,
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
    fn parse(query: &str) -> Result<Self, Failure> {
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
