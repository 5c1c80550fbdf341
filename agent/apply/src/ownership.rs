//! Who owns which of an object's fields. The API server removes a field that a bundle drops only if nobody else owns it.

use serde_json::{Value, json};

use crate::items;

fn manager(entry: &Value) -> &str {
    entry["manager"].as_str().unwrap_or_default()
}

/// Whether the entry is that of a tool with which people write manifests.
fn is_tool(entry: &Value) -> bool {
    ["kubectl", "helm", "before-first-apply"].iter().any(|tool| manager(entry).starts_with(tool))
}

/// The sets of fields that the object's controllers own.
pub(crate) fn controlled(live: &Value) -> impl Iterator<Item = &Value> {
    let is_ours = |entry| manager(entry) == "hibernal" || manager(entry).starts_with("hibernal-bundle-");
    let entries = items(&live["metadata"]["managedFields"]);
    entries.filter(move |entry| !is_tool(entry) && !is_ours(entry)).map(|entry| &entry["fieldsV1"])
}

/// The `managedFields` with which `own` alone has what it has applied, if that is not so yet. It takes over
///
/// - what a person had applied with the same value;
/// - the keys of a Secret that were applied as `stringData`, which is never stored;
/// - what was put back by an undo, which counts as another manager's update.
pub(crate) fn consolidated(live: &Value, own: &str) -> Option<Value> {
    let before = &live["metadata"]["managedFields"];
    let (ours, mut others): (Vec<_>, Vec<_>) = items(before).cloned().partition(|entry| manager(entry) == own);
    let mut applied = ours.iter().find(|entry| entry["operation"] == "Apply").or(ours.first())?.clone();
    applied["operation"] = "Apply".into();
    let fields = &mut applied["fieldsV1"];
    ours.iter().for_each(|entry| add(fields, &entry["fieldsV1"]));
    if let Some(keys) = fields.as_object_mut()?.remove("f:stringData") {
        add(fields, &json!({"f:data": keys}));
    }
    others.iter_mut().filter(|entry| is_tool(entry)).for_each(|entry| subtract(&mut entry["fieldsV1"], fields));
    others.push(applied);
    (others.len() != items(before).len() || others.iter().any(|entry| items(before).all(|old| old != entry)))
        .then(|| others.into())
}

fn add(set: &mut Value, more: &Value) {
    let (Some(set), Some(more)) = (set.as_object_mut(), more.as_object()) else { return };
    more.iter().for_each(|(key, inner)| add(set.entry(key).or_insert(json!({})), inner));
}

fn subtract(set: &mut Value, taken: &Value) {
    let Some(set) = set.as_object_mut() else { return };
    set.retain(|key, inner| {
        let Some(taken) = taken.get(key) else { return true };
        subtract(inner, taken);
        *inner != json!({})
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_takes_over_only_what_it_has_applied() {
        let entry =
            |manager, operation, fields| json!({"manager": manager, "operation": operation, "fieldsV1": fields});
        let live = |entries: Value| json!({"metadata": {"managedFields": entries}});
        let controller = entry("rotator", "Update", json!({"f:data": {"f:a": {}}}));
        let before = json!([
            entry("own", "Apply", json!({"f:stringData": {"f:a": {}}})),
            entry("own", "Update", json!({"f:data": {"f:b": {}}})),
            entry("kubectl-create", "Update", json!({"f:data": {"f:a": {}, "f:c": {}}})),
            controller,
        ]);
        let after = json!([
            entry("kubectl-create", "Update", json!({"f:data": {"f:c": {}}})),
            controller,
            entry("own", "Apply", json!({"f:data": {"f:a": {}, "f:b": {}}})),
        ]);
        assert_eq!(consolidated(&live(before), "own").as_ref(), Some(&after));
        assert_eq!(consolidated(&live(after), "own"), None);
    }
}
