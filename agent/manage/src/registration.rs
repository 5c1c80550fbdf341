//! Keeps the API registered with the API server: an APIService, a Service without a selector, and its
//! endpoints. Objects are read first and written only if they differ, so an idle device writes nothing.

use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use hibernal_api::manage::{API_SERVICE_PATH, GROUP, VERSION};
use hibernal_api::{endpoint_slice, endpoints, includes, items};
use hibernal_cluster::{View, own_addresses};
use http::{Method, Request};
use kube::Client;
use serde_json::{Value, json};

use crate::Error;

const NAMESPACE: &str = "kube-system";
const SERVICE: &str = "hibernal-manage";
const SERVICE_PATH: &str = "/api/v1/namespaces/kube-system/services/hibernal-manage";
const SLICE_PATH: &str = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/hibernal-manage";
const ENDPOINTS_PATH: &str = "/api/v1/namespaces/kube-system/endpoints/hibernal-manage";
/// On the APIService: the node whose daemon serves it.
const NODE_ANNOTATION: &str = "hibernal.dev/node";

/// The name that the API server expects in this server's certificate.
pub(crate) fn dns_name() -> String {
    format!("{SERVICE}.{NAMESPACE}.svc")
}

/// Whether Kubernetes accepts `address` in an EndpointSlice.
pub(crate) fn is_routable(address: IpAddr) -> bool {
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}

/// One node's claim on the API.
#[derive(Clone)]
pub(crate) struct Registration {
    pub(crate) client: Client,
    pub(crate) node: String,
}

impl Registration {
    /// Points the API at `listening`, and returns the address that it gave the API server.
    pub(crate) async fn ensure(
        &self,
        view: &View,
        listening: SocketAddr,
        certificate_pem: &str,
    ) -> Result<SocketAddr, Error> {
        let api_service = self.get(API_SERVICE_PATH).await?;
        let able = view.members.iter().filter(|member| member.available && member.info.manages);
        let able: Vec<_> = able.map(|member| member.name.as_str()).collect();
        let holder = api_service.as_ref().and_then(|found| Some((serving_node(found)?, is_available(found))));
        if let Some(node) = server_among(&able, holder, &self.node).filter(|node| *node != self.node) {
            return Err(Error::ServedElsewhere(node.to_owned()));
        }
        let address = match listening.ip() {
            any if any.is_unspecified() => SocketAddr::new(self.node_address(any).await?, listening.port()),
            _ => listening,
        };

        self.reconcile(SERVICE_PATH, self.get(SERVICE_PATH).await?, service()).await?;
        let (mut slice, wanted) = (self.get(SLICE_PATH).await?, endpoint_slice(SERVICE, address.ip(), &ports(address)));
        if slice.take_if(|slice| slice["addressType"] != wanted["addressType"]).is_some() {
            // The address family of a slice cannot be changed.
            self.send(Method::DELETE, SLICE_PATH, None).await?;
        }
        self.reconcile(SLICE_PATH, slice, wanted).await?;
        match self.get(ENDPOINTS_PATH).await {
            // The roles of earlier installations lack this right, and only an old API server needs it.
            Err(Error::Kubernetes { source, .. }) if matches!(&*source, kube::Error::Api(it) if it.code == 403) => {}
            found => self.reconcile(ENDPOINTS_PATH, found?, endpoints(SERVICE, address.ip(), &ports(address))).await?,
        }
        self.reconcile(API_SERVICE_PATH, api_service, self.api_service(certificate_pem)).await?;
        Ok(address)
    }

    /// Removes this node's registration. One left without a server behind it would make kubectl print
    /// discovery errors, and would stall the deletion of every namespace. The API server deletes the Endpoints with the Service.
    pub(crate) async fn withdraw(&self) -> Result<(), Error> {
        if self.get(API_SERVICE_PATH).await?.as_ref().and_then(serving_node) == Some(&self.node) {
            for path in [API_SERVICE_PATH, SLICE_PATH, SERVICE_PATH] {
                self.send(Method::DELETE, path, None).await?;
            }
        }
        Ok(())
    }

    async fn node_address(&self, any: IpAddr) -> Result<IpAddr, Error> {
        let failed = |source| Error::Kubernetes { request: "looking for this node's address".into(), source };
        let mut own = own_addresses(&self.client, &self.node).await.map_err(Box::new).map_err(failed)?.into_iter();
        own.find(|address| is_routable(*address) && (address.is_ipv4() || any.is_ipv6()))
            .ok_or_else(|| Error::NoAddress(self.node.clone()))
    }

