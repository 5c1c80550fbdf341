//! Reading a `WasmOperator`. That never fails, so no resource can keep a list of them from being read.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::CustomResourceExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

use crate::{StrictOperator, WasmOperatorSpec, WasmOperatorStatus, bounds};

/// Far deeper than any field, and well within what serde_json parses.
const MAX_DEPTH: usize = 32;

/// A Kubernetes operator that runs as WebAssembly inside `hibernald`.
#[derive(Clone, Debug, kube::Resource)]
#[resource(inherit = StrictOperator)]
#[allow(missing_docs, reason = "as in any resource")]
pub struct WasmOperator {
    pub metadata: ObjectMeta,
    pub spec: WasmOperatorSpec,
    pub status: Option<WasmOperatorStatus>,
    /// The first field of the spec that is out of bounds or of the wrong type, and why. `spec` lacks such fields.
    pub invalid: Option<String>,
}

impl WasmOperator {
    /// One with no status.
    pub fn new(name: &str, spec: WasmOperatorSpec) -> Self {
        let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
        Self { metadata, spec, status: None, invalid: None }
    }

    /// Its definition, in which every value is bounded.
    pub fn crd() -> CustomResourceDefinition {
        let mut crd = StrictOperator::crd();
        let schemas = crd.spec.versions.iter_mut().filter_map(|it| it.schema.as_mut()?.open_api_v3_schema.as_mut());
        schemas.for_each(|schema| bounds::impose("", schema));
        crd
    }
}

impl Serialize for WasmOperator {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { metadata, spec, status, .. } = self.clone();
        StrictOperator { metadata, spec, status }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for WasmOperator {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let AnyJson(whole) = AnyJson::deserialize(deserializer)?;
        let mut whole: BTreeMap<String, Value> = serde_json::from_value(whole).map_err(serde::de::Error::custom)?;
        let mut part = |name| whole.remove(name).unwrap_or_default();
        let (metadata, mut spec, status) = (part("metadata"), part("spec"), part("status"));
        let excess = bounds::remove_excess(&mut spec);
        let (spec, unreadable) = salvage(spec);
        let status = status.is_object().then(|| salvage(status).0);
        let invalid = excess.or(unreadable).map(|cause| format!("spec{cause}"));
        Ok(Self { metadata: salvage(metadata).0, spec, status, invalid })
    }
}

/// Reads what it can of an object. Also gives the path of the first field that it left out, and the cause.
fn salvage<T: DeserializeOwned + Default>(mut object: Value) -> (T, Option<String>) {
    let mut first = None;
    loop {
        let error = match serde_path_to_error::deserialize(&object) {
            Ok(read) => return (read, first),
            Err(error) => error,
        };
        let Some(Segment::Map { key }) = error.path().iter().next() else {
            return (T::default(), first.or(Some(format!(": {}", error.inner()))));
        };
        first.get_or_insert_with(|| format!(".{error}"));
        if object.as_object_mut().and_then(|fields| fields.remove(key)).is_none() {
            return (T::default(), first);
        }
    }
}

/// JSON that may be nested without limit, or hold numbers of any size. What a [`Value`] cannot hold becomes `"…"`.
pub struct AnyJson(pub Value);

impl<'de> Deserialize<'de> for AnyJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        fn read(raw: &RawValue, depth: usize) -> Value {
            let (text, inner) = (raw.get(), |raw| read(raw, depth + 1));
            let read = serde_json::from_str(text).or_else(|error| match text.as_bytes() {
                _ if depth == MAX_DEPTH => Err(error),
                [b'[', ..] => serde_json::from_str::<Vec<_>>(text).map(|all| all.into_iter().map(inner).collect()),
                _ => serde_json::from_str::<BTreeMap<String, _>>(text)
                    .map(|all| all.into_iter().map(|(key, raw)| (key, inner(raw))).collect()),
            });
            read.unwrap_or_else(|_| "…".into())
        }
        Ok(Self(read(&Box::<RawValue>::deserialize(deserializer)?, 0)))
    }
}

#[cfg(test)]
mod tests {
    use kube::core::{ObjectList, WatchEvent};

    use super::*;

    fn resource(fields: &str, status: &str) -> String {
        let spec = format!(r#"{{"module":{{"url":"file:///a"}},{fields}}}"#);
        format!(r#"{{"metadata":{{"name":"a"}},"spec":{spec},"status":{{"node":"n"{status}}}}}"#)
    }

    #[test]
    fn no_nesting_keeps_a_list_or_an_event_from_being_read() {
        for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
            let deep = format!("{}1{}", open.repeat(5000), close.repeat(5000));
            let bad = resource(&format!(r#""resources":{{"limits":{{"memory":{deep}}}}}"#), "");
            let list = format!(r#"{{"metadata":{{}},"items":[{bad},{}]}}"#, resource(r#""suspend":true"#, ""));
            let list: ObjectList<WasmOperator> = serde_json::from_str(&list).unwrap();
            assert!(list.items[0].invalid.as_ref().unwrap().starts_with("spec.resources.limits.memory"));
            assert!(list.items[1].invalid.is_none() && list.items[1].spec.suspend);
            let event = serde_json::from_str(&format!(r#"{{"type":"ADDED","object":{bad}}}"#)).unwrap();
            assert!(matches!(event, WatchEvent::Added(WasmOperator { invalid: Some(_), .. })));
        }
    }

    #[test]
    fn a_bad_field_is_named_and_the_others_are_kept() {
        let long = format!(r#""serviceAccountName":"{}""#, "a".repeat(5000));
        for (fields, named) in [
            (r#""priority":"Urgent""#, "spec.priority: unknown variant"),
            (r#""network":{"listen":[{"port":70000}]}"#, "spec.network.listen[0].port: invalid value"),
            (r#""suspend":1e999"#, "spec.suspend: invalid type"),
            (&long, "spec.serviceAccountName: it is longer than 4096"),
        ] {
            let read: WasmOperator = serde_json::from_str(&resource(fields, r#","restarts":-1"#)).unwrap();
            assert!(read.invalid.as_ref().unwrap().starts_with(named), "{:?}", read.invalid);
            assert!(read.spec.module.url.is_some() && read.status.unwrap().node.is_some());
        }
    }
}
