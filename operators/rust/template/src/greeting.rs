//! The Greeting resource, and what should follow from one. Keep it in step with `deploy/crd.yaml`.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use kube::{CustomResource, Resource, ResourceExt};
use serde::{Deserialize, Serialize};

pub const OPERATOR: &str = "my-operator";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "my-operator.example.com", version = "v1", kind = "Greeting", namespaced)]
#[kube(status = "GreetingStatus", schema = "disabled")]
pub struct GreetingSpec {
    /// Whom to greet.
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GreetingStatus {
    pub message: String,
    pub observed_generation: Option<i64>,
}

impl Greeting {
    fn message(&self) -> String {
        format!("Hello, {}!", self.spec.name)
    }

    /// The ConfigMap that should exist. Kubernetes deletes it with its owner.
    pub fn config_map(&self) -> ConfigMap {
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(format!("greeting-{}", self.name_any())),
                namespace: self.namespace(),
                labels: Some([(MANAGED_BY.into(), OPERATOR.into())].into()),
                owner_references: self.controller_owner_ref(&()).map(|owner| vec![owner]),
                ..Default::default()
            },
            data: Some([("message".into(), self.message())].into()),
            ..Default::default()
        }
    }

    /// The status to report once the ConfigMap exists.
    pub fn new_status(&self) -> GreetingStatus {
        GreetingStatus { message: self.message(), observed_generation: self.metadata.generation }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_map_greets_and_belongs_to_its_greeting() {
        let mut greeting = Greeting::new("first", GreetingSpec { name: "world".into() });
        greeting.metadata.uid = Some("1234".into());

        let config_map = greeting.config_map();
        assert_eq!(config_map.name_any(), "greeting-first");
        assert_eq!(config_map.owner_references()[0].uid, "1234");
        assert_eq!(config_map.data.unwrap()["message"], "Hello, world!");
    }
}
