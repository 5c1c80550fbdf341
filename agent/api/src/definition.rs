//! Installing a CustomResourceDefinition. The API server erases the fields that a definition lacks, so one is never
//! narrowed.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

const REVISION_KEY: &str = "hibernal.dev/revision";
/// Raise it with any change to a definition. The first release stated none.
const REVISION: u32 = 1;

/// Installs `ours`, unless a later daemon has installed its own. Fields and versions that only the cluster has stay.
pub async fn install_definition(client: &Client, mut ours: CustomResourceDefinition) -> kube::Result<()> {
    let (api, name) = (Api::<CustomResourceDefinition>::all(client.clone()), ours.name_any());
    // The roles of existing installations allow no `get`.
    let found = api.list(&ListParams::default().fields(&format!("metadata.name={name}"))).await?.items.pop();
    ours.annotations_mut().insert(REVISION_KEY.into(), REVISION.to_string());
    let mut wanted = json!(ours);
    if let Some(found) = found {
        if found.annotations().get(REVISION_KEY).and_then(|revision| revision.parse().ok()) > Some(REVISION) {
            tracing::debug!("a later hibernald has installed {name}, so it stays as it is");
            return Ok(());
        }
        // A change since it was read makes the write fail.
        wanted["metadata"]["resourceVersion"] = json!(found.resource_version());
        widen_versions(&mut wanted["spec"], &json!(found.spec));
    }
    api.patch_metadata(&name, &PatchParams::apply("hibernald").force(), &Patch::Apply(wanted)).await.map(drop)
}

fn widen_versions(ours: &mut Value, theirs: &Value) {
    let Some(versions) = ours["versions"].as_array_mut() else { return };
    for other in theirs["versions"].as_array().into_iter().flatten() {
        match versions.iter_mut().find(|version| version["name"] == other["name"]) {
            Some(version) => {
                version["storage"] = other["storage"].clone();
                widen(&mut version["schema"]["openAPIV3Schema"], &other["schema"]["openAPIV3Schema"]);
            }
            None => versions.push(other.clone()),
        }
    }
}

/// Adds the properties and choices that only `theirs` has.
fn widen(ours: &mut Value, theirs: &Value) {
    for (name, schema) in theirs["properties"].as_object().into_iter().flatten() {
        match &mut ours["properties"][name] {
            absent @ Value::Null => *absent = schema.clone(),
            present => widen(present, schema),
        }
    }
    for inner in ["items", "additionalProperties"] {
        ours.get_mut(inner).filter(|it| it.is_object()).into_iter().for_each(|ours| widen(ours, &theirs[inner]));
    }
    if let Some((Value::Array(choices), others)) = ours.get_mut("enum").zip(theirs["enum"].as_array()) {
        let added: Vec<_> = others.iter().filter(|other| !choices.contains(other)).cloned().collect();
        choices.extend(added);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_the_cluster_defines_stays_and_our_bounds_are_added() {
        let version = |name, storage, item: Value| {
            let schema = json!({"properties": {"list": {"items": {"properties": item}}}});
            json!({"name": name, "storage": storage, "schema": {"openAPIV3Schema": schema}})
        };
        let mut ours = json!({"versions": [version("v1", true, json!({"a": {"enum": [1], "maxLength": 1}, "b": {}}))]});
        let later = version("v2", true, json!({}));
        let theirs = json!({"versions": [version("v1", false, json!({"a": {"enum": [1, 2]}, "c": {}})), later]});
        widen_versions(&mut ours, &theirs);
        let both = version("v1", false, json!({"a": {"enum": [1, 2], "maxLength": 1}, "b": {}, "c": {}}));
        assert_eq!(ours, json!({"versions": [both, later]}));
    }
}
