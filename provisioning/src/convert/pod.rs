//! What becomes of each field of a Pod's spec. A field is carried over, left out with a reason, or refused.

use hibernal_bundle::Manifest;
use serde_json::{Value, json};

use super::operator::Operator;
use super::{container, fields, items, push, text};

pub const SANDBOXED: &str = "the sandbox confines it more tightly";
const PLACED: &str = "Hibernal places operators by nodeSelector alone";
/// A module runs on any system and processor.
const PLATFORM_LABELS: [&str; 4] =
    ["kubernetes.io/os", "kubernetes.io/arch", "beta.kubernetes.io/os", "beta.kubernetes.io/arch"];

/// The metadata and spec of the Pods that an object makes.
pub fn of(object: &Manifest) -> Option<&Value> {
    let templates = ["", "/spec/template", "/spec/jobTemplate/spec/template"].map(|at| object.value().pointer(at));
    let is_built_in = matches!(object.group_version().0, "" | "apps" | "batch");
    templates.into_iter().flatten().find(|template| is_built_in && template["spec"]["containers"].is_array())
}

pub fn read(operator: &mut Operator, pod: &Value, drop_containers: &[String]) {
    read_containers(operator, pod, drop_containers);
    for (field, value) in fields(pod) {
        match field {
            "containers" | "initContainers" => {}
            // The newer field comes second, and wins.
            "serviceAccount" | "serviceAccountName" => operator.spec["serviceAccountName"] = value.clone(),
            "automountServiceAccountToken" if value == true => {}
            "automountServiceAccountToken" => {
                operator.leave_out(field, "an operator always acts as its ServiceAccount, and is never shown the token")
            }
            "volumes" => items(value).for_each(|volume| read_volume(operator, volume)),
            "nodeSelector" => {
                for (label, wanted) in value.as_object().into_iter().flatten() {
                    match PLATFORM_LABELS.contains(&label.as_str()) {
                        true => operator.leave_out(&format!("nodeSelector {label}"), "a module runs on any platform"),
                        false => operator.spec["nodeSelector"][label] = wanted.clone(),
                    }
                }
            }
            "affinity" if binds_to_nodes(value) => {
                operator.refuse(field, "a required affinity cannot be kept; use nodeSelector")
            }
            "affinity" | "tolerations" | "topologySpreadConstraints" | "schedulerName" => {
                operator.leave_out(field, PLACED)
            }
            "priorityClassName" | "priority" | "preemptionPolicy" => {
                operator.leave_out(field, "set spec.priority for who keeps memory longest")
            }
            "securityContext" | "hostUsers" | "runtimeClassName" | "shareProcessNamespace" => {
                operator.leave_out(field, SANDBOXED)
            }
            "imagePullSecrets" | "os" => operator.leave_out(field, container::NO_IMAGE),
            "terminationGracePeriodSeconds" | "restartPolicy" => operator.leave_out(field, container::NO_SIGNAL),
            "dnsPolicy" if value != "None" => operator.leave_out(field, "the host resolves Services and outside names"),
            "dnsConfig" if fields(value).all(|(key, _)| key == "options") => {
                operator.leave_out(field, "the host resolves Services and outside names")
            }
            "enableServiceLinks" => operator.leave_out(field, "no variables are set for Services"),
            "hostname" => push(&mut operator.spec["env"], json!({"name": "HOSTNAME", "value": value})),
            "hostNetwork" | "hostPID" | "hostIPC" if value == false => {}
            "hostNetwork" | "hostPID" | "hostIPC" => {
                operator.refuse(field, "an operator cannot share the node's namespaces")
            }
            _ => operator.refuse(field, "an operator has no such setting"),
        }
    }
}

fn read_containers(operator: &mut Operator, pod: &Value, drop_containers: &[String]) {
    let is_dropped = |container: &&Value| drop_containers.iter().any(|name| container["name"] == **name);
    for dropped in items(&pod["initContainers"]).chain(items(&pod["containers"])).filter(is_dropped) {
        operator.leave_out(&format!("the container {}", text(&dropped["name"])), "--drop-container names it");
        operator.dropped.push(dropped.clone());
    }
    for init in items(&pod["initContainers"]).filter(|container| !is_dropped(container)) {
        let advice =
            format!("an operator is one program; if it can do without, add --drop-container {}", text(&init["name"]));
        operator.refuse("initContainers", &advice);
    }
    match items(&pod["containers"]).filter(|container| !is_dropped(container)).collect::<Vec<_>>()[..] {
        [only] => container::read(operator, only),
        [] => operator.refuse("containers", "there is none for the module to replace"),
        ref several => {
            let names = several.iter().map(|container| text(&container["name"])).collect::<Vec<_>>().join(", ");
            let advice = format!(
                "an operator is one program, and these are {names}; if it can do without a sidecar, add --drop-container NAME"
            );
            operator.refuse("containers", &advice);
        }
    }
}

fn read_volume(operator: &mut Operator, volume: &Value) {
    let field = format!("the volume {}", text(&volume["name"]));
    if items(&operator.container["volumeMounts"]).all(|mount| mount["name"] != volume["name"]) {
        return operator.leave_out(&field, "the operator does not mount it");
    }
    let kinds = |of: &Value| {
        Vec::from_iter(
            of.as_object()
                .into_iter()
                .flatten()
                .filter(|(key, it)| *key != "name" && !it.is_null())
                .map(|(key, _)| key.clone()),
        )
    };
    let (own, projected) = (kinds(volume), items(&volume["projected"]["sources"]).flat_map(kinds));
    let known = ["configMap", "secret", "emptyDir", "downwardAPI", "projected", "serviceAccountToken"];
    if let Some(kind) = own.iter().cloned().chain(projected).find(|kind| !known.contains(&kind.as_str())) {
        return operator.refuse(
            &field,
            &format!("an operator has no {kind}; its files are ConfigMaps, Secrets and folders in memory"),
        );
    }
    // Kubernetes takes a volume with no source for an emptyDir.
    let volume = if own.is_empty() { json!({"name": volume["name"], "emptyDir": {}}) } else { volume.clone() };
    if volume["emptyDir"].is_object() && volume["emptyDir"]["sizeLimit"].is_null() {
        operator.notes.push(format!(
            "{field} is kept in memory; resources.limits.ephemeral-storage sets its quota, 16Mi by default"
        ));
    }
    push(&mut operator.spec["volumes"], volume);
}

/// Whether an affinity rules out nodes for anything but their platform, or than keeping replicas apart.
fn binds_to_nodes(affinity: &Value) -> bool {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let terms = items(&affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]);
    let mut conditions = terms.flat_map(|term| items(&term["matchExpressions"]).chain(items(&term["matchFields"])));
    conditions.any(|condition| !PLATFORM_LABELS.contains(&text(&condition["key"])))
        || items(&affinity["podAffinity"][REQUIRED]).count() > 0
}
