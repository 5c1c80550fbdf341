//! One of a bundle's objects in a cluster: applying, restoring and deleting it, with one client's rights.
//!
//! Every applied object is marked with the annotation `bundle.hibernal.dev/<name>: <version>`. The marks tell how
//! far an interrupted install came, and which bundles share an object.

use std::time::Duration;

use hibernal_api::RELOADED_AT;
use hibernal_bundle::Manifest;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::fields::{MARK_PREFIX, keep_stored_versions, to_apply};
use crate::order::{Stage, reference};
use crate::server::{Server, absent_if_missing};
use crate::{Error, Snapshot, inputs, items, ownership};

/// How long a CustomResourceDefinition may take to be served as it was written.
const ESTABLISH: Duration = Duration::from_secs(30);

/// One bundle's view of a cluster.
pub struct Objects {
    pub(crate) server: Server,
    bundle: String,
}

impl Objects {
    /// The objects of the bundle with this name, as `client` may see and change them.
    pub fn new(client: Client, bundle: &str) -> Self {
        Self { server: Server::new(client), bundle: bundle.to_owned() }
    }

    /// The client that it acts with.
    pub fn client(&self) -> &Client {
        self.server.client()
    }

    /// The object as it is now.
    pub async fn snapshot(&mut self, manifest: &Manifest) -> Result<Snapshot, Error> {
        Ok(Snapshot { object: reference(manifest), live: self.server.get(manifest).await? })
    }

    /// Whether the object bears this version's mark.
    pub async fn is_applied(&mut self, manifest: &Manifest, version: u64) -> Result<bool, Error> {
        let live = self.server.get(manifest).await?;
        Ok(self.mark(live.as_ref()) == Some(&version.to_string()))
    }

    /// Whether what a program gets from the object has changed since its snapshot.
    pub async fn has_changed(&mut self, Snapshot { object, live }: &Snapshot) -> Result<bool, Error> {
        let is_input = matches!(Stage::of(object), Stage::Right | Stage::Binding | Stage::Support);
        Ok(is_input
            && inputs::differ(live.as_ref().unwrap_or_default(), &self.server.get(object).await?.unwrap_or_default()))
    }

    /// Has an operator, or a workload's Pods, start again.
    pub async fn reload(&mut self, program: &Manifest) -> Result<(), Error> {
        let stamp = json!({"metadata": {"annotations": {RELOADED_AT: Timestamp::now().to_string()}}});
        let patch = if program.is_operator() { stamp } else { json!({"spec": {"template": stamp}}) };
        self.server.patch("restart", program, patch, false).await
    }

    /// Applies the object as that of `version`, and gives it as it then is.
    pub async fn send(&mut self, manifest: &Manifest, version: u64, dry_run: bool) -> Result<Value, Error> {
        let live = self.server.get(manifest).await?.unwrap_or_default();
        if let Some(owners) = ownership::consolidated(&live, &self.manager()).filter(|_| !dry_run) {
            let metadata = json!({"resourceVersion": live["metadata"]["resourceVersion"], "managedFields": owners});
            self.server.patch("apply", manifest, json!({"metadata": metadata}), false).await?;
        }
        let mut object = to_apply(manifest, &live);
        object["metadata"]["annotations"][self.mark_key()] = version.to_string().into();
        let params = PatchParams { dry_run, ..PatchParams::apply(&self.manager()).force().validation_strict() };
        let request =
            self.server.collection(manifest).await?.request.patch(manifest.name(), &params, &Patch::Apply(object));
        let applied = self.server.call("apply", manifest, request).await?;
        // It would be applied and then vanish.
        is_staying(manifest, &applied).map(|()| applied)
    }

