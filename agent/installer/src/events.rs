//! Telling the log and the cluster how an install or an update has ended.

use std::sync::Arc;

use hibernal_api::RequestError;
use hibernal_api::manage::Outcome;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Api;
use tokio::sync::Semaphore;

use crate::Clients;

/// How many Events may wait for the API server. More are only logged.
const WAITING_EVENTS: usize = 64;

/// Records Events about this node.
#[derive(Clone)]
pub struct Events {
    clients: Clients,
    node: String,
    waiting: Arc<Semaphore>,
}

impl Events {
    /// For the node of this name.
    pub fn new(clients: Clients, node: &str) -> Self {
        Self { clients, node: node.into(), waiting: Semaphore::new(WAITING_EVENTS).into() }
    }

    /// Logs `text`, and makes it an Event as soon as the API server is up. Unless `ok`, it is a warning.
    pub fn record(&self, reason: &str, ok: bool, text: impl ToString) {
        let text = Outcome::new(ok, text, None).reason;
        if ok {
            tracing::info!("{text}")
        } else {
            tracing::warn!("{text}")
        }
        let Ok(permit) = self.waiting.clone().try_acquire_owned() else { return };
        // The kubelet also gives a node's name as its UID, and `kubectl describe node` looks for that.
        let (api_version, kind, name) = (Some("v1".into()), Some("Node".into()), Some(self.node.clone()));
        let node = ObjectReference { api_version, kind, uid: name.clone(), name, ..Default::default() };
        let (event, clients) = (hibernal_api::event(node, &self.node, !ok, reason, &text), self.clients.clone());
        tokio::spawn(async move {
            let create = || async {
                let created = Api::namespaced(clients.daemon()?, "default").create(&Default::default(), &event).await;
                Ok(created.map_err(RequestError::to("record an Event"))?)
            };
            if let Err(error) = clients.retry(3, create).await {
                tracing::warn!("{error}");
            }
            drop(permit);
        });
    }
}
