//! Status and Events. Only a change is written, and never on an operator's own path.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use hibernal_api::{READY, Termination, WasmOperator, WasmOperatorStatus};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, Time};
use kube::api::{Api, Patch, PatchParams, PostParams};
use kube::{Client, Resource};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::failure::Failure;
use crate::operator::Operator;

const WRITERS: usize = 4;
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(30);

/// What an operator's status should say.
#[derive(Clone)]
pub enum Readiness {
    Ready,
    /// Not Ready, and nothing is wrong.
    Waiting(Failure),
    Failed(Failure),
}

/// An operator's status, and what of it the API server has yet to hear.
pub struct Report {
    status: WasmOperatorStatus,
    warning: bool,
    /// The status has changed since a writer last took it.
    unsent: bool,
    /// The condition has news that no Event has told.
    eventful: bool,
    /// The operator is in the queue or with a writer.
    queued: bool,
}

impl Report {
    /// `status` holds this node's claim.
    pub fn new(status: WasmOperatorStatus) -> Self {
        Self { status, warning: false, unsent: false, eventful: false, queued: false }
    }

    /// The condition's message, and the restarts.
    pub fn summary(&self) -> (String, u32) {
        (self.status.ready().map(|ready| ready.message.clone()).unwrap_or_default(), self.status.restarts)
    }

    /// Notes the module that is being started, for the next report.
    pub fn started(&mut self, digest: String) {
        self.unsent |= self.status.module_digest.as_ref() != Some(&digest);
        self.status.module_digest = Some(digest);
    }

    /// Notes an end that nobody asked for, for the next report.
    pub fn ended(&mut self, failure: &Failure) {
        self.status.restarts = self.status.restarts.saturating_add(1);
        self.status.last_termination =
            Some(Termination { reason: failure.reason.into(), message: failure.message.clone() });
        self.unsent = true;
    }

    /// Returns the new condition, if it says something new.
    fn set(&mut self, generation: Option<i64>, readiness: Readiness) -> Option<&Condition> {
        self.warning = matches!(readiness, Readiness::Failed(_));
        let (status, Failure { reason, message }) = match readiness {
            Readiness::Ready => ("True", Failure { reason: "Running", message: "the operator is running".into() }),
            Readiness::Waiting(cause) | Readiness::Failed(cause) => ("False", cause),
        };
        let old = self.status.ready();
        let since = old.filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
        let new = Condition {
            type_: READY.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: generation,
            last_transition_time: since.unwrap_or_else(|| Time(jiff::Timestamp::now())),
        };
        let news = old.is_none_or(|old| (&old.reason, &old.message) != (&new.reason, &new.message));
        self.unsent |= old != Some(&new);
        self.eventful |= news;
        self.status.conditions = vec![new];
        self.status.ready().filter(|_| news)
    }
}

/// The queue of operators whose status is to be written.
pub struct Reports {
    queue: mpsc::UnboundedSender<Arc<Operator>>,
}

impl Reports {
    pub fn start(client: Client) -> Self {
        let (queue, mut waiting) = mpsc::unbounded_channel();
        let reports = Self { queue: queue.clone() };
        let waiting = futures::stream::poll_fn(move |cx| waiting.poll_recv(cx));
        tokio::spawn(
            waiting.for_each_concurrent(WRITERS, move |operator| write(client.clone(), operator, queue.clone())),
        );
        reports
    }

    /// Says how the operator fares under the spec of `generation`.
    pub fn send(&self, operator: &Arc<Operator>, generation: Option<i64>, readiness: Readiness) {
        let failed = matches!(readiness, Readiness::Failed(_));
        let mut report = operator.report.lock();
        match report.set(generation, readiness) {
            Some(new) if failed => tracing::warn!("{}: {}: {}", operator.key(), new.reason, new.message),
            Some(new) => tracing::info!("{}: {}", operator.key(), new.message),
            None => {}
        }
        if report.unsent && !std::mem::replace(&mut report.queued, true) {
            let _ = self.queue.send(operator.clone());
        }
    }
}

/// Sets the fields that are the running node's. It fails on a later resource of the same name, and once the operator
/// is another node's.
fn patch_for(operator: &Operator, status: &WasmOperatorStatus) -> Value {
    let own = [("/metadata/uid", json!(operator.uid)), ("/status/lease", json!(status.lease))];
    let tests = own.map(|(path, value)| json!({"op": "test", "path": path, "value": value}));
    let fields = json!(WasmOperatorStatus { node: None, lease: None, nominated_node: None, ..status.clone() });
    let set = |(name, value)| json!({"op": "add", "path": format!("/status/{name}"), "value": value});
    tests.into_iter().chain(fields.as_object().into_iter().flatten().map(set)).collect()
}

/// Writes the operator's newest status, and queues it again if that failed or is already out of date.
async fn write(client: Client, operator: Arc<Operator>, queue: mpsc::UnboundedSender<Arc<Operator>>) {
    let (status, event) = {
        let mut report = operator.report.lock();
        report.unsent = false;
        (report.status.clone(), std::mem::take(&mut report.eventful).then_some(report.warning))
    };
    let api = Api::<WasmOperator>::namespaced(client.clone(), &operator.namespace);
    let patch = Patch::<()>::Json(serde_json::from_value(patch_for(&operator, &status)).expect("it is a JSON patch"));
    let written =
        tokio::time::timeout(TIMEOUT, api.patch_status(&operator.name, &PatchParams::default(), &patch)).await;
    if let Ok(Ok(_)) = written {
        if let Some(event) = event
            .zip(status.ready())
            .map(|(warning, ready)| self::event(&operator, status.node.clone(), warning, &ready.reason, &ready.message))
        {
            // An Event is a courtesy. The status has the same news.
            let events = Api::<Event>::namespaced(client, &operator.namespace);
            let _ = tokio::time::timeout(TIMEOUT, events.create(&PostParams::default(), &event)).await;
        }
    } else {
        tracing::debug!("{}: cannot write the status: {:?}", operator.key(), written.map(Result::err));
        tokio::time::sleep(RETRY).await;
        let mut report = operator.report.lock();
        report.unsent = true;
        report.eventful |= event.is_some();
    }

    let mut report = operator.report.lock();
    report.queued = report.unsent && operator.desired.borrow().is_some();
    if report.queued {
        let _ = queue.send(operator.clone());
    }
}

/// An Event about `operator`.
pub fn event(operator: &Operator, node: Option<String>, warning: bool, reason: &str, message: &str) -> Event {
    let now = Some(Time(jiff::Timestamp::now()));
    let stem = operator.name[..operator.name.len().min(200)].trim_end_matches(['.', '-']);
    Event {
        metadata: ObjectMeta { generate_name: Some(format!("{stem}-")), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: Some(WasmOperator::api_version(&()).into()),
            kind: Some(WasmOperator::kind(&()).into()),
            namespace: Some(operator.namespace.clone()),
            name: Some(operator.name.clone()),
            uid: Some(operator.uid.clone()),
            ..ObjectReference::default()
        },
        type_: Some(if warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some("hibernald".into()), host: node }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_says_the_same_is_not_written_again() {
        let mut first = Report::new(WasmOperatorStatus::default());
        assert!(first.set(Some(1), Readiness::Ready).is_some());
        assert!(first.unsent && first.eventful);

        let mut after_restart = Report::new(first.status);
        after_restart.set(Some(1), Readiness::Ready);
        assert!(!after_restart.unsent && !after_restart.eventful);

        after_restart.set(Some(2), Readiness::Ready);
        assert!(after_restart.unsent && !after_restart.eventful);
    }
}
