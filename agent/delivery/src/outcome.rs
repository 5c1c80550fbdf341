//! How a delivery ended, and telling the cluster.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Api;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::{Delivery, Error};

/// How many Events may wait for the API server. More are only logged.
const WAITING_EVENTS: usize = 64;
/// The longest reason, in bytes. An Event holds no more.
const REASON_LIMIT: usize = 900;

/// How a delivery ended. This is also the content of a `.result` file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// Whether the device now is as was asked.
    pub ok: bool,
    /// What happened, or why not, in one line.
    pub reason: String,
    /// The bundle's name, if its signature was good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The bundle's version, if its signature was good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u64>,
}

impl Outcome {
    /// Reasons quote guests and servers, so they are cut short and lose their control characters.
    pub(crate) fn new(ok: bool, reason: impl ToString, bundle: Option<(&str, u64)>) -> Self {
        let mut reason = reason.to_string().replace(char::is_control, " ");
        reason.truncate(reason.floor_char_boundary(REASON_LIMIT));
        Self { ok, reason, name: bundle.map(|(name, _)| name.to_owned()), version: bundle.map(|(_, version)| version) }
    }
}

pub(crate) struct Events(Arc<Semaphore>);

impl Default for Events {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(WAITING_EVENTS)))
    }
}

impl Delivery {
    /// Logs an outcome, and makes it an Event about the node as soon as the API server is up.
    pub(crate) fn report(self: &Arc<Self>, reason: &str, outcome: &Outcome) {
        if outcome.ok {
            tracing::info!("{}", outcome.reason);
        } else {
            tracing::warn!("{}", outcome.reason);
        }
        let Ok(permit) = self.events.0.clone().try_acquire_owned() else { return };
        let (node, now) = (Some(self.settings.node_name.clone()), Some(Time(jiff::Timestamp::now())));
        let event = Event {
            metadata: ObjectMeta { name: Some(format!("bundle.{:016x}", fastrand::u64(..))), ..Default::default() },
            // The kubelet also gives a node's name as its UID, and `kubectl describe node` looks for that.
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Node".into()),
                name: node.clone(),
                uid: node.clone(),
                ..Default::default()
            },
            type_: Some(if outcome.ok { "Normal" } else { "Warning" }.into()),
            reason: Some(reason.into()),
            message: Some(outcome.reason.clone()),
            source: Some(EventSource { component: Some("hibernald".into()), host: node }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        };
        let this = self.clone();
        tokio::spawn(async move {
            let create = || async {
                let events = Api::<Event>::namespaced(this.identities.daemon()?, "default");
                events.create(&Default::default(), &event).await.map_err(Error::api("record an Event"))
            };
            if let Err(error) = this.identities.persevere(3, create).await {
                tracing::warn!("{error}");
            }
            drop(permit);
        });
    }
}
