//! What another cluster has put on an object that was exported from it, as `kubectl get -o yaml` does.

use serde_json::Value;

const SERVER_METADATA: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];
/// The starts of the annotations that record what happened to the object there.
const HISTORY: [&str; 10] = [
    "bundle.hibernal.dev/",
    "deployment.kubernetes.io/",
    "deprecated.daemonset.template.generation",
    "hibernal.dev/previous-module",
    "hibernal.dev/reloaded-at",
    "kubectl.kubernetes.io/last-applied-configuration",
    "kubernetes.io/service-account.uid",
    "pv.kubernetes.io/b",
    "volume.beta.kubernetes.io/storage-provisioner",
    "volume.kubernetes.io/",
];

/// Takes all that away. What a person might also have written stays, unless the object has been in a cluster.
pub(crate) fn clean(object: &mut Value) {
    let was_stored = ["uid", "resourceVersion"].iter().any(|field| object["metadata"][field].as_str() > Some(""));
    if was_stored {
        clean_spec(object);
        // A controller that needs its finalizer adds it again, and one that is absent here would never remove it.
        remove(object, "/metadata", |field| field == "finalizers");
        remove(object, "/metadata/annotations", |key| HISTORY.iter().any(|start| key.starts_with(start)));
    }
    remove(object, "", |field| field == "status");
    remove(object, "/metadata", |field| SERVER_METADATA.contains(&field));
}

fn clean_spec(object: &mut Value) {
    let (spec, annotations) = (&object["spec"], &object["metadata"]["annotations"]);
    let written = annotations["kubectl.kubernetes.io/last-applied-configuration"].as_str();
    let written: Option<Value> = written.and_then(|text| serde_json::from_str(text).ok());
    let is_uid = |label: &str| label.ends_with("controller-uid");
    match (object["apiVersion"].as_str().unwrap_or_default(), object["kind"].as_str().unwrap_or_default()) {
        ("v1", "Service") => {
            let is_chosen =
                spec["clusterIP"] == "None" || written.as_ref().is_some_and(|it| it["spec"]["clusterIP"].is_string());
            remove(object, "/spec", |field| matches!(field, "clusterIPs" | "ipFamilies" | "healthCheckNodePort"));
            remove(object, "/spec", |field| field == "clusterIP" && !is_chosen);
            // Callers outside may know a node port, so it stays unless the cluster is known to have picked it.
            let ports = written.as_ref().and_then(|written| written["spec"]["ports"].as_array());
            for (at, _) in ports.into_iter().flatten().enumerate().filter(|(_, port)| port["nodePort"].is_null()) {
                remove(object, &format!("/spec/ports/{at}"), |field| field == "nodePort");
            }
        }
        ("v1", "ServiceAccount") => {
            let made = format!("{}-token-", object["metadata"]["name"].as_str().unwrap_or_default());
            if let Some(Value::Array(secrets)) = object.get_mut("secrets") {
                secrets.retain(|secret| !secret["name"].as_str().is_some_and(|name| name.starts_with(&made)));
            }
        }
        ("v1", "Secret") if object["type"] == "kubernetes.io/service-account-token" => {
            remove(object, "", |it| it == "data")
        }
        ("v1", "PersistentVolumeClaim") if annotations["pv.kubernetes.io/bound-by-controller"].is_string() => {
            remove(object, "/spec", |field| field == "volumeName");
        }
        ("v1", "PersistentVolume") => remove(object, "/spec/claimRef", |field| SERVER_METADATA.contains(&field)),
        ("v1", "Pod") => remove(object, "/spec", |field| field == "nodeName"),
        ("batch/v1", "Job") if spec["manualSelector"] != true => {
            remove(object, "/spec", |field| field == "selector");
            remove(object, "/metadata/labels", is_uid);
            remove(object, "/spec/template/metadata/labels", is_uid);
        }
        _ => {}
    }
}

fn remove(object: &mut Value, pointer: &str, is_meant: impl Fn(&str) -> bool) {
    if let Some(Value::Object(fields)) = object.pointer_mut(pointer) {
        fields.retain(|field, _| !is_meant(field));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_address_stays_only_if_a_person_chose_it() {
        let chosen =
            json!({"kubectl.kubernetes.io/last-applied-configuration": r#"{"spec":{"clusterIP":"10.0.0.9"}}"#});
        for (metadata, address, stays) in [
            (json!({}), "10.0.0.9", true),
            (json!({"uid": "1"}), "10.0.0.9", false),
            (json!({"uid": "1"}), "None", true),
            (json!({"uid": "1", "annotations": chosen}), "10.0.0.9", true),
        ] {
            let mut service =
                json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": address}});
            clean(&mut service);
            assert_eq!(service["spec"]["clusterIP"] == address, stays, "{metadata} {address}");
        }
    }
}
