//! Kubernetes objects as JSON, handled with an administrator's rights.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::core::TypeMeta;
use serde_json::{Value, json};

use crate::{ControlPlane, eventually};

impl ControlPlane {
    /// Applies `manifest` server-side and returns the stored object.
    pub async fn apply(&self, manifest: &Value) -> Result<Value> {
        let (api, name) = self.locate(manifest)?;
        let params = PatchParams::apply("hibernal-tests").force();
        let stored = api.patch(name, &params, &Patch::Apply(manifest)).await;
        Ok(serde_json::to_value(stored.with_context(|| format!("applying {} {name}", manifest["kind"]))?)?)
    }

    /// Reads the object that `manifest` names.
    pub async fn get(&self, manifest: &Value) -> Result<Value> {
        let (api, name) = self.locate(manifest)?;
        Ok(serde_json::to_value(api.get(name).await?)?)
    }

    /// Deletes the object that `manifest` names.
    pub async fn delete(&self, manifest: &Value) -> Result<()> {
        let (api, name) = self.locate(manifest)?;
        api.delete(name, &Default::default()).await?;
        Ok(())
    }

    /// Waits until the API server lists a custom resource, such as `/apis/hibernal.dev/v1alpha1/wasmoperators`.
    pub async fn serves(&self, path: &str) -> Result<()> {
        let list = async || {
            self.client().request_text(http::Request::get(format!("{path}?limit=1")).body(Vec::new())?).await?;
            Ok(())
        };
        eventually(path, list).await
    }

    /// Where a Service's port leads, found as kube-proxy finds it.
    pub async fn endpoint(&self, namespace: &str, name: &str, port: u16) -> Result<SocketAddr> {
        let named = |version, kind| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}});
        eventually(&format!("an endpoint of {name}"), async || {
            let service = self.get(&named("v1", "Service")).await?;
            let slice = self.get(&named("discovery.k8s.io/v1", "EndpointSlice")).await?;
            ensure!(slice["metadata"]["labels"]["kubernetes.io/service-name"] == name);
            let ports = |list: &Value| list.as_array().cloned().into_iter().flatten();
            let name_of = |port: &Value| port["name"].as_str().unwrap_or_default().to_owned();
            let outer = ports(&service["spec"]["ports"]).find(|it| it["port"] == port).context("no such port")?;
            let port = ports(&slice["ports"]).find(|it| name_of(it) == name_of(&outer)).context("no such endpoint")?;
            let address = slice["endpoints"][0]["addresses"][0].as_str().unwrap_or_default();
            Ok(format!("{address}:{}", port["port"]).parse()?)
        })
        .await
    }

    /// Makes a namespace with its `default` ServiceAccount.
    pub async fn namespace(&self, name: &str) -> Result<()> {
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await?;
        self.service_account(name, "default").await.map(drop)
    }

    /// Makes a ServiceAccount and returns its user name, for [`grant`](Self::grant).
    pub async fn service_account(&self, namespace: &str, name: &str) -> Result<String> {
        let metadata = json!({"name": name, "namespace": namespace});
        self.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await?;
        Ok(format!("system:serviceaccount:{namespace}:{name}"))
    }

    /// Lets `user` use `verbs` on a resource of an API `group`, in one namespace or in all, and waits until that holds.
    ///
    /// Returns the binding; [`delete`](Self::delete) it to withdraw the right.
    pub async fn grant(
        &self,
        user: &str,
        namespace: Option<&str>,
        group: &str,
        resource: &str,
        verbs: &[&str],
    ) -> Result<Value> {
        const RBAC: &str = "rbac.authorization.k8s.io/v1";
        let name = format!("grant-{:016x}", fastrand::u64(..));
        let rules = json!([{"apiGroups": [group], "resources": [resource], "verbs": verbs}]);
        self.apply(&json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}))
            .await?;
        let binding = json!({
            "apiVersion": RBAC,
            "kind": if namespace.is_some() { "RoleBinding" } else { "ClusterRoleBinding" },
            "metadata": {"name": name, "namespace": namespace},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": user}],
        });
        self.apply(&binding).await?;

        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review: SubjectAccessReview = serde_json::from_value(
            json!({"spec": {"user": user, "resourceAttributes": {
                "namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verbs.first(),
            }}}),
        )?;
        eventually("a new right to take effect", async || {
            let answer = Api::all(self.client()).create(&Default::default(), &review).await?;
            ensure!(answer.status.is_some_and(|status| status.allowed), "{user} is still refused");
            Ok(())
        })
        .await?;
        Ok(binding)
    }

    fn locate<'a>(&self, manifest: &'a Value) -> Result<(Api<DynamicObject>, &'a str)> {
        let types: TypeMeta = serde_json::from_value(manifest.clone())?;
        let resource = ApiResource::from_gvk(&GroupVersionKind::try_from(types)?);
        let api = match manifest["metadata"]["namespace"].as_str() {
            Some(namespace) => Api::namespaced_with(self.client(), namespace, &resource),
            None => Api::all_with(self.client(), &resource),
        };
        Ok((api, manifest["metadata"]["name"].as_str().context("the manifest has no metadata.name")?))
    }
}
