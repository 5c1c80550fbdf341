//! Finds unknown and mistyped fields on the workstation, where the file is at hand, and not at a distant site.
//!
//! The schemas are those of Kubernetes' usual kinds, of Hibernal's own, and of the definitions in the bundle.

use anyhow::{Result, bail, ensure};
use hibernal_bundle::Manifest;
use k8s_openapi::Resource;
use k8s_openapi::api::{admissionregistration, apps, batch, core, networking, rbac};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::{JsonSchema, schema_for};
use serde_json::{Map, Value};

/// Fails at the first field that the kind does not have. Gives `false` if the kind's schema is not known.
pub fn check(manifest: &Manifest, bundled: &[Manifest]) -> Result<bool> {
    let metadata = schema_for!(ObjectMeta).to_value();
    walk(&manifest.value()["metadata"], &metadata, &metadata, "metadata")?;
    let Some(schema) = built_in(manifest).or_else(|| defined(manifest, bundled)).transpose()? else {
        ensure!(manifest.group_version().0 != hibernal_api::GROUP, "{} has no such kind", hibernal_api::GROUP);
        return Ok(false);
    };
    let mut body = manifest.value().as_object().cloned().unwrap_or_default();
    body.retain(|key, _| !matches!(key.as_str(), "apiVersion" | "kind" | "metadata"));
    walk(&body.into(), &schema, &schema, "").map(|()| true)
}

fn built_in(manifest: &Manifest) -> Option<Result<Value>> {
    fn of<K: Resource + JsonSchema>(manifest: &Manifest) -> Option<Result<Value>> {
        let meant = manifest.value()["apiVersion"] == K::API_VERSION && manifest.kind().eq_ignore_ascii_case(K::KIND);
        meant.then(|| {
            ensure!(manifest.kind() == K::KIND, "write the kind as {}", K::KIND);
            Ok(schema_for!(K).to_value())
        })
    }
    let kinds = [
        of::<CustomResourceDefinition>,
        of::<admissionregistration::v1::MutatingWebhookConfiguration>,
        of::<admissionregistration::v1::ValidatingWebhookConfiguration>,
        of::<apps::v1::DaemonSet>,
        of::<apps::v1::Deployment>,
        of::<apps::v1::StatefulSet>,
        of::<batch::v1::CronJob>,
        of::<batch::v1::Job>,
        of::<core::v1::ConfigMap>,
        of::<core::v1::Namespace>,
        of::<core::v1::PersistentVolumeClaim>,
        of::<core::v1::Pod>,
        of::<core::v1::Secret>,
        of::<core::v1::Service>,
        of::<core::v1::ServiceAccount>,
        of::<networking::v1::Ingress>,
        of::<networking::v1::NetworkPolicy>,
        of::<rbac::v1::ClusterRole>,
        of::<rbac::v1::ClusterRoleBinding>,
        of::<rbac::v1::Role>,
        of::<rbac::v1::RoleBinding>,
    ];
    kinds.iter().find_map(|schema| schema(manifest))
}

/// The schema from the kind's definition, if the bundle or Hibernal has one.
fn defined(manifest: &Manifest, bundled: &[Manifest]) -> Option<Result<Value>> {
    let own = Manifest::try_from(serde_json::json!(hibernal_api::WasmOperator::crd())).ok();
    let definition = bundled.iter().chain(&own).find(|definition| definition.defines(manifest))?;
    let wanted = manifest.group_version().1;
    let version = definition.value()["spec"]["versions"].as_array()?.iter().find(|version| version["name"] == wanted);
    Some(match version {
        Some(version) => Ok(version["schema"]["openAPIV3Schema"].clone()),
        None => Err(anyhow::anyhow!("{definition} has no version {wanted:?}")),
    })
}

fn walk(value: &Value, schema: &Value, root: &Value, path: &str) -> Result<()> {
    if let Some(target) = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)) {
        return walk(value, target, root, path);
    }
    // An object with no stated fields is how Kubernetes' schemas say "any JSON".
    let described = schema["properties"].is_object() || schema["additionalProperties"].is_object();
    match (schema["type"].as_str(), value) {
        (Some("object"), Value::Object(fields)) if described => walk_fields(fields, schema, root, path),
        (Some("array"), Value::Array(items)) => items
            .iter()
            .enumerate()
            .try_for_each(|(n, item)| walk(item, &schema["items"], root, &format!("{path}[{n}]"))),
        (_, Value::Null) => Ok(()),
        (Some("object"), _) if described => bail!("{path} must be a mapping"),
        (Some("array"), _) => bail!("{path} must be a list"),
        (Some("string"), Value::Bool(_) | Value::Number(_)) => bail!("{path} must be a string; put it in quotes"),
        (Some("string"), Value::String(_)) => match schema["enum"].as_array() {
            Some(choices) if !choices.contains(value) => bail!("{path} must be one of {}", schema["enum"]),
            _ => Ok(()),
        },
        (Some("string"), _) => bail!("{path} must be a string"),
        (Some("integer" | "number"), other) if !other.is_number() => bail!("{path} must be a number"),
        (Some("boolean"), other) if !other.is_boolean() => bail!("{path} must be true or false"),
        _ => Ok(()),
    }
}

