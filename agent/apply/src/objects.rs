//! A bundle's objects in a cluster: trying, applying, restoring and deleting them, with one client's rights.
//!
//! Every applied object is marked with the annotation `bundle.hibernal.dev/<name>: <version>`. The marks tell how
//! far an interrupted install came, and which bundles share an object.

use std::collections::HashMap;
use std::time::Duration;

use hibernal_api::RequestError;
use hibernal_bundle::{Contents, Manifest};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::Client;
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::Error;
use crate::order::{RBAC, in_order, reference};

const MARK_PREFIX: &str = "bundle.hibernal.dev/";
/// How long a new CustomResourceDefinition may take to be served.
const ESTABLISH: Duration = Duration::from_secs(30);
/// How long a workstation may take over a push's objects. The device waits longer than this before it undoes them.
pub const APPLY_LIMIT: Duration = Duration::from_secs(120);

/// Asks the API server whether `client` could apply the bundle's objects, and changes nothing.
pub async fn check(client: &Client, bundle: &Contents) -> Result<(), Error> {
    Objects::new(client.clone(), &bundle.index.name).try_all(&bundle.manifests, bundle.index.version).await
}

/// Applies the objects of a push that the device has begun.
pub async fn apply(client: &Client, bundle: &Contents) -> Result<(), Error> {
    let mut objects = Objects::new(client.clone(), &bundle.index.name);
    let late = || Error::Late(APPLY_LIMIT.as_secs());
    timeout(APPLY_LIMIT, objects.apply_all(&bundle.manifests, bundle.index.version)).await.map_err(|_| late())?
}

/// Applies objects as version 0 of the bundle `name`, which no device records. A later install takes them over.
pub async fn apply_objects(client: &Client, name: &str, manifests: &[Manifest]) -> Result<(), Error> {
    Objects::new(client.clone(), name).apply_all(manifests, 0).await
}

/// An object as it was before an install.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// What names it.
    pub object: Manifest,
    /// `None` if it did not exist.
    pub live: Option<Value>,
}

/// One bundle's view of a cluster.
pub struct Objects {
    client: Client,
    bundle: String,
    /// The resources of each API version that has been asked about.
    served: HashMap<String, Vec<APIResource>>,
}

impl Objects {
    /// The objects of the bundle with this name, as `client` may see and change them.
    pub fn new(client: Client, bundle: &str) -> Self {
        Self { client, bundle: bundle.to_owned(), served: HashMap::new() }
    }

