//! The Service and the endpoints that lead to an operator's host ports. They are written only if they differ.

use std::fmt::{Debug, Display};
use std::net::IpAddr;

use hibernal_api::{Failure, OperatorId, Reason, SERVED_BY, WasmOperator, cause, endpoint_slice, endpoints};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Endpoints, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{Api, DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Settings;
use crate::exposure::{self, Exposure, Port};

/// On the endpoints: the node whose ports they name.
const NODE_ANNOTATION: &str = "hibernal.dev/node";

/// A kind that is written here.
trait Kind: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned {}
impl Kind for Service {}
impl Kind for EndpointSlice {}
impl Kind for Endpoints {}

/// Where to open ports: at the chosen address, at the node's address, or at any other of this machine's.
pub async fn address(Settings { client, node, address: chosen, .. }: &Settings) -> Result<IpAddr, Failure> {
    let failed = |cause: &dyn Display| Failure::new(Reason::ListenFailed, format!("no address for its ports: {cause}"));
    let mut candidates = match *chosen {
        Some(chosen) => vec![chosen],
        None => hibernal_cluster::own_addresses(client, node).await.map_err(|error| failed(&cause(&error)))?,
    };
    if chosen.is_none() {
        let mut others = hibernal_net::destination::own_addresses().map_err(|error| failed(&error))?;
        others.sort_by_key(IpAddr::is_ipv6);
        candidates.extend(others);
    }
    // These are the addresses that Kubernetes accepts for an endpoint.
    let found = candidates.into_iter().find(|address| hibernal_net::destination::refusal(*address, &[], &[]).is_none());
    found
        .ok_or_else(|| failed(&"a Service cannot lead to loopback or link-local; give hibernald another --listen-addr"))
}

fn unless_foreign<K>(found: Result<Option<K>, Failure>) -> Result<Option<K>, Failure> {
    found.or_else(|failure| if failure.reason == Reason::ServiceConflict { Ok(None) } else { Err(failure) })
}

/// The objects as they are.
pub struct Found {
    service: Option<Service>,
    slice: Option<EndpointSlice>,
}

impl Found {
    pub fn host_port(&self, port: &Port) -> Option<u16> {
        let mut ports = self.slice.as_ref()?.ports.iter().flatten();
        ports.find(|found| found.name.as_deref().unwrap_or_default() == port.name)?.port?.try_into().ok()
    }
}

pub struct Publisher<'a> {
    pub settings: &'a Settings,
    pub operator: &'a OperatorId,
    pub service: &'a exposure::Service,
}

