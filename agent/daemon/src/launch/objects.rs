//! Reads the ConfigMaps and Secrets of an operator's own namespace.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};

use crate::failure::Failure;

pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Refuses what is not an object's name, before it can become part of a request's path.
pub fn check_name(field: &str, name: &str) -> Result<(), Failure> {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let label = |label: &str| {
        !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(|byte| plain(byte) || byte == b'-')
    };
    if name.len() <= 253 && name.split('.').all(label) {
        return Ok(());
    }
    Err(Failure::invalid_spec(format!("{field} {name:?} is not a name of lower-case letters, digits, '-' and '.'")))
}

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
        let reason = if self.kind == Kind::Secret { "SecretMissing" } else { "ConfigMapMissing" };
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
            check_name(&format!("the {:?} name", object.kind), object.name)?;
            let failed = |cause: &dyn fmt::Display| Failure::new("ApiError", format!("cannot read {object}: {cause}"));
            let data = tokio::time::timeout(TIMEOUT, self.fetch(object)).await.map_err(|error| failed(&error))?;
            self.read.insert(key.clone(), data.map_err(|error| failed(&error))?);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_namespace() {
        assert_eq!(check_name("name", "tls.example-1"), Ok(()));
        for name in ["", ".", "..", "../../other/secrets/key", "a/b", "a%2Fb", "a?watch=1", "A", "-a", &"a".repeat(254)]
        {
            assert_eq!(check_name("name", name).unwrap_err().reason, "InvalidSpec", "{name}");
        }
    }
}
