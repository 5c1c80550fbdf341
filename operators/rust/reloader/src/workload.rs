//! Bringing one workload up to date with its configuration.

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use crate::config::{self, Record};

/// The kinds of workload.
pub const KINDS: [&str; 3] = ["DaemonSet", "Deployment", "StatefulSet"];
/// A workload opts in by setting this label to `true`.
pub const LABEL: &str = "hibernal.dev/reload";
/// The annotation of a workload that holds its [`Record`].
pub const RECORD: &str = "hibernal.dev/reload-record";
/// The annotation of a Pod template whose change restarts the Pods.
const REVISION: &str = "hibernal.dev/reload-revision";

/// Names a workload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub namespace: String,
    pub kind: &'static str,
    pub name: String,
}

/// The API resource of one of [`KINDS`] or [`config::KINDS`].
pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(if KINDS.contains(&kind) { "apps" } else { "" }, "v1", kind))
}

impl Workload {
    /// Records the workload's configuration, and in the same write restarts it if that has changed.
    pub async fn update(&self, client: &Client) -> kube::Result<()> {
        let api = |kind| Api::<DynamicObject>::namespaced_with(client.clone(), &self.namespace, &resource(kind));
        let live = api(self.kind).get_opt(&self.name).await?;
        let Some(live) = live.filter(|live| live.labels().get(LABEL).is_some_and(|value| value == "true")) else {
            return Ok(());
        };
        let mut found = Vec::new();
        for used in config::used_by(&live.data["spec"]["template"]["spec"]) {
            let (kind, name) = used.split_once('/').unwrap_or_default();
            // A Pod's spec may hold a name that no object can have, and that would change the request's path.
            let possible = name.chars().all(|character| character.is_ascii_alphanumeric() || "-.".contains(character));
            let api = Api::<DynamicObject>::namespaced_with(client.clone(), &self.namespace, &resource(kind));
            let object = if possible && !name.starts_with('.') { api.get_opt(name).await? } else { None };
            let fingerprint = object.map(|object| {
                config::fingerprint(&object.data, &object.uid().filter(|_| kind == "Secret").unwrap_or_default())
            });
            found.push((used, fingerprint));
        }

        let old = live.annotations().get(RECORD).and_then(|text| serde_json::from_str::<Record>(text).ok());
        let (record, changed) = config::compare(&old.clone().unwrap_or_default(), found);
        if old.as_ref() == Some(&record) {
            return Ok(());
        }
        let (record, version) = (json!(record).to_string(), live.resource_version().unwrap_or_default());
        let mut patch = json!({"metadata": {"resourceVersion": version, "annotations": {RECORD: record}}});
        if !changed.is_empty() {
            patch["spec"]["template"]["metadata"]["annotations"][REVISION] = config::hash(&(version + &record)).into();
        }
        let params = PatchParams { field_manager: Some("reloader".into()), ..Default::default() };
        api(self.kind).patch(&self.name, &params, &Patch::Merge(patch)).await?;
        if !changed.is_empty() {
            self.announce(client, &live, &changed).await;
        }
        Ok(())
    }

    async fn announce(&self, client: &Client, live: &DynamicObject, changed: &[String]) {
        // An Event's note holds 1 KiB.
        let note = format!("{:.1000} changed", changed.join(", "));
        println!("restarted {self}: {note}");
        let (reason, action) = ("ConfigurationChanged".into(), "Restart".into());
        let event = Event { type_: EventType::Normal, reason, note: Some(note), action, secondary: None };
        let recorder = Recorder::new(client.clone(), "reloader".into());
        if let Err(error) = recorder.publish(&event, &live.object_ref(&resource(self.kind))).await {
            eprintln!("cannot write an Event for {self}: {error}");
        }
    }
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}
