//! The order in which a bundle's objects are applied and deleted.

use std::collections::BTreeSet;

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

/// The manifests, each after what it may depend on. Operators come last, so that they start with all they need.
pub fn in_order(manifests: &[Manifest]) -> Vec<&Manifest> {
    let mut ordered: Vec<_> = manifests.iter().collect();
    ordered.sort_by_key(|manifest| match (manifest.group_version().0, manifest.kind()) {
        ("", "Namespace") => 0,
        _ if manifest.is_definition() => 1,
        ("", "ServiceAccount" | "Secret" | "ConfigMap") | (RBAC, "Role" | "ClusterRole") => 2,
        (RBAC, _) => 3,
        _ if manifest.is_operator() => 5,
        _ => 4,
    });
    ordered
}

/// What `old` has and `new` has not, in the order in which it is deleted.
pub fn dropped(old: &[Manifest], new: &[Manifest]) -> Vec<Manifest> {
    let kept: BTreeSet<_> = new.iter().map(Manifest::key).collect();
    in_order(old).into_iter().rev().filter(|old| !kept.contains(&old.key())).map(reference).collect()
}
