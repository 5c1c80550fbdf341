//! Checks `spec.network.listen`, and fills in its defaults.

use hibernal_api::{Failure, ListenPort, WasmOperatorSpec};
use hibernal_base::name::is_label;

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
    pub(crate) services: Vec<Service>,
    /// The guest speaks TLS itself, with the host's certificate.
    pub(crate) mounts_certificate: bool,
}

impl Exposure {
    /// Whether callers of `port` are shown the host's certificate.
    pub(crate) fn is_certified(&self, port: &Port) -> bool {
        port.tls || self.mounts_certificate
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = &Port> {
        self.services.iter().flat_map(|service| &service.ports)
    }

    /// What the operator that is called `name` exposes, if anything.
    pub fn of(name: &str, spec: &WasmOperatorSpec) -> Result<Option<Self>, Failure> {
        let Some(network) = spec.network.as_ref().filter(|network| !network.listen.is_empty()) else { return Ok(None) };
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
            let port = port(given, &services[at])
                .map_err(|cause| Failure::invalid_spec(format!("spec.network.listen[{index}]: {cause}")))?;
            services[at].ports.push(port);
        }
        let mounts_certificate = spec.volumes.iter().any(|volume| volume.serving_certificate.is_some());
        Ok(Some(Self { services, mounts_certificate }))
    }

    /// The environment variable that the Go helper reads.
    pub fn variable(&self) -> (String, String) {
        let ports: Vec<_> =
            self.ports().map(|port| format!("{}{}", port.inner, if port.tls { "/tls" } else { "" })).collect();
        (LISTEN_VARIABLE.into(), ports.join(","))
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

    fn plan(name: &str, network: Value) -> Result<Exposure, Failure> {
        Exposure::of(name, &serde_json::from_value(json!({"module": {}, "network": network})).unwrap())
            .map(Option::unwrap)
    }

    #[test]
    fn ports_and_the_service_have_defaults() {
        let plan = plan("app", json!({"listen": [{"port": 8080}, {"port": 9443, "servicePort": 443, "tls": true}]}));
        let mut plan = plan.unwrap();
        assert_eq!(plan.variable().1, "8080,9443/tls");
        let Service { name: service, ports, .. } = plan.services.remove(0);
        assert_eq!((&*service, &*ports[0].name, ports[0].outer, &*ports[1].name), ("app", "tcp-8080", 8080, "tcp-443"));
    }

    #[test]
    fn ports_are_grouped_by_the_services_that_they_name() {
        let listen = json!([{"port": 1, "service": "a"}, {"port": 1}, {"port": 2, "service": "a", "name": "b"}]);
        let services = plan("app", json!({"listen": listen})).unwrap().services;
        let shape: Vec<_> =
            services.iter().map(|it| (&*it.name, it.is_given, &*it.ports[0].name, it.ports.len())).collect();
        assert_eq!(shape, [("a", true, "", 2), ("app", false, "tcp-1", 1)]);
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (name, network, said) in [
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