    /// A strict dry run of every object, as far as one is possible before the bundle's own objects exist.
    pub async fn try_all(&mut self, manifests: &[Manifest], version: u64) -> Result<(), Error> {
        for manifest in in_order(manifests) {
            if manifests.iter().any(|other| other.defines(manifest)) {
                continue;
            }
            let brought = |other: &Manifest| {
                let role = &manifest.value()["roleRef"];
                (other.is("", "Namespace") && other.name() == manifest.namespace())
                    || (other.group_version().0 == RBAC && role["kind"] == other.kind() && role["name"] == other.name())
            };
            match self.send(manifest, version, true).await {
                Err(error) if error.api_code() == Some(404) && manifests.iter().any(brought) => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// Applies every object, and marks it as that of `version`.
    pub async fn apply_all(&mut self, manifests: &[Manifest], version: u64) -> Result<(), Error> {
        for manifest in in_order(manifests) {
            let deadline = Instant::now() + ESTABLISH;
            let newly_defined = manifests.iter().any(|other| other.defines(manifest));
            while let Err(error) = self.send(manifest, version, false).await {
                let unserved = matches!(error, Error::UnknownKind(_)) || error.api_code() == Some(404);
                if !(newly_defined && unserved && Instant::now() < deadline) {
                    return Err(error);
                }
                self.served.clear();
                sleep(Duration::from_millis(250)).await;
            }
        }
        Ok(())
    }

    async fn send(&mut self, manifest: &Manifest, version: u64, dry_run: bool) -> Result<(), Error> {
        let mut object = manifest.value().clone();
        object["metadata"]["annotations"][self.mark_key()] = version.to_string().into();
        let params = PatchParams { dry_run, ..PatchParams::apply(&self.manager()).force().validation_strict() };
        let request = self.collection(manifest).await?.patch(manifest.name(), &params, &Patch::Apply(object));
        self.call("apply", manifest, request).await.map(drop)
    }

    /// The first object that does not bear this version's mark.
    pub async fn first_unapplied<'m>(
        &mut self,
        manifests: &'m [Manifest],
        version: u64,
    ) -> Result<Option<&'m Manifest>, Error> {
        for manifest in in_order(manifests) {
            let live = self.get(manifest).await?;
            if self.mark(live.as_ref()) != Some(&version.to_string()) {
                return Ok(Some(manifest));
            }
        }
        Ok(None)
    }

    /// The object as it is now.
    pub async fn snapshot(&mut self, manifest: &Manifest) -> Result<Snapshot, Error> {
        Ok(Snapshot { object: reference(manifest), live: self.get(manifest).await? })
    }

    /// Puts an object back as it was, unless the install never came to it.
    pub async fn restore(&mut self, Snapshot { object, live }: &Snapshot) -> Result<(), Error> {
        let now = self.get(object).await?;
        if self.mark(now.as_ref()) == self.mark(live.as_ref()) {
            return Ok(());
        }
        let Some(mut before) = live.clone() else {
            return self.delete(object, false).await;
        };
        for field in ["resourceVersion", "uid"] {
            before["metadata"][field] = now.as_ref().map_or(Value::Null, |now| now["metadata"][field].clone());
        }
        let params = PostParams { dry_run: false, field_manager: Some(self.manager()) };
        let (collection, body) = (self.collection(object).await?, before.to_string().into_bytes());
        let request = match now {
            Some(_) => collection.replace(object.name(), &params, body),
            None => collection.create(&params, body),
        };
        self.call("restore", object, request).await.map(drop)
    }

    /// Deletes an object that bears this bundle's mark. One that another bundle shares, or whose deletion would
    /// take users' data with it, only loses the mark.
    pub async fn delete(&mut self, manifest: &Manifest, dry_run: bool) -> Result<(), Error> {
        let Some(live) = self.get(manifest).await?.filter(|live| self.mark(Some(live)).is_some()) else {
            return Ok(());
        };
        let annotations = live["metadata"]["annotations"].as_object().into_iter().flatten();
        let shared = annotations.filter(|(key, _)| key.starts_with(MARK_PREFIX)).count() > 1;
        let holds_data = manifest.is_definition()
            || ["Namespace", "PersistentVolume", "PersistentVolumeClaim"].iter().any(|kind| manifest.is("", kind));
        let collection = self.collection(manifest).await?;
        let request = if shared || holds_data {
            let unmark = Patch::Merge(json!({"metadata": {"annotations": {self.mark_key(): null}}}));
            collection.patch(manifest.name(), &PatchParams { dry_run, ..Default::default() }, &unmark)
        } else {
            collection.delete(manifest.name(), &DeleteParams { dry_run, ..DeleteParams::background() })
        };
        absent_if_missing(self.call("delete", manifest, request).await).map(drop)
    }

    async fn get(&mut self, manifest: &Manifest) -> Result<Option<Value>, Error> {
        let Some(collection) = absent_if_missing(self.collection(manifest).await)? else { return Ok(None) };
        absent_if_missing(self.call("read", manifest, collection.get(manifest.name(), &GetParams::default())).await)
    }

    async fn call(
        &self,
        verb: &str,
        manifest: &Manifest,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Value, Error> {
        let answer = async { self.client.request(request.map_err(kube::Error::BuildRequest)?).await };
        Ok(answer.await.map_err(RequestError::to(format!("{verb} {manifest}")))?)
    }

    /// Where the API server keeps objects of this kind and namespace.
    async fn collection(&mut self, manifest: &Manifest) -> Result<Request, Error> {
        let path = match manifest.group_version() {
            ("", version) => format!("/api/{version}"),
            (group, version) => format!("/apis/{group}/{version}"),
        };
        if !self.served.contains_key(&path) {
            let request = http::Request::get(&path).body(Vec::new()).map_err(kube::core::request::Error::BuildRequest);
            let list = absent_if_missing(self.call("look up the kind of", manifest, request).await)?;
            let resources = list.and_then(|list| Vec::deserialize(&list["resources"]).ok());
            self.served.insert(path.clone(), resources.unwrap_or_default());
        }
        let found =
            self.served[&path].iter().find(|served| served.kind == manifest.kind() && !served.name.contains('/'));
        Ok(Request::new(match found.ok_or_else(|| Error::UnknownKind(manifest.to_string()))? {
            APIResource { namespaced: true, name, .. } => format!("{path}/namespaces/{}/{name}", manifest.namespace()),
            APIResource { name, .. } => format!("{path}/{name}"),
        }))
    }

    fn manager(&self) -> String {
        format!("hibernal-bundle-{}", self.bundle)
    }

    fn mark_key(&self) -> String {
        format!("{MARK_PREFIX}{}", self.bundle)
    }

    fn mark<'v>(&self, live: Option<&'v Value>) -> Option<&'v str> {
        live?["metadata"]["annotations"][self.mark_key()].as_str()
    }
}

fn absent_if_missing<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::UnknownKind(_) | Error::Api(RequestError { code: Some(404), .. })) => Ok(None),
        result => result.map(Some),
    }
}
