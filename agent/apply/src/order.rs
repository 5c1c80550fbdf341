//! The order in which a bundle's objects are applied and deleted.

use hibernal_bundle::Manifest;
use serde_json::json;

pub(crate) const RBAC: &str = "rbac.authorization.k8s.io";

/// A manifest with only what names its object.
pub fn reference(manifest: &Manifest) -> Manifest {
    let whole = manifest.value();
    let metadata = json!({"name": manifest.name(), "namespace": whole["metadata"]["namespace"]});
    let named = json!({"apiVersion": whole["apiVersion"], "kind": manifest.kind(), "metadata": metadata});
    named.try_into().expect("these fields made the manifest valid")
}

/// What an object is to the others. Each stage may depend on those before it, and is deleted before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// A Namespace.
    Namespace,
    /// A CustomResourceDefinition.
    Definition,
    /// A ServiceAccount or a role.
    Right,
    /// A binding of a role.
    Binding,
    /// A ConfigMap, a Secret or another of Kubernetes' own objects that a program may need in order to start.
    Support,
    /// A WasmOperator, or a workload whose health is awaited.
    Program,
    /// What has the API server call a program.
    Webhook,
    /// What a program acts on.
    Resource,
}

impl Stage {
    /// The stage of the object's kind.
    pub fn of(manifest: &Manifest) -> Self {
        match (manifest.group_version().0, manifest.kind()) {
            ("", "Namespace") => Self::Namespace,
            _ if manifest.is_definition() => Self::Definition,
            ("", "ServiceAccount") | (RBAC, "Role" | "ClusterRole") => Self::Right,
            (RBAC, _) => Self::Binding,
            ("", "Pod") => Self::Resource,
            ("" | "networking.k8s.io" | "node.k8s.io" | "scheduling.k8s.io" | "storage.k8s.io", _) => Self::Support,
            ("apps", "Deployment" | "DaemonSet" | "StatefulSet") | ("batch", "Job") => Self::Program,
            _ if manifest.is_operator() => Self::Program,
            ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => Self::Webhook,
            _ => Self::Resource,
        }
    }
}

/// The manifests, each after what it may depend on.
pub fn in_order(manifests: &[Manifest]) -> Vec<&Manifest> {
    let mut ordered: Vec<_> = manifests.iter().collect();
    ordered.sort_by_key(|manifest| Stage::of(manifest));
    ordered
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// An object named `a`, with these further fields.
    pub(crate) fn object(api_version: &str, kind: &str, mut fields: serde_json::Value) -> Manifest {
        (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
        fields["metadata"]["name"] = fields["metadata"]["name"].as_str().unwrap_or("a").into();
        fields.try_into().unwrap()
    }

    #[test]
    fn definitions_come_before_operators_and_webhooks_and_those_before_resources() {
        let kinds = [
            ("v1", "Namespace"),
            ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
            ("v1", "ServiceAccount"),
            ("rbac.authorization.k8s.io/v1", "RoleBinding"),
            ("v1", "Service"),
            ("hibernal.dev/v1alpha1", "WasmOperator"),
            ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"),
            ("gateway.networking.k8s.io/v1", "Gateway"),
        ];
        let reversed: Vec<_> = kinds.iter().rev().map(|(version, kind)| object(version, kind, json!({}))).collect();
        assert_eq!(Vec::from_iter(in_order(&reversed).into_iter().map(Manifest::kind)), kinds.map(|(_, kind)| kind));
    }
}
