//! What the API says about itself.
//!
//! No namespaced resource offers `delete`, so the namespace controller has nothing to remove here, and none
//! offers `watch`, so the garbage collector and quota controller keep no cache of it.

use hibernal_api::manage::{API_VERSION, BASE_PATH, GROUP, VERSION};
use serde_json::{Value, json};

/// Name, kind, whether it is namespaced, and verbs.
const RESOURCES: &[(&str, &str, bool, &[&str])] = &[
    ("bundles", "Bundle", false, &["delete", "get", "list"]),
    ("bundles/rollback", "Bundle", false, &["create"]),
    ("hosts/backup", "Backup", false, &["create", "delete", "get"]),
    ("hosts/confirm", "Status", false, &["create"]),
    ("hosts/logs", "Status", false, &["get"]),
    ("hosts/metrics", "Status", false, &["get"]),
    ("hosts/reboot", "Status", false, &["create"]),
    ("hosts/reset", "Status", false, &["create"]),
    ("hosts/rollback", "Upload", false, &["create"]),
    ("hosts/settings", "Status", false, &["create", "get"]),
    ("hosts/status", "Status", false, &["get"]),
    ("hosts/update", "Upload", false, &["create", "delete", "get", "patch"]),
    ("instances", "Instance", true, &["get", "list"]),
    ("instances/log", "Instance", true, &["get"]),
    ("uploads", "Upload", true, &["create", "get", "patch"]),
    ("uploads/finish", "Upload", true, &["create"]),
];

/// The discovery document at `path`, if there is one.
pub(crate) fn document(path: &str) -> Option<Value> {
    let version = json!({"groupVersion": API_VERSION, "version": VERSION});
    let group = json!({"apiVersion": "v1", "kind": "APIGroup", "name": GROUP, "versions": [version], "preferredVersion": version});
    match path.trim_end_matches('/') {
        "/apis" => Some(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": [group]})),
        // Empty, since nothing here can be applied. Without them the API server logs an error at every retry.
        "/openapi/v2" => Some(json!({"swagger": "2.0", "info": {"title": GROUP, "version": VERSION}, "paths": {}})),
        "/openapi/v3" => Some(json!({"paths": {}})),
        BASE_PATH => {
            let resources = RESOURCES.iter().map(|(name, kind, namespaced, verbs)| {
                let singular = if name.contains('/') { String::new() } else { kind.to_lowercase() };
                json!({"name": name, "singularName": singular, "kind": kind, "namespaced": namespaced, "verbs": verbs})
            });
            let resources: Vec<_> = resources.collect();
            Some(
                json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API_VERSION, "resources": resources}),
            )
        }
        path if path.strip_prefix("/apis/") == Some(GROUP) => Some(group),
        _ => None,
    }
}
