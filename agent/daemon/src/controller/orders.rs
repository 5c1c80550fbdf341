//! What each event of the watch means for this node. There is no I/O here.

use std::collections::HashSet;
use std::sync::Arc;

use hibernal_api::{OperatorId, WasmOperator, WasmOperatorStatus};
use hibernal_cluster::View;
use hibernal_runner::Desired;
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

use crate::placement::Placements;

/// What the runner is to do. A string is an operator's `namespace/name`.
pub enum Order {
    Run(OperatorId, Box<WasmOperatorStatus>, Arc<Desired>),
    Stop(String),
    Delete(String),
    /// Every resource has been seen.
    Listed,
}

pub struct Orders<'a> {
    placements: &'a Placements,
    /// The uids in the list that is being read.
    seen: HashSet<String>,
}

impl<'a> Orders<'a> {
    pub fn new(placements: &'a Placements) -> Self {
        Self { placements, seen: HashSet::new() }
    }

    pub fn after(&mut self, event: Event<WasmOperator>, view: &View) -> Vec<Order> {
        match event {
            Event::Init => {
                self.seen.clear();
                Vec::new()
            }
            Event::InitApply(resource) => {
                self.seen.extend(resource.uid());
                self.apply(resource, view)
            }
            Event::InitDone => {
                let gone = self.placements.absent_from(&std::mem::take(&mut self.seen));
                gone.into_iter().map(|key| self.delete(key)).chain([Order::Listed]).collect()
            }
            Event::Apply(resource) => self.apply(resource, view),
            Event::Delete(resource) => vec![self.delete(id_of(&resource).to_string())],
        }
    }

    fn apply(&self, mut resource: WasmOperator, view: &View) -> Vec<Order> {
        let (id, leaving) = (id_of(&resource), resource.meta().deletion_timestamp.is_some());
        let (key, mut orders) = (id.to_string(), Vec::new());
        if leaving || self.placements.uid_of(&key).is_some_and(|uid| uid != id.uid) {
            orders.push(self.delete(key.clone()));
        }
        if !leaving {
            let (version, status) =
                (resource.resource_version().unwrap_or_default(), resource.status.take().unwrap_or_default());
            let desired = Arc::new(Desired::of(resource));
            let runs = self.placements.observe(&id, version, desired.clone(), &status, view);
            orders.push(if runs { Order::Run(id, status.into(), desired) } else { Order::Stop(key) });
        }
        orders
    }

    fn delete(&self, key: String) -> Order {
        self.placements.remove(&key);
        Order::Delete(key)
    }
}

fn id_of(resource: &WasmOperator) -> OperatorId {
    let (namespace, uid) = (resource.namespace().unwrap_or_default(), resource.uid().unwrap_or_default());
    OperatorId { namespace, name: resource.name_any(), uid }
}

#[cfg(test)]
mod tests {
    use Event::{Apply, Delete, Init, InitApply, InitDone};
    use hibernal_cluster::Member;
    use serde_json::json;

    use super::*;

    /// The operator `ns/NAME`, claimed by this node in its present term, and then changed at `pointer`.
    fn resource(name: &str, (pointer, value): (&str, serde_json::Value)) -> WasmOperator {
        let metadata = json!({"namespace": "ns", "name": name, "uid": name, "deletionTimestamp": null});
        let mut all = json!({"metadata": metadata, "spec": {"module": {}, "nodeSelector": {}}, "status": {"node": "me", "lease": "now"}});
        *all.pointer_mut(pointer).unwrap() = value;
        serde_json::from_value(all).unwrap()
    }

    fn ours(name: &str) -> WasmOperator {
        resource(name, ("/status/node", json!("me")))
    }

    fn check(events: impl IntoIterator<Item = Event<WasmOperator>>, expected: &str) {
        let me = Member { name: "me".into(), term: "now".into(), available: true, info: Default::default() };
        let (tenure, own, departed, as_of) = Default::default();
        let (view, placements) = (View { tenure, members: vec![me], own, departed, as_of }, Placements::default());
        let mut orders = Orders::new(&placements);
        let said = events.into_iter().flat_map(|event| orders.after(event, &view)).map(|order| match order {
            Order::Run(id, ..) => format!("run {id}"),
            Order::Stop(key) => format!("stop {key}"),
            Order::Delete(key) => format!("delete {key}"),
            Order::Listed => "listed".into(),
        });
        assert_eq!(said.collect::<Vec<_>>().join(", "), expected);
    }

    #[test]
    fn an_operator_runs_only_while_it_is_this_nodes_and_is_not_being_deleted() {
        for (change, then) in [
            (("/status/node", json!("other")), "stop ns/a"),
            (("/status/lease", json!("earlier")), "stop ns/a"),
            (("/spec/nodeSelector", json!({"site": "elsewhere"})), "stop ns/a"),
            (("/metadata/deletionTimestamp", json!("2026-01-01T00:00:00Z")), "delete ns/a"),
            (("/metadata/uid", json!("successor")), "delete ns/a, run ns/a"),
        ] {
            check([Apply(ours("a")), Apply(resource("a", change))], &format!("run ns/a, {then}"));
        }
        check([Apply(ours("a")), Delete(ours("a"))], "run ns/a, delete ns/a");
    }

    #[test]
    fn a_new_list_deletes_what_it_lacks_and_hands_an_unreadable_resource_on() {
        let unreadable = InitApply(resource("b", ("/spec/module", json!(7))));
        check(
            [Apply(ours("a")), Apply(ours("b")), Init, unreadable, InitDone],
            "run ns/a, run ns/b, run ns/b, delete ns/a, listed",
        );
    }
}