impl Publisher<'_> {
    pub fn failed(&self, cause: impl Display) -> Failure {
        Failure::new(Reason::ApiError, format!("cannot keep the Service {:?}: {cause}", self.service.name))
    }

    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.settings.client.clone(), &self.operator.namespace)
    }

    fn owns(&self, object: &impl Kind) -> bool {
        let mut owners = object.owner_references().iter();
        owners.any(|owner| owner.kind == WasmOperator::kind(&()) && owner.name == self.operator.name)
    }

    /// The Endpoints as they are, unless they are not for this daemon to write. The roles of earlier installations lack
    /// that right, and the slice serves all but an old API server.
    async fn own_endpoints(&self) -> Result<Option<Option<Endpoints>>, Failure> {
        match self.api::<Endpoints>().get_opt(&self.service.name).await {
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
            Err(error) => Err(self.failed(cause(&error))),
            Ok(found) => Ok(Some(found).filter(|found| found.iter().all(|found| self.owns(found)))),
        }
    }

    /// Reads the object. One that belongs to no operator of this name is never touched.
    async fn get<K: Kind>(&self) -> Result<Option<K>, Failure> {
        let name = &self.service.name;
        let Some(found) = self.api::<K>().get_opt(name).await.map_err(|error| self.failed(cause(&error)))? else {
            return Ok(None);
        };
        if self.owns(&found) {
            return Ok(Some(found));
        }
        let advice = "delete it, or set spec.network.serviceName";
        Err(Failure::new(
            Reason::ServiceConflict,
            format!("the {} {name:?} is not this operator's; {advice}", K::kind(&())),
        ))
    }

    pub async fn read(&self) -> Result<Found, Failure> {
        let service = if self.service.is_given { self.check_given().await.map(|()| None) } else { self.get().await };
        Ok(Found { service: service?, slice: self.get().await? })
    }

    /// A user's Service must itself say which operator serves it, so that none can take another's callers.
    async fn check_given(&self) -> Result<(), Failure> {
        let (name, operator) = (&self.service.name, &self.operator.name);
        match self.api::<Service>().get_opt(name).await.map_err(|error| self.failed(cause(&error)))? {
            Some(found) if found.annotations().get(SERVED_BY) == Some(operator) => Ok(()),
            Some(_) => Err(Failure::new(
                Reason::ServiceConflict,
                format!("the Service {name:?} lacks the annotation {SERVED_BY}: {operator}"),
            )),
            None => Err(Failure::new(Reason::ServiceMissing, format!("the Service {name:?} does not exist"))),
        }
    }

    /// Points the Service's ports, in order, at `host_ports`.
    pub async fn write(&self, found: &Found, address: IpAddr, host_ports: &[u16]) -> Result<(), Failure> {
        let ports = |numbers: &mut dyn Iterator<Item = u16>| -> Value {
            let named = self.service.ports.iter().zip(numbers);
            named.map(|(port, number)| json!({"name": port.name, "port": number, "protocol": "TCP"})).collect()
        };
        if !self.service.is_given {
            let spec = json!({"ports": ports(&mut self.service.ports.iter().map(|port| port.outer))});
            self.apply::<Service>(json!(found.service), json!({"spec": spec})).await?;
        }

        let ports = ports(&mut host_ports.iter().copied());
        let [slice, endpoints] = [endpoint_slice, endpoints].map(|make| {
            let mut object = make(&self.service.name, address, &ports);
            object["metadata"]["annotations"] = json!({NODE_ANNOTATION: self.settings.node});
            object
        });
        if let Some(slice) = found.slice.as_ref().filter(|found| slice["addressType"] != found.address_type) {
            // The family of a slice cannot be changed.
            self.delete(slice).await?;
        }
        if let Some(found) = self.own_endpoints().await? {
            self.apply::<Endpoints>(json!(found), endpoints).await?;
        }
        self.apply::<EndpointSlice>(json!(found.slice), slice).await
    }

    async fn apply<K: Kind>(&self, found: Value, mut wanted: Value) -> Result<(), Failure> {
        let (OperatorId { name, uid, .. }, service) = (self.operator, &self.service.name);
        (wanted["apiVersion"], wanted["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
        wanted["metadata"]["name"] = service.as_str().into();
        wanted["metadata"]["ownerReferences"] = json!([{
            "apiVersion": WasmOperator::api_version(&()), "kind": WasmOperator::kind(&()), "name": name, "uid": uid,
        }]);
        if !hibernal_api::includes(&found, &wanted) {
            let params = PatchParams::apply("hibernald").force();
            self.api::<K>()
                .patch(service, &params, &Patch::Apply(wanted))
                .await
                .map_err(|error| self.failed(cause(&error)))?;
        }
        Ok(())
    }

    /// Deletes an object unless it has changed since it was read.
    async fn delete<K: Kind>(&self, object: &K) -> Result<(), Failure> {
        let preconditions = Preconditions { resource_version: object.resource_version(), uid: object.uid() };
        match self.api::<K>().delete(&object.name_any(), &DeleteParams::default().preconditions(preconditions)).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            deleted => deleted.map(drop).map_err(|error| self.failed(cause(&error))),
        }
    }

    async fn delete_if_here<K: Kind>(&self, endpoints: Option<K>) -> Result<(), Failure> {
        match endpoints.filter(|it| it.annotations().get(NODE_ANNOTATION) == Some(&self.settings.node)) {
            Some(endpoints) => self.delete(&endpoints).await,
            None => Ok(()),
        }
    }

    /// Removes what leads to this node's ports. The Service, and so its address, stays while the spec asks for it: the
    /// operator may only be suspended, or have moved to another node.
    pub async fn withdraw(&self) -> Result<(), Failure> {
        let OperatorId { namespace, name, uid, .. } = self.operator;
        let (service, slice) = (unless_foreign(self.get::<Service>().await)?, unless_foreign(self.get().await)?);
        self.delete_if_here(self.own_endpoints().await?.flatten()).await?;
        self.delete_if_here::<EndpointSlice>(slice).await?;
        let operators = Api::<WasmOperator>::namespaced(self.settings.client.clone(), namespace);
        let current = operators.get_opt(name).await.map_err(|error| self.failed(cause(&error)))?;
        let current = current.filter(|current| current.metadata.deletion_timestamp.is_none());
        let wanted = current.and_then(|current| Exposure::of(name, &current.spec).ok()?);
        match service.filter(|service| service.owner_references().iter().any(|owner| owner.uid == *uid)) {
            Some(service)
                if wanted.iter().flat_map(|wanted| &wanted.services).all(|it| it.name != self.service.name) =>
            {
                self.delete(&service).await
            }
            _ => Ok(()),
        }
    }
}
