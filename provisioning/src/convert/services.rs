//! Leads the Services that selected a Deployment's Pods to its operator.

use hibernal_api::SERVED_BY;
use hibernal_bundle::Manifest;
use serde_json::{Value, json};

use super::container::port_number;
use super::operator::Operator;
use super::{fields, items, pod, push, text};

/// Kinds that act on Pods: where each has its labels, and what the user should know.
const FOR_PODS: [(&str, &str, &str); 3] = [
    (
        "NetworkPolicy",
        "/spec/podSelector/matchLabels",
        "does not apply to it: spec.network does, and its Services admit any caller",
    ),
    ("PodDisruptionBudget", "/spec/selector/matchLabels", "has no effect on it"),
    ("PodMonitor", "/spec/selector/matchLabels", "will not find it; scrape its Service"),
];

fn selects(selector: &Value, labels: &Value) -> bool {
    selector
        .as_object()
        .is_some_and(|wanted| !wanted.is_empty() && wanted.iter().all(|(key, value)| labels[key] == *value))
}

/// `output` has what becomes of each of `objects`.
pub fn connect(operator: &mut Operator, objects: &[Manifest], output: &mut [Value]) {
    let neighbours: Vec<_> = objects.iter().enumerate().filter(|(_, object)| operator.is_beside(object)).collect();
    let neighbours = || neighbours.iter().copied();
    for (place, object) in neighbours() {
        let spec = &object.value()["spec"];
        let picks_it = |at: &str| object.value().pointer(at).is_some_and(|it| selects(it, &operator.pod_labels));
        if object.is("", "Service") && picks_it("/spec/selector") {
            let is_rival = |other: &Manifest| {
                pod::of(other).is_some_and(|pod| selects(&spec["selector"], &pod["metadata"]["labels"]))
            };
            match neighbours()
                .find(|(at, other)| *at != operator.place && other.group_version().0 == "apps" && is_rival(other))
            {
                Some((_, other)) => {
                    operator.refuse(&object.to_string(), &format!("it also selects {other}; narrow its selector"))
                }
                None => adopt(operator, object, &mut output[place]),
            }
        } else if let Some((.., effect)) = FOR_PODS.iter().find(|(kind, at, _)| object.kind() == *kind && picks_it(at))
        {
            operator.notes.push(format!("{object} {effect}"));
        } else if [&spec["scaleTargetRef"], &spec["targetRef"]]
            .iter()
            .any(|it| it["kind"] == "Deployment" && it["name"] == operator.name)
        {
            operator.notes.push(format!("{object} has no effect on it"));
        }
    }
    let is_taken = neighbours().any(|(_, object)| object.is("", "Service") && object.name() == operator.name);
    expose_metrics(operator, is_taken);
    if operator.spec["network"]["listen"].is_array() && objects.iter().any(|object| object.kind() == "ServiceMonitor") {
        operator.notes.push("a ServiceMonitor finds it only with serviceDiscoveryRole: EndpointSlice".into());
    }
}

fn adopt(operator: &mut Operator, service: &Manifest, output: &mut Value) {
    let spec = &service.value()["spec"];
    for port in items(&spec["ports"]) {
        let target = fields(port)
            .find(|(field, value)| *field == "targetPort" && *value != 0)
            .map_or(&port["port"], |(_, it)| it);
        let declares = |container: &Value| {
            items(&container["ports"]).any(|it| it["name"] == *target || it["containerPort"] == *target)
        };
        let is_sidecars = !declares(&operator.container) && operator.dropped.iter().any(declares);
        let Some(number) = port_number(&operator.container, target).filter(|_| !is_sidecars) else {
            operator.notes.push(format!(
                "the port {} of {service} leads nowhere: the operator has no port {target}",
                port["port"]
            ));
            continue;
        };
        if !matches!(text(&port["protocol"]), "" | "TCP") {
            return operator.refuse(&service.to_string(), "an operator has TCP only");
        }
        let mut listen = json!({"port": number, "service": service.name(), "servicePort": port["port"]});
        if !text(&port["name"]).is_empty() {
            listen["name"] = port["name"].clone();
        }
        let is_named_so =
            is_metrics(&port["name"]) || (service.name().contains("metrics") && items(&spec["ports"]).count() == 1);
        if is_named_so || metrics_ports(&operator.container).any(|(_, it)| it == number) {
            listen["metrics"] = true.into();
        }
        push(&mut operator.spec["network"]["listen"], listen);
    }
    output["metadata"]["annotations"][SERVED_BY] = operator.name.as_str().into();
    let is_headless = spec["clusterIP"] == "None";
    if is_headless {
        operator.notes.push(format!("{service} is no longer headless, since the host chooses the ports behind it"));
    }
    if let Some(spec) = output["spec"].as_object_mut() {
        spec.retain(|field, _| field != "selector" && !(is_headless && field.starts_with("clusterIP")));
    }
}

fn is_metrics(name: &Value) -> bool {
    text(name).contains("metrics")
}

fn metrics_ports(container: &Value) -> impl Iterator<Item = (&Value, u64)> {
    items(&container["ports"])
        .filter(|port| is_metrics(&port["name"]))
        .filter_map(|port| Some((&port["name"], port["containerPort"].as_u64()?)))
}

/// A Pod can be scraped without a Service, and an operator cannot.
fn expose_metrics(operator: &mut Operator, name_is_taken: bool) {
    let container = operator.container.clone();
    for (name, number) in metrics_ports(&container) {
        let network = &mut operator.spec["network"];
        if items(&network["listen"]).all(|listen| listen["port"] != number) {
            let service = format!("{}{}", operator.name.replace('.', "-"), if name_is_taken { "-metrics" } else { "" });
            push(&mut network["listen"], json!({"port": number, "name": name, "metrics": true}));
            operator
                .notes
                .push(format!("its port {number} is scraped through the Service {service}, which the host makes"));
            network["serviceName"] = service.into();
        }
    }
}
