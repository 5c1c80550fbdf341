//! Checks `spec.network`, and fills in its defaults.

use hibernal_api::{EgressRule, ListenPort, WasmOperatorSpec};
use hibernal_net::Rule;

use crate::failure::Failure;
use crate::launch::check_name;

/// Tells a guest which of its ports are exposed, as in `8080,9443/tls`.
const LISTEN_VARIABLE: &str = "HIBERNAL_LISTEN";

/// One exposed port.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    /// In the guest's network.
    pub inner: u16,
    /// Of the Service.
    pub outer: u16,
    pub tls: bool,
    pub metrics: bool,
}

/// A Service, which has at least one port.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    /// The user makes it, and the host only its EndpointSlice.
    pub is_given: bool,
    pub ports: Vec<Port>,
}

/// The Services that lead to an operator. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct Exposure {
    pub services: Vec<Service>,
    /// The guest speaks TLS itself, with the host's certificate.
    pub mounts_certificate: bool,
}

impl Exposure {
    /// Whether callers of `port` are shown the host's certificate.
    pub fn is_certified(&self, port: &Port) -> bool {
        port.tls || self.mounts_certificate
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.services.iter().flat_map(|service| &service.ports)
    }
}

#[derive(Default)]
pub struct Plan {
    pub rules: Box<[Rule]>,
    pub exposure: Option<Exposure>,
}

impl Plan {
    /// The plan of the operator that is called `name`.
    pub fn of(name: &str, spec: &WasmOperatorSpec) -> Result<Self, Failure> {
        let Some(network) = &spec.network else { return Ok(Self::default()) };
        let invalid = |list: &str, index: usize, cause: String| {
            Failure::invalid_spec(format!("spec.network.{list}[{index}]: {cause}"))
        };
        let rules = network.egress.iter().enumerate();
        let rules = rules.map(|(index, given)| rule(given).map_err(|cause| invalid("egress", index, cause)));
        let rules = rules.collect::<Result<_, _>>()?;
        if network.listen.is_empty() {
            return Ok(Self { rules, exposure: None });
        }

        let mut services = Vec::<Service>::new();
        for (index, given) in network.listen.iter().enumerate() {
            let is_given = given.service.is_some();
            let name = given.service.as_deref().or(network.service_name.as_deref()).unwrap_or(name);
            if !is_label(name) || !(is_given || name.starts_with(|first: char| first.is_ascii_lowercase())) {
                let field = if is_given { format!("listen[{index}].service") } else { "serviceName".into() };
                return Err(Failure::invalid_spec(format!(
                    "{name:?} cannot name a Service; set spec.network.{field} to at most 63 lower-case letters, \
                     digits and '-', starting with a letter"
                )));
            }
            let at = services.iter().position(|service| service.name == name).unwrap_or_else(|| {
                services.push(Service { name: name.into(), is_given, ports: Vec::new() });
                services.len() - 1
            });
            let port = port(given, &services[at]).map_err(|cause| invalid("listen", index, cause))?;
            services[at].ports.push(port);
        }
        let mounts_certificate = spec.volumes.iter().any(|volume| volume.serving_certificate.is_some());
        Ok(Self { rules, exposure: Some(Exposure { services, mounts_certificate }) })
    }

    /// The environment variable that the Go helper reads.
    pub fn variable(&self) -> Option<(String, String)> {
        let ports = self.exposure.as_ref()?.ports();
        let ports: Vec<_> = ports.map(|port| format!("{}{}", port.inner, if port.tls { "/tls" } else { "" })).collect();
        Some((LISTEN_VARIABLE.into(), ports.join(",")))
    }
}

fn is_label(text: &str) -> bool {
    text.len() <= 63 && !text.contains('.') && check_name("", text).is_ok()
}

