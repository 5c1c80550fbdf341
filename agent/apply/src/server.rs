//! Requests about one object of any kind, at the path that the API server's discovery gives for it.

use std::collections::HashMap;

use hibernal_api::RequestError;
use hibernal_bundle::Manifest;
use kube::Client;
use kube::api::{GetParams, Patch, PatchParams};
use kube::core::Request;
use kube::core::request::Error as BadRequest;
use serde_json::Value;

use crate::{Error, items};

/// The manager of the patches that are no part of a bundle's own fields.
const MANAGER: &str = "hibernal";

pub(crate) struct Server {
    client: Client,
    /// The discovery documents that have been read, by path. One that is missing is null.
    documents: HashMap<String, Value>,
}

/// Where the objects of one kind and namespace are.
pub(crate) struct Collection {
    pub(crate) request: Request,
    pub(crate) is_namespaced: bool,
}

impl Server {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, documents: HashMap::new() }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// For after a change to a definition.
    pub(crate) fn forget_kinds(&mut self) {
        self.documents.clear();
    }

    pub(crate) async fn call(
        &self,
        verb: &str,
        manifest: &Manifest,
        request: Result<http::Request<Vec<u8>>, BadRequest>,
    ) -> Result<Value, Error> {
        let answer = async { self.client.request(request.map_err(kube::Error::BuildRequest)?).await };
        Ok(answer.await.map_err(RequestError::to(format!("{verb} {manifest}")))?)
    }

    /// The object, in its manifest's API version if that is served.
    pub(crate) async fn get(&mut self, manifest: &Manifest) -> Result<Option<Value>, Error> {
        let Some(Collection { request, .. }) = absent_if_missing(self.any_version(manifest).await)? else {
            return Ok(None);
        };
        absent_if_missing(self.call("read", manifest, request.get(manifest.name(), &GetParams::default())).await)
    }

    /// Sends a merge patch.
    pub(crate) async fn patch(
        &mut self,
        verb: &str,
        manifest: &Manifest,
        patch: Value,
        dry_run: bool,
    ) -> Result<(), Error> {
        let params = PatchParams { dry_run, field_manager: Some(MANAGER.into()), ..Default::default() };
        let request = self.any_version(manifest).await?.request.patch(manifest.name(), &params, &Patch::Merge(patch));
        self.call(verb, manifest, request).await.map(drop)
    }

    /// In the manifest's own API version.
    pub(crate) async fn collection(&mut self, manifest: &Manifest) -> Result<Collection, Error> {
        self.in_version(manifest, manifest.group_version().1).await
    }

    /// In another version if need be, for an object is the same in all of them.
    pub(crate) async fn any_version(&mut self, manifest: &Manifest) -> Result<Collection, Error> {
        let (mut found, (group, _)) = (self.collection(manifest).await, manifest.group_version());
        if !group.is_empty() && found.as_ref().is_err_and(Error::is_missing) {
            let versions = self.document(&format!("/apis/{group}"), manifest).await?["versions"].clone();
            for version in items(&versions).filter_map(|version| version["version"].as_str()) {
                if found.as_ref().is_err_and(Error::is_missing) {
                    found = self.in_version(manifest, version).await;
                }
            }
        }
        found
    }

    async fn in_version(&mut self, manifest: &Manifest, version: &str) -> Result<Collection, Error> {
        let path = match manifest.group_version().0 {
            "" => format!("/api/{version}"),
            group => format!("/apis/{group}/{version}"),
        };
        let mut resources = items(&self.document(&path, manifest).await?["resources"]);
        let found = resources.find_map(|resource| {
            let name = resource["name"].as_str().filter(|name| !name.contains('/'))?;
            (resource["kind"] == manifest.kind()).then_some((name, resource["namespaced"] == true))
        });
        let (name, is_namespaced) = found.ok_or_else(|| Error::UnknownKind(manifest.to_string()))?;
        let namespace = if is_namespaced { format!("/namespaces/{}", manifest.namespace()) } else { String::new() };
        Ok(Collection { request: Request::new(format!("{path}{namespace}/{name}")), is_namespaced })
    }

    async fn document(&mut self, path: &str, manifest: &Manifest) -> Result<&Value, Error> {
        if !self.documents.contains_key(path) {
            let request = http::Request::get(path).body(Vec::new()).map_err(BadRequest::BuildRequest);
            let document = absent_if_missing(self.call("look up the kind of", manifest, request).await)?;
            self.documents.insert(path.to_owned(), document.unwrap_or_default());
        }
        Ok(&self.documents[path])
    }
}

pub(crate) fn absent_if_missing<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    result.map(Some).or_else(|error| if error.is_missing() { Ok(None) } else { Err(error) })
}
