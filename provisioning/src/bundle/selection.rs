//! Which of the objects in users' files go into a bundle, and in which namespace.

use hibernal_bundle::Manifest;

/// Those of Kubernetes' own kinds that have no namespace. A device ignores a namespace on any other that has none.
const CLUSTER_KINDS: &str = "APIService CSIDriver ClusterRole ClusterRoleBinding CustomResourceDefinition FlowSchema \
    IngressClass MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration Namespace Node \
    PersistentVolume PriorityClass PriorityLevelConfiguration RuntimeClass StorageClass ValidatingAdmissionPolicy \
    ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration";

/// Why `manifest`, which is one of `all`, is not an object to keep in a cluster.
pub fn left_out(manifest: &Manifest, all: &[Manifest]) -> Option<String> {
    let metadata = &manifest.value()["metadata"];
    if let Some(hook) = metadata["annotations"]["helm.sh/hook"].as_str().filter(|_| !manifest.is_definition()) {
        return Some(format!("it is a Helm hook ({hook}); to install it like any other, remove its helm.sh/hook"));
    }
    if manifest.is("", "ConfigMap") && manifest.name() == "kube-root-ca.crt" {
        return Some("each cluster makes its own".into());
    }
    let mut controllers = metadata["ownerReferences"].as_array()?.iter().filter(|owner| owner["controller"] == true);
    let owner =
        controllers.find_map(|owner| all.iter().find(|it| owner["kind"] == it.kind() && owner["name"] == it.name()));
    owner.map(|owner| format!("it is made for {owner}"))
}

/// `manifest` in `namespace`, if it can have one and states none, and without the owners that it had in another cluster.
pub fn placed(manifest: &Manifest, all: &[Manifest], namespace: Option<&str>) -> Manifest {
    let (mut value, group) = (manifest.value().clone(), manifest.group_version().0);
    let is_cluster_wide = match all.iter().find(|other| other.defines(manifest)) {
        Some(definition) => definition.value()["spec"]["scope"] == "Cluster",
        None => {
            (group.is_empty() || group.ends_with(".k8s.io"))
                && CLUSTER_KINDS.split(' ').any(|kind| kind == manifest.kind())
        }
    };
    if let Some(namespace) = namespace.filter(|_| !is_cluster_wide && manifest.stated_namespace().is_none()) {
        value["metadata"]["namespace"] = namespace.into();
    }
    value["metadata"].as_object_mut().map(|metadata| metadata.remove("ownerReferences"));
    value.sort_all_objects();
    value.try_into().expect("the namespace is a checked name")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_and_generated_objects_are_left_out_and_the_rest_get_the_namespace() {
        let text = "
{apiVersion: v1, kind: Pod, metadata: {name: test, annotations: {helm.sh/hook: test}}}\n---
{apiVersion: batch/v1, kind: Job, metadata: {name: wipe, annotations: {helm.sh/hook: pre-delete}}}\n---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: a}}\n---
{apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: a-1, ownerReferences: [{kind: Deployment, name: a, controller: true}]}}\n---
{apiVersion: v1, kind: Secret, metadata: {name: b, namespace: own}}\n---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: c}}";
        let all = hibernal_bundle::parse_manifests_from(text.as_bytes(), "text".as_ref()).unwrap();
        let kept =
            all.iter().filter(|it| left_out(it, &all).is_none()).map(|it| placed(it, &all, Some("n")).to_string());
        assert_eq!(Vec::from_iter(kept), ["Deployment n/a", "Secret own/b", "ClusterRole c"]);
    }
}