fn rule(EgressRule { host, cidr, ports }: &EgressRule) -> Result<Rule, String> {
    match (host, cidr) {
        (Some(host), None) => Rule::host(host, ports)
            .ok_or_else(|| format!("{host:?} is not a host; write one like api.example.com or *.example.com")),
        (None, Some(cidr)) => {
            Rule::range(cidr, ports).ok_or_else(|| format!("{cidr:?} is not a range; write one like 10.0.0.0/8"))
        }
        _ => Err("give one of host and cidr".into()),
    }
}

fn port(given: &ListenPort, service: &Service) -> Result<Port, String> {
    if service.is_given != given.service.is_some() {
        return Err(format!("the Service {:?} cannot be both yours and the one that the host makes", service.name));
    }
    let outer = given.service_port.unwrap_or(given.port);
    let name =
        given.name.clone().unwrap_or_else(|| if service.is_given { String::new() } else { format!("tcp-{outer}") });
    if !(is_label(&name) || service.is_given && name.is_empty()) {
        return Err(format!("{name:?} is not a name of lower-case letters, digits and '-'"));
    }
    let repeats =
        |other: &Port| other.outer == outer || other.name == name || (other.inner == given.port && !service.is_given);
    if service.ports.iter().any(repeats) {
        return Err("an earlier entry has the same port, servicePort or name".into());
    }
    Ok(Port { name, inner: given.port, outer, tls: given.tls, metrics: given.metrics })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn plan(name: &str, network: Value) -> Result<Plan, Failure> {
        Plan::of(name, &serde_json::from_value(json!({"module": {}, "network": network})).unwrap())
    }

    #[test]
    fn ports_and_the_service_have_defaults() {
        let plan = plan("app", json!({"listen": [{"port": 8080}, {"port": 9443, "servicePort": 443, "tls": true}]}));
        let plan = plan.unwrap();
        assert_eq!(plan.variable().unwrap().1, "8080,9443/tls");
        let Service { name: service, ports, .. } = plan.exposure.unwrap().services.remove(0);
        assert_eq!((&*service, &*ports[0].name, ports[0].outer, &*ports[1].name), ("app", "tcp-8080", 8080, "tcp-443"));
    }

    #[test]
    fn ports_are_grouped_by_the_services_that_they_name() {
        let listen = json!([{"port": 1, "service": "a"}, {"port": 1}, {"port": 2, "service": "a", "name": "b"}]);
        let services = plan("app", json!({"listen": listen})).unwrap().exposure.unwrap().services;
        let shape: Vec<_> =
            services.iter().map(|it| (&*it.name, it.is_given, &*it.ports[0].name, it.ports.len())).collect();
        assert_eq!(shape, [("a", true, "", 2), ("app", false, "tcp-1", 1)]);
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (name, network, said) in [
            ("a", json!({"egress": [{"ports": [1]}]}), "egress[0]: give one of"),
            ("a", json!({"egress": [{"host": "a", "cidr": "::/0", "ports": [1]}]}), "egress[0]: give one of"),
            ("a", json!({"egress": [{"host": "https://a.com", "ports": [1]}]}), "is not a host"),
            ("a", json!({"egress": [{"cidr": "10.0.0.0/40", "ports": [1]}]}), "is not a range"),
            ("a", json!({"listen": [{"port": 1}, {"port": 2, "servicePort": 1}]}), "listen[1]: an earlier"),
            ("a", json!({"listen": [{"port": 1, "name": "Web"}]}), "listen[0]: \"Web\""),
            (
                "a",
                json!({"listen": [{"port": 1}, {"port": 2, "service": "a"}]}),
                "listen[1]: the Service \"a\" cannot be both",
            ),
            ("a.b", json!({"listen": [{"port": 1}]}), "set spec.network.serviceName"),
            ("a", json!({"listen": [{"port": 1}], "serviceName": "../x"}), "cannot name a Service"),
        ] {
            let message = plan(name, network).err().unwrap().message;
            assert!(message.contains(said), "{message}");
        }
    }
}
