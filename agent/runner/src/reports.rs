//! Status and Events. Only a change is written, and never on an operator's own path.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use hibernal_api::{OperatorId, WasmOperator, WasmOperatorStatus};
use kube::Resource;
use kube::api::{Api, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::api_server::ApiServer;
use crate::operator::{Desired, Operator};
use crate::status::Readiness;

const WRITERS: usize = 4;
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(30);

/// The queue of operators whose status is to be written.
#[derive(Clone)]
pub struct Reports {
    queue: mpsc::UnboundedSender<Arc<Operator>>,
}

impl Reports {
    /// The queue, and the task that empties it.
    pub fn new(api: Arc<ApiServer>) -> (Self, impl Future<Output = ()>) {
        let (queue, mut waiting) = mpsc::unbounded_channel();
        let (reports, waiting) =
            (Self { queue: queue.clone() }, futures::stream::poll_fn(move |cx| waiting.poll_recv(cx)));
        (reports, waiting.for_each_concurrent(WRITERS, move |operator| write(api.clone(), operator, queue.clone())))
    }

    /// Says how the operator fares under `desired`.
    pub fn send(&self, operator: &Arc<Operator>, desired: &Desired, readiness: Readiness) {
        let failed = matches!(readiness, Readiness::Failed(_));
        let mut report = operator.report.lock();
        report.reloaded(&desired.reloaded_at);
        match report.set(desired.generation, readiness) {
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
    let own = [("/metadata/uid", json!(operator.id.uid)), ("/status/lease", json!(status.lease))];
    let tests = own.map(|(path, value)| json!({"op": "test", "path": path, "value": value}));
    let fields = json!(WasmOperatorStatus { node: None, lease: None, nominated_node: None, ..status.clone() });
    let set = |(name, value)| json!({"op": "add", "path": format!("/status/{name}"), "value": value});
    tests.into_iter().chain(fields.as_object().into_iter().flatten().map(set)).collect()
}

/// Writes the operator's newest status, and queues it again if that failed or is already out of date.
async fn write(server: Arc<ApiServer>, operator: Arc<Operator>, queue: mpsc::UnboundedSender<Arc<Operator>>) {
    let (status, event) = {
        let mut report = operator.report.lock();
        report.unsent = false;
        (report.status.clone(), std::mem::take(&mut report.eventful).then_some(report.warning))
    };
    let api = Api::<WasmOperator>::namespaced(server.client.clone(), &operator.id.namespace);
    let patch = Patch::<()>::Json(serde_json::from_value(patch_for(&operator, &status)).expect("it is a JSON patch"));
    let written =
        tokio::time::timeout(TIMEOUT, api.patch_status(&operator.id.name, &PatchParams::default(), &patch)).await;
    if let Ok(Ok(_)) = written {
        if let Some((warning, ready)) = event.zip(status.ready()) {
            record_event(&server, &operator.id, warning, &ready.reason, &ready.message).await;
        }
    } else {
        let cause = written.ok().and_then(Result::err).map_or("no answer".into(), |error| hibernal_api::cause(&error));
        tracing::debug!("{}: cannot write the status: {cause}", operator.key());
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

/// Tries once to record an Event about an operator. It is a courtesy: its status or its log has the same news.
pub async fn record_event(api: &ApiServer, id: &OperatorId, warning: bool, reason: &str, message: &str) {
    let (mut about, OperatorId { namespace, uid, .. }) =
        (WasmOperator::new(&id.name, Default::default()).object_ref(&()), id);
    (about.namespace, about.uid) = (Some(namespace.clone()), Some(uid.clone()));
    let (events, event) = (
        Api::namespaced(api.client.clone(), namespace),
        hibernal_api::event(about, &api.node, warning, reason, message),
    );
    let _ = tokio::time::timeout(TIMEOUT, events.create(&PostParams::default(), &event)).await;
}
