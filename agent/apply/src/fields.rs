//! Which of a manifest's fields are applied, and in which form. There is no I/O here.

use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_api::RELOADED_AT;
use hibernal_bundle::Manifest;
use serde_json::Value;

use crate::items;
use crate::order::RBAC;
use crate::ownership::controlled;

/// With a bundle's name, the annotation that has the version which last applied an object.
pub const MARK_PREFIX: &str = "bundle.hibernal.dev/";

/// What to apply over `live`, which is null if the object is new.
pub(crate) fn to_apply(manifest: &Manifest, live: &Value) -> Value {
    let mut object = manifest.value().clone();
    // A UID is one cluster's own, and the garbage collector deletes an object whose owner it cannot find.
    remove(&mut object, "/metadata", "ownerReferences");
    if let Some(annotations) = object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
        annotations.retain(|key, _| !key.starts_with(MARK_PREFIX) && key != RELOADED_AT);
    }
    if manifest.is("", "Secret") {
        encode_string_data(&mut object);
    }
    if manifest.is_definition() && live["spec"]["conversion"]["strategy"] != "Webhook" {
        keep_stored_versions(&mut object, live);
    }
    leave_to_controllers(manifest, &mut object, live);
    object
}

fn remove(object: &mut Value, pointer: &str, field: &str) {
    object.pointer_mut(pointer).and_then(Value::as_object_mut).map(|fields| fields.remove(field));
}

/// The API server does the same, but then does not know whose keys they are.
fn encode_string_data(secret: &mut Value) {
    let Some(texts) = secret["stringData"].as_object().cloned() else { return };
    let is_sound = texts.values().all(|text| text.is_string() || text.is_null());
    if is_sound && (secret["data"].is_null() || secret["data"].is_object()) {
        remove(secret, "", "stringData");
        for (key, text) in texts {
            secret["data"][key] = BASE64_STANDARD.encode(text.as_str().unwrap_or_default()).into();
        }
    }
}

/// A definition must list every version in which a resource may be stored. Those that it lacks are added, unserved.
pub(crate) fn keep_stored_versions(definition: &mut Value, live: &Value) {
    let Some(versions) = definition.pointer_mut("/spec/versions").and_then(Value::as_array_mut) else { return };
    for old in items(&live["spec"]["versions"]) {
        let is_stored = items(&live["status"]["storedVersions"]).any(|name| *name == old["name"]);
        if is_stored && versions.iter().all(|version| version["name"] != old["name"]) {
            let kept = versions.push_mut(old.clone());
            (kept["served"], kept["storage"]) = (false.into(), false.into());
        }
    }
}

/// Manifests often have a first value, or a placeholder, for what a controller then keeps.
fn leave_to_controllers(manifest: &Manifest, object: &mut Value, live: &Value) {
    let is_controlled = |outer: &str, inner: &str| {
        controlled(live).any(|fields| fields[format!("f:{outer}")].get(format!("f:{inner}")).is_some())
    };
    if manifest.is(RBAC, "ClusterRole") && object["aggregationRule"].is_object() {
        remove(object, "", "rules");
    }
    if is_controlled("spec", "replicas") {
        remove(object, "/spec", "replicas");
    }
    if let Some(data) = object.get_mut("data").and_then(Value::as_object_mut) {
        data.retain(|key, value| !(is_placeholder(value) && is_controlled("data", key)));
    }
    let is_injected = controlled(live).any(|fields| fields.to_string().contains(r#""f:caBundle""#));
    let paths = match manifest.kind() {
        "APIService" => vec!["/spec".to_owned()],
        _ if manifest.is_definition() => vec!["/spec/conversion/webhook/clientConfig".to_owned()],
        _ => (0..items(&object["webhooks"]).len()).map(|at| format!("/webhooks/{at}/clientConfig")).collect(),
    };
    for path in paths {
        if is_injected || object.pointer(&path).is_some_and(|config| is_placeholder(&config["caBundle"])) {
            remove(object, &path, "caBundle");
        }
    }
}

/// The last is a line end, which older APIs needed in place of nothing.
fn is_placeholder(value: &Value) -> bool {
    value.is_null() || value == "" || value == "Cg=="
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::order::tests::object;

    fn owned_by(manager: &str, fields: Value) -> Value {
        json!({"metadata": {"managedFields": [{"manager": manager, "fieldsV1": fields}]}})
    }

    #[test]
    fn a_controllers_field_is_left_alone_and_a_persons_is_not() {
        let hook = |bundle| json!({"webhooks": [{"clientConfig": {"caBundle": bundle}}]});
        let (hooks, bundle) = ("admissionregistration.k8s.io/v1", "/webhooks/0/clientConfig/caBundle");
        let injected = json!({"f:webhooks": {"k:a": {"f:clientConfig": {"f:caBundle": {}}}}});
        for (version, kind, fields, pointer, owned) in [
            (
                "apps/v1",
                "Deployment",
                json!({"spec": {"replicas": 1}}),
                "/spec/replicas",
                json!({"f:spec": {"f:replicas": {}}}),
            ),
            ("v1", "Secret", json!({"stringData": {"key": ""}}), "/data/key", json!({"f:data": {"f:key": {}}})),
            (hooks, "MutatingWebhookConfiguration", hook("b2xk"), bundle, injected),
        ] {
            let manifest = object(version, kind, fields);
            let is_applied =
                |manager| to_apply(&manifest, &owned_by(manager, owned.clone())).pointer(pointer).is_some();
            assert_eq!(
                ["kubectl-edit", "hibernal-bundle-a", "a-controller"].map(is_applied),
                [true, true, false],
                "{kind}"
            );
        }
        assert_eq!(
            to_apply(&object(hooks, "MutatingWebhookConfiguration", hook("Cg==")), &Value::Null).pointer(bundle),
            None
        );
    }

    #[test]
    fn a_stored_version_stays_listed_unless_a_webhook_converts_it() {
        let versions = |name| json!({"versions": [{"name": name, "served": true, "storage": true}]});
        let manifest = object("apiextensions.k8s.io/v1", "CustomResourceDefinition", json!({"spec": versions("v1")}));
        let mut live = json!({"spec": versions("v2"), "status": {"storedVersions": ["v1", "v2"]}});
        assert_eq!(
            to_apply(&manifest, &live)["spec"]["versions"][1],
            json!({"name": "v2", "served": false, "storage": false})
        );
        live["spec"]["conversion"] = json!({"strategy": "Webhook"});
        assert_eq!(to_apply(&manifest, &live)["spec"], versions("v1"));
    }
}
