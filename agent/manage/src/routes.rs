//! From a request to the code that answers it.

use std::sync::Arc;

use hibernal_api::manage::{List, Object};
use hibernal_cluster::Nodes;
use hibernal_installer::{Caller, Installer};
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use kube::Client;

use crate::access::authorize;
use crate::logs::Logs;
use crate::recovery::Recovery;
use crate::reply::{self, Failure, Response};
use crate::request::{Action, Query, action, no_instance};
use crate::updates::Updates;
use crate::uploads::Uploads;
use crate::{Operators, bundles, discovery, hosts, relay};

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
    pub(crate) installer: Arc<Installer>,
    pub(crate) logs: Logs,
    pub(crate) uploads: Uploads,
    pub(crate) updates: Updates,
    pub(crate) recovery: Recovery,
    pub(crate) privileged: Option<hibernal_privileged::Client>,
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
                self.uploads.find(&caller, &action)?.append(&query, body).await
            }
            ("get", "uploads", "") if namespaced => Ok(self.uploads.find(&caller, &action)?.reply()),
            ("create", "uploads", "finish") if namespaced => Ok(self.uploads.find(&caller, &action)?.finish().await),

            ("list", "bundles", "") if !namespaced => bundles::list(&self.installer),
            ("get", "bundles", "") if !namespaced => bundles::get(&self.installer, name),
            ("create", "bundles", "rollback") if !namespaced => {
                bundles::rollback(&self.installer, name, query.get("version")?, caller).await
            }
            ("delete", "bundles", "") if !namespaced && named => bundles::remove(&self.installer, name, caller).await,
            (_, "hosts", "backup" | "reset") if !namespaced => self.recovery.answer(caller, &action, &query).await,

            (_, "hosts", "update" | "rollback") if !namespaced => self.updates.answer(&action, &query, body).await,
            ("get", "hosts", "metrics") if !namespaced => {
                let (content_type, text) = self.operators.metrics();
                Ok(reply::whole(content_type, text.into()))
            }
            (_, "hosts", "confirm" | "logs" | "reboot" | "settings" | "status") if !namespaced => {
                hosts::answer(self.privileged.as_ref(), &caller, &action, &head, body).await
            }
            _ => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("there is no {verb} at this path"))),
        }
    }
}
