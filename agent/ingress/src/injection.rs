//! Writes an operator's certificates, as `caBundle`, into every webhook that calls one of its TLS ports.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryStreamExt;
use hibernal_api::OperatorId;
use hibernal_base::Backoff;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, ApiResource, DynamicObject, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::Exposure;

/// The pause after a failure, or after writing the same object again. It doubles while those keep coming, so that
/// a conflict with another injector cannot wear out the datastore.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LAST_PAUSE: Duration = Duration::from_secs(300);
/// The longest pause after a failure: an API server that is back needs the certificate soon.
const LAST_RETRY: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Never returns.
pub async fn keep(client: &Client, operator: &OperatorId, exposure: &Exposure, bundle: &str) {
    let injector = Injector { client, operator, exposure, bundle: BASE64_STANDARD.encode(bundle).into() };
    // Definitions are many and large, so only those with this label are read.
    let label = format!("{}=true", hibernal_api::INJECT_CA);
    tokio::join!(
        injector.keep(ApiResource::erase::<ValidatingWebhookConfiguration>(&()), ""),
        injector.keep(ApiResource::erase::<MutatingWebhookConfiguration>(&()), ""),
        injector.keep(ApiResource::erase::<CustomResourceDefinition>(&()), &label),
    );
}

struct Injector<'a> {
    client: &'a Client,
    operator: &'a OperatorId,
    exposure: &'a Exposure,
    bundle: Value,
}

impl Injector<'_> {
    async fn keep(&self, resource: ApiResource, labels: &str) {
        let api = Api::all_with(self.client.clone(), &resource);
        let (mut backoff, mut complaint) = (Backoff::new(FIRST_PAUSE, LAST_RETRY), String::new());
        loop {
            let Err(error) = Box::pin(self.follow(&api, labels)).await else { continue };
            let cause = hibernal_api::cause(&*error);
            if cause != complaint {
                complaint = cause;
                let (key, plural) = (self.operator, &resource.plural);
                tracing::warn!("{key}: cannot give its certificate to {plural}: {complaint}");
            }
            sleep(backoff.pause()).await;
        }
    }

    async fn follow(&self, api: &Api<DynamicObject>, labels: &str) -> anyhow::Result<()> {
        let config = watcher::Config::default().labels(labels).page_size(20);
        let mut objects = std::pin::pin!(watcher::watcher(api.clone(), config).applied_objects());
        let (mut backoff, mut written) =
            (Backoff::new(FIRST_PAUSE, LAST_PAUSE), Vec::<(Option<String>, Instant)>::new());
        while let Some(object) = objects.try_next().await? {
            let (name, uid) = (object.name_any(), object.uid());
            let Some(patch) = self.patch_for(object) else { continue };
            written.retain(|(_, at)| at.elapsed() < 2 * LAST_PAUSE);
            if written.extract_if(.., |(other, _)| *other == uid).count() > 0 {
                sleep(backoff.pause()).await;
            } else if written.is_empty() {
                backoff.reset();
            }
            written.push((uid, Instant::now()));
            let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
            match tokio::time::timeout(TIMEOUT, api.patch_metadata(&name, &params, &patch)).await? {
                // The watch brings what happened to it.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                other => drop(other?),
            }
        }
        Ok(())
    }

    /// A merge patch for this version of the object, if it lacks the bundle anywhere.
    fn patch_for(&self, DynamicObject { metadata, mut data, .. }: DynamicObject) -> Option<Value> {
        let (mut patch, mut changed) = (json!({"metadata": {"resourceVersion": metadata.resource_version}}), false);
        if let Some(Value::Array(hooks)) = data.get_mut("webhooks") {
            hooks.iter_mut().for_each(|hook| changed |= self.inject(hook));
            patch["webhooks"] = std::mem::take(hooks).into();
        } else if let Some(hook) = data.pointer_mut("/spec/conversion/webhook") {
            changed = self.inject(hook);
            patch["spec"] = json!({"conversion": {"webhook": hook}});
        }
        changed.then_some(patch)
    }

    fn inject(&self, hook: &mut Value) -> bool {
        let Self { operator, exposure, .. } = self;
        let Some(config) = hook.get_mut("clientConfig") else { return false };
        let service = &config["service"];
        let mut ports = exposure.services.iter().filter(|own| service["name"] == own.name).flat_map(|own| &own.ports);
        let is_stale = service["namespace"] == operator.namespace
            && ports.any(|port| exposure.is_certified(port) && service["port"] == port.outer)
            && config["caBundle"] != self.bundle;
        if is_stale {
            config["caBundle"] = self.bundle.clone();
        }
        is_stale
    }
}
