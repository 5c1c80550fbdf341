//! The ConfigMaps and Secrets that a Pod template uses, and whether they have changed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The kinds of configuration.
pub const KINDS: [&str; 2] = ["ConfigMap", "Secret"];

/// The fingerprint of an object that does not exist.
const ABSENT: &str = "absent";

/// The fingerprint of each `KIND/NAME`.
pub type Record = BTreeMap<String, String>;

/// Each `KIND/NAME` that a Pod's spec mounts or takes variables from.
pub fn used_by(pod: &Value) -> BTreeSet<String> {
    fn each(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let containers = || each(&pod["containers"]).chain(each(&pod["initContainers"]));
    let places = each(&pod["volumes"])
        .chain(each(&pod["volumes"]).flat_map(|volume| each(&volume["projected"]["sources"])))
        .chain(containers().flat_map(|container| each(&container["envFrom"])))
        .chain(containers().flat_map(|container| each(&container["env"])).map(|variable| &variable["valueFrom"]));
    let fields = [["configMap", "configMapRef", "configMapKeyRef"], ["secret", "secretRef", "secretKeyRef"]];
    let mut used = BTreeSet::new();
    for place in places {
        for (kind, fields) in KINDS.into_iter().zip(fields) {
            let names = fields.iter().flat_map(|field| [&place[field]["name"], &place[field]["secretName"]]);
            used.extend(
                names.filter_map(Value::as_str).filter(|name| !name.is_empty()).map(|name| format!("{kind}/{name}")),
            );
        }
    }
    used
}

/// A short hash of an object's data. `salt` keeps those who may read only the workload from guessing a Secret by it.
pub fn fingerprint(object: &Value, salt: &str) -> String {
    let mut content = json!([salt, object["data"], object["binaryData"]]);
    content.sort_all_objects();
    hash(&content.to_string())
}

/// The first 64 bits of the text's SHA-256.
pub fn hash(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The record that follows `old`, given what was `found` of each object in use, and the objects that call for a restart.
///
/// One that is new to the record does not: the template has changed, so its Pods are new. Nor does a deleted one,
/// without which new Pods might not start.
pub fn compare(old: &Record, found: Vec<(String, Option<String>)>) -> (Record, Vec<String>) {
    let (mut record, mut changed) = (Record::new(), Vec::new());
    for (name, now) in found {
        let before = old.get(&name);
        if before.zip(now.as_ref()).is_some_and(|(before, now)| before != now) {
            changed.push(name.clone());
        }
        record.insert(name, now.or(before.cloned()).unwrap_or_else(|| ABSENT.into()));
    }
    (record, changed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_use_configuration_is_found() {
        let pod = json!({
            "imagePullSecrets": [{"name": "not-used-by-the-process"}],
            "volumes": [
                {"name": "v", "configMap": {"name": "a"}},
                {"name": "w", "secret": {"secretName": "b"}},
                {"name": "x", "projected": {"sources": [{"configMap": {"name": "c"}}, {"secret": {"name": "d"}}]}},
            ],
            "initContainers": [{"envFrom": [{"configMapRef": {"name": "e"}}, {"secretRef": {"name": "f"}}]}],
            "containers": [{"env": [
                {"name": "PLAIN", "value": "1"},
                {"name": "G", "valueFrom": {"configMapKeyRef": {"name": "g"}}},
                {"name": "H", "valueFrom": {"secretKeyRef": {"name": "h"}}},
            ]}],
        });
        let expected = "ConfigMap/a ConfigMap/c ConfigMap/e ConfigMap/g Secret/b Secret/d Secret/f Secret/h";
        assert_eq!(Vec::from_iter(used_by(&pod)).join(" "), expected);
    }

    #[test]
    fn only_data_and_salt_make_the_fingerprint() {
        let plain = fingerprint(&json!({"data": {"a": "1"}}), "");
        assert_eq!(plain, fingerprint(&json!({"data": {"a": "1"}, "immutable": true}), ""));
        assert_ne!(plain, fingerprint(&json!({"data": {"a": "1"}, "binaryData": {"b": "AA=="}}), ""));
        assert_ne!(plain, fingerprint(&json!({"data": {"a": "1"}}), "uid"));
    }

    #[test]
    fn a_restart_needs_other_data_than_was_recorded() {
        for (before, now, recorded, restart) in [
            (None, Some("1"), "1", false),
            (None, None, ABSENT, false),
            (Some("1"), Some("1"), "1", false),
            (Some("1"), Some("2"), "2", true),
            (Some("1"), None, "1", false),
            (Some(ABSENT), Some("1"), "1", true),
        ] {
            let old = before.into_iter().map(|before| ("a".into(), before.into())).chain([("gone".into(), "0".into())]);
            let (record, changed) = compare(&old.collect(), vec![("a".into(), now.map(Into::into))]);
            assert_eq!((record, changed.len() == 1), ([("a".into(), recorded.into())].into(), restart));
        }
    }
}