    /// Puts an object back as it was, unless the install never came to it.
    pub(crate) async fn restore(&mut self, object: &Manifest, before: &Value) -> Result<(), Error> {
        let now = self.server.get(object).await?;
        if self.mark(now.as_ref()) == self.mark(Some(before)) {
            return now.filter(|_| is_staying(object, before).is_ok()).map_or(Ok(()), |now| is_staying(object, &now));
        }
        let mut wanted = before.clone();
        for field in ["resourceVersion", "uid"] {
            wanted["metadata"][field] = now.as_ref().map_or(Value::Null, |now| now["metadata"][field].clone());
        }
        if object.is_definition() {
            keep_stored_versions(&mut wanted, now.as_ref().unwrap_or_default());
        }
        // It may have been read in another API version than its manifest's.
        let object = &Manifest::try_from(wanted.clone()).unwrap_or_else(|_| object.clone());
        let params = PostParams { dry_run: false, field_manager: Some(self.manager()) };
        let (collection, body) = (self.server.collection(object).await?.request, wanted.to_string().into_bytes());
        let request = match now {
            Some(_) => collection.replace(object.name(), &params, body),
            None => collection.create(&params, body),
        };
        self.server.call("restore", object, request).await?;
        // That has made the bundle the owner of all that it wrote.
        let owners = json!({"metadata": {"managedFields": before["metadata"]["managedFields"]}});
        self.server.patch("restore", object, owners, false).await
    }

    /// Whether to try again after `error`, which a definition that was written at `since` may explain.
    pub(crate) async fn awaits_definition(&mut self, error: &Error, since: Instant) -> bool {
        let may_come = error.is_missing() && since.elapsed() < ESTABLISH;
        if may_come {
            self.server.forget_kinds();
            sleep(Duration::from_millis(250)).await;
        }
        may_come
    }

    /// The object, if it bears this bundle's mark, and whether [`delete`](Self::delete) would leave it in the cluster.
    /// That is so if another bundle shares it, or if users' data would go with it.
    pub async fn own(&mut self, manifest: &Manifest) -> Result<Option<(Value, bool)>, Error> {
        let Some(live) = self.server.get(manifest).await?.filter(|live| self.mark(Some(live)).is_some()) else {
            return Ok(None);
        };
        let annotations = &live["metadata"]["annotations"];
        let marks = annotations.as_object().into_iter().flatten().filter(|(key, _)| key.starts_with(MARK_PREFIX));
        let stays = marks.count() > 1
            || annotations["helm.sh/resource-policy"] == "keep"
            || manifest.is_definition()
            || ["Namespace", "PersistentVolume", "PersistentVolumeClaim"].iter().any(|kind| manifest.is("", kind));
        Ok(Some((live, stays)))
    }

    /// Deletes an object of this bundle's. One that [stays](Self::own) only loses the mark.
    pub async fn delete(&mut self, manifest: &Manifest, dry_run: bool) -> Result<(), Error> {
        let deleted = match self.own(manifest).await? {
            None => return Ok(()),
            Some((_, true)) => {
                let unmark = json!({"metadata": {"annotations": {self.mark_key(): null}}});
                self.server.patch("delete", manifest, unmark, dry_run).await
            }
            Some((_, false)) => {
                let params = DeleteParams { dry_run, ..DeleteParams::background() };
                let request = self.server.any_version(manifest).await?.request.delete(manifest.name(), &params);
                self.server.call("delete", manifest, request).await.map(drop)
            }
        };
        absent_if_missing(deleted).map(drop)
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

/// Fails if the object is being deleted.
pub(crate) fn is_staying(object: &Manifest, live: &Value) -> Result<(), Error> {
    if live["metadata"]["deletionTimestamp"].is_null() {
        return Ok(());
    }
    let finalizers: Vec<_> = items(&live["metadata"]["finalizers"]).filter_map(Value::as_str).collect();
    let awaited =
        if finalizers.is_empty() { "its end".into() } else { format!("the finalizer {}", finalizers.join(", ")) };
    Err(Error::Terminating { object: object.to_string(), awaited })
}
