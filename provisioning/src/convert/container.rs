//! What becomes of each field of the container that the module replaces.

use serde_json::{Value, json};

use super::operator::Operator;
use super::pod::SANDBOXED;
use super::{fields, items, push, text};

pub const NO_IMAGE: &str = "the module takes the place of the image, with its files, variables and ENTRYPOINT";
pub const NO_SIGNAL: &str = "an operator is stopped at once, with no signal, and restarted when it ends";
/// Programs that start another. The module is the operator itself.
const LAUNCHERS: [&str; 10] =
    ["sh", "ash", "bash", "dash", "busybox", "env", "tini", "dumb-init", "go-runner", "catatonit"];

pub fn read(operator: &mut Operator, container: &Value) {
    operator.container = container.clone();
    let program = text(&container["command"][0]).rsplit('/').next().unwrap_or_default();
    if LAUNCHERS.contains(&program) || program.ends_with(".sh") {
        operator
            .refuse("command", &format!("there is no {program} to start it; give the operator's own command and args"));
    }
    for argument in items(&container["command"]).skip(1).chain(items(&container["args"])) {
        push(&mut operator.spec["args"], argument.clone());
    }
    for (field, value) in fields(container) {
        match field {
            "name" | "command" | "args" => {}
            "env" | "envFrom" => operator.spec[field] = value.clone(),
            // Where Go takes its working directory from.
            "workingDir" => push(&mut operator.spec["env"], json!({"name": "PWD", "value": value})),
            "ports" if items(value).any(|port| port["hostPort"].as_u64() > Some(0)) => {
                operator.refuse("ports.hostPort", "an operator is reached through a Service");
            }
            "ports" => {}
            "resources" => read_resources(operator, value),
            "volumeMounts" => items(value).for_each(|mount| read_mount(operator, mount)),
            "readinessProbe" => read_probe(operator, value),
            "livenessProbe" | "startupProbe" => {
                operator.leave_out(field, "only readiness is probed, and an operator that hangs is not restarted")
            }
            "image" | "imagePullPolicy" => operator.leave_out(field, NO_IMAGE),
            "securityContext" if value["privileged"] == true => {
                operator.refuse("securityContext.privileged", "an operator has no access to the node")
            }
            "securityContext" => operator.leave_out("the container's securityContext", SANDBOXED),
            "lifecycle" if value["postStart"].is_object() => {
                operator.refuse("lifecycle.postStart", "an operator has no hooks")
            }
            "lifecycle" => operator.leave_out(field, NO_SIGNAL),
            "terminationMessagePath" | "terminationMessagePolicy" | "stdin" | "stdinOnce" | "tty" => {
                operator.leave_out(field, "its output goes to its log, and the last lines to its status");
            }
            "resizePolicy" => operator.leave_out(field, "a new memory limit restarts it, and a new CPU limit does not"),
            _ => operator.refuse(field, "an operator has no such setting"),
        }
    }
    if operator.spec["resources"]["limits"]["memory"].is_null() {
        operator
            .notes
            .push("it has no memory limit, and gets 256Mi or its request; set resources.limits.memory for more".into());
    }
}

/// The number of a port that is given by number or by name.
pub fn port_number(container: &Value, port: &Value) -> Option<u64> {
    let named = || items(&container["ports"]).find(|declared| declared["name"] == *port)?["containerPort"].as_u64();
    port.as_u64().or_else(named)
}

fn read_resources(operator: &mut Operator, resources: &Value) {
    for (kind, amounts) in fields(resources) {
        if kind == "claims" {
            operator.refuse("resources.claims", "an operator has no devices");
        }
        for (name, amount) in fields(amounts) {
            match name {
                // To Kubernetes a limit of zero is none.
                _ if kind == "limits" && (amount == 0 || amount == "0") => {}
                "memory" | "cpu" | "ephemeral-storage" => operator.spec["resources"][kind][name] = amount.clone(),
                _ => operator.refuse(
                    &format!("resources.{kind}.{name}"),
                    "an operator has only memory, cpu and ephemeral-storage",
                ),
            }
        }
    }
}

fn read_mount(operator: &mut Operator, mount: &Value) {
    let mut kept = json!({});
    for (field, value) in fields(mount) {
        match field {
            "name" | "mountPath" | "subPath" | "readOnly" => kept[field] = value.clone(),
            "mountPropagation" if value == "None" => {}
            "recursiveReadOnly" => {}
            _ => operator.refuse(&format!("volumeMounts.{field}"), "an operator's mounts have no such setting"),
        }
    }
    push(&mut operator.spec["volumeMounts"], kept);
}

fn read_probe(operator: &mut Operator, probe: &Value) {
    for (field, value) in fields(probe) {
        let mut value = value.clone();
        match field {
            "exec" | "grpc" => {
                return operator
                    .refuse(&format!("readinessProbe.{field}"), "only httpGet and tcpSocket can be checked");
            }
            "terminationGracePeriodSeconds" => continue,
            "httpGet" | "tcpSocket" => {
                let Some(number) = port_number(&operator.container, &value["port"]) else {
                    return operator.refuse("readinessProbe", &format!("the container has no port {}", value["port"]));
                };
                if !matches!(text(&value["host"]), "" | "localhost" | "127.0.0.1") {
                    return operator
                        .refuse("readinessProbe", "only the operator's own ports can be checked; leave host out");
                }
                (value["port"], value["host"]) = (number.into(), Value::Null);
            }
            _ => {}
        }
        operator.spec["readinessProbe"][field] = value;
    }
}