fn walk_fields(fields: &Map<String, Value>, schema: &Value, root: &Value, path: &str) -> Result<()> {
    let open = schema["x-kubernetes-preserve-unknown-fields"] == true;
    let embedded = schema["x-kubernetes-embedded-resource"] == true;
    for (name, value) in fields {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        match schema["properties"].get(name).or(schema.get("additionalProperties")) {
            Some(field) => walk(value, field, root, &path)?,
            None if open || (embedded && matches!(name.as_str(), "apiVersion" | "kind" | "metadata")) => {}
            None => {
                let known: Vec<_> =
                    schema["properties"].as_object().into_iter().flatten().map(|(name, _)| &**name).collect();
                bail!("unknown field {path:?}; the fields there are {}", known.join(", "));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(api_version: &str, kind: &str, mut fields: Value) -> Manifest {
        (fields["apiVersion"], fields["kind"], fields["metadata"]["name"]) =
            (api_version.into(), kind.into(), "a".into());
        fields.try_into().unwrap()
    }

    fn operator(spec: Value) -> Manifest {
        object("hibernal.dev/v1alpha1", "WasmOperator", json!({"spec": spec}))
    }

    fn definition(spec: Value) -> Manifest {
        let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
        let spec =
            json!({"group": "a.test", "names": {"kind": "Pump"}, "versions": [{"name": "v1", "schema": schema}]});
        object("apiextensions.k8s.io/v1", "CustomResourceDefinition", json!({"spec": spec}))
    }

    fn pumps() -> Manifest {
        let free = json!({"type": "object", "properties": {}, "x-kubernetes-preserve-unknown-fields": true});
        let list = json!({"type": "array", "items": {"type": "string", "enum": ["a"]}});
        definition(
            json!({"type": "object", "properties": {"rate": {"type": "integer", "default": 3}, "free": free, "list": list}}),
        )
    }

    #[test]
    fn sound_objects_pass() {
        let container =
            json!({"name": "a", "resources": {"limits": {"cpu": 0.5}}, "readinessProbe": {"tcpSocket": {"port": 80}}});
        let own = serde_json::to_value(hibernal_api::WasmOperator::crd()).unwrap().try_into().unwrap();
        for manifest in [
            operator(
                json!({"module": {"url": "x"}, "resources": {"limits": {"cpu": 1, "memory": "1Gi"}}, "args": null}),
            ),
            object("v1", "ConfigMap", json!({"data": {"any.key": "1"}, "metadata": {"labels": {"a": "b"}}})),
            object("v1", "Pod", json!({"spec": {"containers": [container]}})),
            object("a.test/v1", "Pump", json!({"spec": {"rate": 1, "free": {"anything": []}}})),
            pumps(),
            own,
        ] {
            assert!(check(&manifest, &[pumps()]).unwrap(), "{manifest}");
        }
        assert!(!check(&object("b.test/v1", "Valve", json!({"spec": 1})), &[]).unwrap());
    }

    #[test]
    fn a_wrong_field_is_named_by_its_path() {
        let rules = json!({"rules": [{"verb": ["get"]}]});
        for (manifest, cause) in [
            (
                operator(json!({"idle": {"polcy": "Never"}})),
                r#"unknown field "spec.idle.polcy"; the fields there are after"#,
            ),
            (
                operator(json!({"env": [{"name": "A", "value": 3}]})),
                "spec.env[0].value must be a string; put it in quotes",
            ),
            (operator(json!({"priority": "normal"})), "spec.priority must be one of"),
            (operator(json!({"args": "-v"})), "spec.args must be a list"),
            (operator(json!({"suspend": "no"})), "spec.suspend must be true or false"),
            (object("hibernal.dev/v1", "WasmOperator", json!({})), r#"has no version "v1""#),
            (object("hibernal.dev/v1alpha1", "Wasmoperator", json!({})), "has no such kind"),
            (object("v1", "Configmap", json!({})), "write the kind as ConfigMap"),
            (object("v1", "ConfigMap", json!({"spec": {}})), r#"unknown field "spec""#),
            (object("b.test/v1", "Valve", json!({"metadata": {"lables": {}}})), r#"unknown field "metadata.lables""#),
            (object("rbac.authorization.k8s.io/v1", "Role", rules), r#"unknown field "rules[0].verb""#),
            (object("a.test/v1", "Pump", json!({"spec": {"rte": 1}})), r#"unknown field "spec.rte""#),
            (definition(json!({"tpye": "object"})), "openAPIV3Schema.properties.spec.tpye"),
        ] {
            let error = check(&manifest, &[pumps()]).expect_err(cause).to_string();
            assert!(error.contains(cause), "expected {cause:?} in {error:?}");
        }
    }
}
