//! Which of a bundle's resources its own webhooks are called for. There is no I/O here.

use hibernal_bundle::Manifest;
use serde_json::Value;

use crate::items;
use crate::order::Stage;

/// Whether `resource` must wait until the bundle's programs answer.
pub fn is_admitted(manifests: &[Manifest], resource: &Manifest) -> bool {
    !called(manifests, resource).is_empty()
}

/// The operators that answer for `resource`.
pub(crate) fn servers<'m>(manifests: &'m [Manifest], resource: &Manifest) -> Vec<&'m Manifest> {
    let called = called(manifests, resource);
    let serves = |operator: &Manifest, service: &Value| {
        let network = &operator.value()["spec"]["network"];
        let own = network["serviceName"].as_str().unwrap_or(operator.name());
        service["namespace"] == operator.namespace()
            && items(&network["listen"]).any(|port| service["name"] == port["service"].as_str().unwrap_or(own))
    };
    manifests.iter().filter(|it| it.is_operator() && called.iter().any(|service| serves(it, service))).collect()
}

/// The Services that admit, convert or serve `resource`.
fn called<'m>(manifests: &'m [Manifest], resource: &Manifest) -> Vec<&'m Value> {
    let (group, mut services) = (resource.group_version().0, Vec::new());
    if Stage::of(resource) != Stage::Resource {
        return services;
    }
    let definition = manifests.iter().find(|other| other.defines(resource)).map(|it| &it.value()["spec"]);
    services.extend(definition.map(|spec| &spec["conversion"]["webhook"]["clientConfig"]["service"]));
    let covers = |rule: &Value| {
        let is_meant =
            |name: &Value| name == "*" || name == "*/*" || definition.is_none_or(|it| *name == it["names"]["plural"]);
        items(&rule["apiGroups"]).any(|name| name == group || name == "*") && items(&rule["resources"]).any(is_meant)
    };
    for webhook in manifests.iter().filter(|other| Stage::of(other) == Stage::Webhook).map(Manifest::value) {
        let hooks = items(&webhook["webhooks"]).filter(|hook| items(&hook["rules"]).any(covers));
        services.extend(hooks.map(|hook| &hook["clientConfig"]["service"]));
        services.extend((webhook["spec"]["group"] == group).then_some(&webhook["spec"]["service"]));
    }
    services.retain(|service| service.is_object());
    services
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::order::tests::object;

    #[test]
    fn a_resource_waits_only_for_the_operator_that_admits_it() {
        let operator = |name| {
            let fields = json!({"metadata": {"name": name}, "spec": {"network": {"listen": [{"port": 1}]}}});
            object("hibernal.dev/v1alpha1", "WasmOperator", fields)
        };
        let service = json!({"service": {"name": "pumps", "namespace": "default"}});
        let hook = json!({"clientConfig": service, "rules": [{"apiGroups": ["a.test", ""], "resources": ["*"]}]});
        let hooks =
            object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", json!({"webhooks": [hook]}));
        let manifests = [operator("pumps"), operator("other"), hooks];
        assert_eq!(servers(&manifests, &object("a.test/v1", "Pump", json!({}))), [&manifests[0]]);
        assert!(!is_admitted(&manifests, &object("b.test/v1", "Valve", json!({}))));
        assert!(!is_admitted(&manifests, &object("v1", "ConfigMap", json!({}))), "the operator may need it to start");
    }
}