    async fn reconcile(&self, path: &str, found: Option<Value>, wanted: Value) -> Result<(), Error> {
        if !found.is_some_and(|found| includes(&found, &wanted)) {
            self.send(Method::PATCH, &format!("{path}?fieldManager=hibernald&force=true"), Some(wanted)).await?;
        }
        Ok(())
    }

    /// The object at `path`, or `None` if there is none.
    pub(crate) async fn get(&self, path: &str) -> Result<Option<Value>, Error> {
        self.send(Method::GET, path, None).await
    }

    async fn send(&self, method: Method, path: &str, applied: Option<Value>) -> Result<Option<Value>, Error> {
        let failed = |source| Error::Kubernetes { request: format!("{method} {path}"), source: Box::new(source) };
        let mut request = Request::builder().method(&method).uri(path);
        if applied.is_some() {
            request = request.header(http::header::CONTENT_TYPE, "application/apply-patch+yaml");
        }
        let body = applied.map(|object| object.to_string().into_bytes()).unwrap_or_default();
        let request = request.body(body).map_err(|error| failed(kube::Error::HttpError(error)))?;
        match self.client.request(request).await {
            Ok(object) => Ok(Some(object)),
            Err(kube::Error::Api(status)) if status.code == 404 && method != Method::PATCH => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    fn api_service(&self, certificate_pem: &str) -> Value {
        json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": format!("{VERSION}.{GROUP}"), "annotations": {NODE_ANNOTATION: self.node}},
            "spec": {
                "group": GROUP,
                "version": VERSION,
                // Below that of custom resources, so that theirs win where a short name is ambiguous.
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": {"namespace": NAMESPACE, "name": SERVICE, "port": 443},
                "caBundle": base64::engine::general_purpose::STANDARD.encode(certificate_pem),
            },
        })
    }
}

/// Which of the `able` nodes should serve. `holder` is the registered one, and whether the API server reaches it.
/// Only one node may step in, or their writes to the objects would mix.
fn server_among<'a>(able: &[&'a str], holder: Option<(&'a str, bool)>, me: &str) -> Option<&'a str> {
    match holder {
        Some((node, reached)) if node == me || (reached && able.contains(&node)) => Some(node),
        _ => able.iter().copied().find(|node| holder.is_none_or(|(holder, _)| holder != *node)),
    }
}

fn service() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": SERVICE, "namespace": NAMESPACE},
        "spec": {"ports": [{"name": "https", "port": 443, "protocol": "TCP"}]},
    })
}

fn ports(address: SocketAddr) -> Value {
    json!([{"name": "https", "port": address.port(), "protocol": "TCP"}])
}

fn serving_node(api_service: &Value) -> Option<&str> {
    api_service["metadata"]["annotations"][NODE_ANNOTATION].as_str()
}

fn is_available(api_service: &Value) -> bool {
    items(&api_service["status"]["conditions"]).any(|found| found["type"] == "Available" && found["status"] == "True")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_difference_but_an_added_endpoint_is() {
        let slice = |port| endpoint_slice(SERVICE, [192, 0, 2, 1].into(), &ports(([192, 0, 2, 1], port).into()));
        let wanted = slice(7443);
        let mut found = wanted.clone();
        found["metadata"]["resourceVersion"] = "7".into();
        found["endpoints"][0]["conditions"]["serving"] = true.into();
        assert!(includes(&found, &wanted));
        found["endpoints"].as_array_mut().unwrap().push(json!({"addresses": ["192.0.2.9"]}));
        assert!(!includes(&found, &wanted));
        assert!(!includes(&slice(7444), &wanted));
    }

    #[test]
    fn the_first_able_node_steps_in_for_one_that_is_gone_or_out_of_reach() {
        let server = |holder| server_among(&["a", "b", "c"], holder, "c");
        let holders = [None, Some(("b", true)), Some(("gone", true)), Some(("a", false)), Some(("c", false))];
        assert_eq!(holders.map(server), ["a", "b", "a", "b", "c"].map(Some));
    }

    #[test]
    fn addresses_that_kubernetes_refuses_are_not_routable() {
        for address in ["127.0.0.1", "::1", "169.254.1.1", "fe80::1", "0.0.0.0", "224.0.0.1"] {
            assert!(!is_routable(address.parse().unwrap()), "{address}");
        }
        assert!(is_routable("192.0.2.1".parse().unwrap()) && is_routable("fd00::1".parse().unwrap()));
    }
}
