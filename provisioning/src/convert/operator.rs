//! A Deployment on its way to being a WasmOperator.

use std::collections::BTreeMap;

use hibernal_api::{WasmOperator, WasmOperatorSpec};
use hibernal_bundle::Manifest;
use kube::Resource;
use serde_json::{Map, Value, json};

use super::{fields, pod, text};
use crate::bundle::check_fields;

/// Annotations that describe the Deployment's own history.
const STALE_ANNOTATIONS: [&str; 2] =
    ["deployment.kubernetes.io/revision", "kubectl.kubernetes.io/last-applied-configuration"];

pub struct Operator {
    /// Where the Deployment stands among the objects.
    pub place: usize,
    pub name: String,
    /// Empty if it is left to whoever applies the manifests.
    pub namespace: String,
    metadata: Value,
    pub spec: Value,
    /// What Services select it by.
    pub pod_labels: Value,
    /// The container that the module replaces, and those that the user has dropped.
    pub container: Value,
    pub dropped: Vec<Value>,
    /// The fields that have no effect here, by the reason.
    left_out: BTreeMap<&'static str, Vec<String>>,
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

impl Operator {
    pub fn new(place: usize, deployment: &Manifest, module: Value, drop_containers: &[String]) -> Self {
        let (own, spec) = (&deployment.value()["metadata"], &deployment.value()["spec"]);
        let template = &spec["template"]["metadata"];
        let mut operator = Self {
            place,
            name: deployment.name().into(),
            namespace: text(&own["namespace"]).into(),
            metadata: own.clone(),
            spec: json!({"module": module}),
            pod_labels: template["labels"].clone(),
            container: Value::Null,
            dropped: Vec::new(),
            left_out: BTreeMap::new(),
            notes: Vec::new(),
            errors: Vec::new(),
        };
        // The program reads the Pod's, and tools the Deployment's.
        for kind in ["labels", "annotations"] {
            let both = [own, template].into_iter().filter_map(|metadata| metadata[kind].as_object()).flatten();
            let both = both.filter(|(key, _)| !STALE_ANNOTATIONS.contains(&key.as_str()));
            let both: Map<_, _> = both.map(|(key, value)| (key.clone(), value.clone())).collect();
            if !both.is_empty() || own.get(kind).is_some() {
                operator.metadata[kind] = both.into();
            }
        }
        if fields(&template["annotations"]).any(|(key, _)| key.starts_with("checksum/")) {
            operator
                .notes
                .push("a change of its checksum annotations does not restart it; use `hibernal restart`".into());
        }
        // Past this check, every field has the type that Kubernetes gives it.
        match check_fields(deployment, &[]) {
            Ok(_) => operator.read(spec, drop_containers),
            Err(error) => operator.errors.push(error.to_string()),
        }
        operator
    }

    fn read(&mut self, spec: &Value, drop_containers: &[String]) {
        for (field, value) in fields(spec) {
            match (field, value.as_u64()) {
                ("selector" | "template", _) | ("replicas", Some(1)) => {}
                ("replicas", Some(0)) => self.spec["suspend"] = true.into(),
                _ => self.leave_out(field, "one instance runs, and a change replaces it at once"),
            }
        }
        pod::read(self, &spec["template"]["spec"], drop_containers);
    }

    /// Whether `object` will be in the same namespace. Charts often state that for only some of their objects.
    pub fn is_beside(&self, object: &Manifest) -> bool {
        let other = text(&object.value()["metadata"]["namespace"]);
        other == self.namespace || other.is_empty() || self.namespace.is_empty()
    }

    pub fn leave_out(&mut self, field: &str, reason: &'static str) {
        self.left_out.entry(reason).or_default().push(field.into());
    }

    pub fn refuse(&mut self, field: &str, reason: &str) {
        self.errors.push(format!("{field}: {reason}"));
    }

    /// The resource. What the API server or the daemon could not read is an error.
    pub fn finish(&mut self) -> Value {
        let left_out = self.left_out.iter().map(|(reason, fields)| format!("left out {}: {reason}", fields.join(", ")));
        self.notes.splice(..0, left_out);
        let mut object = json!({
            "apiVersion": WasmOperator::api_version(&()),
            "kind": WasmOperator::kind(&()),
            "metadata": self.metadata,
            "spec": self.spec,
        });
        tidy(&mut object["spec"]);
        if self.errors.is_empty() {
            let checked =
                Manifest::try_from(object.clone()).map_err(anyhow::Error::msg).and_then(|it| check_fields(&it, &[]));
            let read = checked.and_then(|_| Ok(serde_json::from_value::<WasmOperatorSpec>(object["spec"].clone())?));
            self.errors.extend(read.err().map(|error| format!("as a WasmOperator: {error}")));
        }
        object
    }
}

/// Drops nulls, and puts the quantities in quotes that only a Pod's schema takes as numbers.
fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => fields.retain(|key, value| {
            if matches!(key.as_str(), "divisor" | "sizeLimit") && value.is_number() {
                *value = value.to_string().into();
            }
            tidy(value);
            !value.is_null()
        }),
        _ => {}
    }
}
