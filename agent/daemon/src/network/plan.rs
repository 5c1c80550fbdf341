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
}

/// A Service, which has at least one port.
#[derive(Clone, Debug, PartialEq)]
pub struct Exposure {
    pub service: String,
    pub ports: Vec<Port>,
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

        let mut ports = Vec::new();
        for (index, given) in network.listen.iter().enumerate() {
            ports.push(port(given, &ports).map_err(|cause| invalid("listen", index, cause))?);
        }
        let service = network.service_name.as_deref().unwrap_or(name);
        if !is_label(service) || !service.starts_with(|first: char| first.is_ascii_lowercase()) {
            return Err(Failure::invalid_spec(format!(
                "{service:?} cannot name a Service; set spec.network.serviceName to at most 63 lower-case letters, \
                 digits and '-', starting with a letter"
            )));
        }
        Ok(Self { rules, exposure: Some(Exposure { service: service.into(), ports }) })
    }

    /// The environment variable that the Go helper reads.
    pub fn variable(&self) -> Option<(String, String)> {
        let ports = self.exposure.as_ref()?.ports.iter();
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

fn port(given: &ListenPort, earlier: &[Port]) -> Result<Port, String> {
    let outer = given.service_port.unwrap_or(given.port);
    let name = given.name.clone().unwrap_or_else(|| format!("tcp-{outer}"));
    if !is_label(&name) {
        return Err(format!("{name:?} is not a name of lower-case letters, digits and '-'"));
    }
    if earlier.iter().any(|other| other.inner == given.port || other.outer == outer || other.name == name) {
        return Err("an earlier entry has the same port, servicePort or name".into());
    }
    Ok(Port { name, inner: given.port, outer, tls: given.tls })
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
        let Exposure { service, ports } = plan.exposure.unwrap();
        assert_eq!((&*service, &*ports[0].name, ports[0].outer, &*ports[1].name), ("app", "tcp-8080", 8080, "tcp-443"));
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
            ("a.b", json!({"listen": [{"port": 1}]}), "set spec.network.serviceName"),
            ("a", json!({"listen": [{"port": 1}], "serviceName": "../x"}), "cannot name a Service"),
        ] {
            let message = plan(name, network).err().unwrap().message;
            assert!(message.contains(said), "{message}");
        }
    }
}
