//! Reads the ConfigMaps and Secrets of an operator's own namespace.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use hibernal_api::{Failure, Reason};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};

pub const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ConfigMap,
    Secret,
}

/// A ConfigMap or Secret that a spec names.
#[derive(Clone, Copy)]
pub struct Reference<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub optional: Option<bool>,
}

impl fmt::Display for Reference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?}", self.kind, self.name)
    }
}

impl Reference<'_> {
    /// Nothing if the reference is optional, and otherwise the failure.
    fn missing<T>(&self, message: String) -> Result<Option<T>, Failure> {
        let reason = if self.kind == Kind::Secret { Reason::SecretMissing } else { Reason::ConfigMapMissing };
        if self.optional == Some(true) { Ok(None) } else { Err(Failure::new(reason, message)) }
    }
}

pub type Data = BTreeMap<String, Bytes>;

/// Each object is read once, so that its keys fit together.
pub struct Objects<'a> {
    client: Client,
    pub namespace: &'a str,
    read: BTreeMap<(Kind, String), Option<Data>>,
}

impl<'a> Objects<'a> {
    pub fn new(client: Client, namespace: &'a str) -> Self {
        Self { client, namespace, read: BTreeMap::new() }
    }

    pub async fn data(&mut self, object: Reference<'_>) -> Result<Option<&Data>, Failure> {
        let key = (object.kind, object.name.to_owned());
        if !self.read.contains_key(&key) {
            Failure::check_name(&format!("the {:?} name", object.kind), object.name)?;
            let failed =
                |cause: &dyn fmt::Display| Failure::new(Reason::ApiError, format!("cannot read {object}: {cause}"));
            let data = tokio::time::timeout(TIMEOUT, self.fetch(object)).await.map_err(|error| failed(&error))?;
            self.read.insert(key.clone(), data.map_err(|error| failed(&hibernal_api::cause(&error)))?);
        }
        match &self.read[&key] {
            Some(data) => Ok(Some(data)),
            None => object.missing(format!("{object} was not found in the namespace {:?}", self.namespace)),
        }
    }

    pub async fn value(&mut self, object: Reference<'_>, key: &str) -> Result<Option<Bytes>, Failure> {
        match self.data(object).await?.map(|data| data.get(key)) {
            Some(None) => object.missing(format!("{object} has no key {key:?}")),
            found => Ok(found.flatten().cloned()),
        }
    }

    async fn fetch(&self, object: Reference<'_>) -> kube::Result<Option<Data>> {
        let (text, binary) = match object.kind {
            Kind::ConfigMap => {
                let api = Api::<ConfigMap>::namespaced(self.client.clone(), self.namespace);
                let Some(found) = api.get_opt(object.name).await? else { return Ok(None) };
                (found.data, found.binary_data)
            }
            Kind::Secret => {
                let api = Api::<Secret>::namespaced(self.client.clone(), self.namespace);
                let Some(found) = api.get_opt(object.name).await? else { return Ok(None) };
                (None, found.data)
            }
        };
        let text = text.into_iter().flatten().map(|(key, value)| (key, value.into()));
        Ok(Some(text.chain(binary.into_iter().flatten().map(|(key, value)| (key, value.0.into()))).collect()))
    }
}
