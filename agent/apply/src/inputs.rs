//! Which programs must start again when an object changes. There is no I/O here.

use hibernal_bundle::Manifest;
use serde_json::Value;

use crate::order::{RBAC, Stage};
use crate::{Snapshot, items};

/// Whether two states of an object differ in what a program gets from it. Null is one that does not exist.
pub fn differ(before: &Value, now: &Value) -> bool {
    let content = ["data", "binaryData", "rules", "subjects", "roleRef"];
    before.is_null() != now.is_null() || content.iter().any(|field| before[field] != now[field])
}

/// The programs among `manifests` that read one of the `changed` objects, or that may have had a right from it.
pub fn readers<'m>(manifests: &'m [Manifest], changed: &[&Snapshot]) -> Vec<&'m Manifest> {
    let reads = |program: &Manifest, Snapshot { object, live }: &Snapshot| match (Stage::of(object), live) {
        (Stage::Support, _) => {
            object.namespace() == program.namespace() && names(&program.value()["spec"], object.kind(), object.name())
        }
        // A watch outlasts the right to it, so only a new start shows whether an operator still has all that it needs.
        (Stage::Right | Stage::Binding, Some(live)) if program.is_operator() => match object.kind() {
            "ServiceAccount" => (object.namespace(), object.name()) == account(program),
            "Role" | "ClusterRole" => {
                let is_bound = |binding: &&Manifest| {
                    let role = &binding.value()["roleRef"];
                    binding.group_version().0 == RBAC && role["kind"] == object.kind() && role["name"] == object.name()
                };
                // Otherwise a binding that the bundle does not have, or aggregation, leads to it.
                let mut bindings = manifests.iter().filter(is_bound).peekable();
                bindings.peek().is_none() || bindings.any(|binding| binds(binding.value(), program))
            }
            _ => binds(live, program),
        },
        _ => false,
    };
    let can_restart = |program: &&Manifest| Stage::of(program) == Stage::Program && program.kind() != "Job";
    manifests.iter().filter(can_restart).filter(|program| changed.iter().any(|input| reads(program, input))).collect()
}

fn account(operator: &Manifest) -> (&str, &str) {
    let name = operator.value()["spec"]["serviceAccountName"].as_str().filter(|name| !name.is_empty());
    (operator.namespace(), name.unwrap_or("default"))
}

/// Any group or user may be the operator's.
fn binds(binding: &Value, operator: &Manifest) -> bool {
    items(&binding["subjects"])
        .any(|subject| subject["kind"] != "ServiceAccount" || subject["name"] == account(operator).1)
}

/// Whether a spec names this object anywhere, as a Pod's does.
fn names(spec: &Value, kind: &str, name: &str) -> bool {
    let Value::Object(fields) = spec else { return items(spec).any(|item| names(item, kind, name)) };
    fields.iter().any(|(field, inner)| match (kind, field.as_str()) {
        ("ConfigMap", "configMap" | "configMapRef" | "configMapKeyRef") | ("Secret", "secretRef" | "secretKeyRef") => {
            inner["name"] == name
        }
        ("Secret", "secret") => inner["secretName"] == name || inner["name"] == name,
        ("Service", "service") => inner == name,
        _ => names(inner, kind, name),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::order::tests::object;

    #[test]
    fn only_the_programs_that_depend_on_a_change_start_again() {
        const RBAC: &str = "rbac.authorization.k8s.io/v1";
        let program =
            |version, kind, name, spec| object(version, kind, json!({"metadata": {"name": name}, "spec": spec}));
        let operator = |name, spec| program("hibernal.dev/v1alpha1", "WasmOperator", name, spec);
        let pod = json!({"template": {"spec": {"volumes": [{"secret": {"secretName": "a"}}]}}});
        let binding =
            json!({"roleRef": {"kind": "Role", "name": "a"}, "subjects": [{"kind": "ServiceAccount", "name": "b"}]});
        let manifests = [
            operator("env", json!({"env": [{"valueFrom": {"configMapKeyRef": {"name": "a"}}}]})),
            operator("bound", json!({"serviceAccountName": "b"})),
            program("apps/v1", "Deployment", "pods", pod.clone()),
            program("batch/v1", "Job", "job", pod),
            object(RBAC, "RoleBinding", binding.clone()),
        ];
        for (changed, expected) in [
            (object("v1", "ConfigMap", json!({})), &["env"][..]),
            (object("v1", "ConfigMap", json!({"metadata": {"namespace": "other"}})), &[]),
            (object("v1", "Secret", json!({})), &["pods"]),
            (object(RBAC, "Role", json!({})), &["bound"]),
            (object(RBAC, "RoleBinding", binding), &["bound"]),
            (object(RBAC, "ClusterRole", json!({})), &["env", "bound"]),
        ] {
            let snapshot = Snapshot { live: Some(changed.value().clone()), object: changed };
            let found = Vec::from_iter(readers(&manifests, &[&snapshot]).into_iter().map(Manifest::name));
            assert_eq!(found, expected, "{}", snapshot.object);
        }
    }
}
