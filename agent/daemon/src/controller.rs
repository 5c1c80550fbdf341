//! Installs the CRDs, and keeps one supervised operator for each `WasmOperator`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures::TryStreamExt;
use hibernal_api::WasmOperator;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{self, Event};
use kube::{Resource, ResourceExt};

use crate::host::Host;
use crate::lifecycle;
use crate::operator::{Desired, Operator};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Follows the API server for ever. While that is away, operators go on as they are.
pub async fn run(host: Arc<Host>) {
    let (mut retry, mut complaint) = (FIRST_RETRY, String::new());
    loop {
        let mut listed = false;
        let Err(error) = follow(&host, &mut listed).await else { continue };
        if listed {
            (retry, complaint) = (FIRST_RETRY, String::new());
        }
        let cause = format!("{error}: {}", error.root_cause());
        // The first failure may only be a new CRD that is not served yet.
        if retry > FIRST_RETRY && cause != complaint {
            tracing::warn!("waiting for the API server at {}: {cause}", host.setup.config.cluster_url);
            complaint = cause;
        }
        tokio::time::sleep(retry).await;
        retry = LAST_RETRY.min(retry * 2);
    }
}

/// Lists and watches until something fails. It starts with the CRDs, because the datastore may be a new one.
async fn follow(host: &Arc<Host>, listed: &mut bool) -> anyhow::Result<()> {
    Box::pin(install_crds(host)).await?;
    let api = Api::<DeserializeGuard<WasmOperator>>::all(host.setup.client.clone());
    let mut events = Box::pin(watcher::watcher(api, watcher::Config::default().page_size(100)));
    let mut seen = HashSet::new();
    while let Some(event) = events.try_next().await.context("cannot watch WasmOperators")? {
        match event {
            Event::Init => seen.clear(),
            Event::InitApply(resource) => {
                seen.extend(resource.uid());
                apply(host, resource);
            }
            Event::InitDone => {
                let seen = std::mem::take(&mut seen);
                host.operators.all().iter().filter(|old| !seen.contains(&old.uid)).for_each(|old| remove(host, old));
                forget_departed(host);
                host.synced.store(true, Relaxed);
                host.trimmer.after_work();
                host.trimmer.after_free();
                *listed = true;
            }
            Event::Apply(resource) => apply(host, resource),
            Event::Delete(resource) => known(host, &resource).iter().for_each(|old| remove(host, old)),
        }
    }
    Ok(())
}

async fn install_crds(host: &Host) -> anyhow::Result<()> {
    let api = Api::<CustomResourceDefinition>::all(host.setup.client.clone());
    for crd in hibernal_api::crds() {
        let name = crd.name_any();
        let (params, patch) = (PatchParams::apply("hibernald").force(), Patch::Apply(crd));
        let failed = || format!("cannot install the CRD {name}");
        match tokio::time::timeout(TIMEOUT, api.patch_metadata(&name, &params, &patch)).await.with_context(failed)? {
            Err(kube::Error::Api(status)) if status.code == 403 => {
                tracing::warn!("{}, so it must be there already: {}", failed(), status.message);
            }
            other => drop(other.with_context(failed)?),
        }
    }
    Ok(())
}

fn known(host: &Host, resource: &DeserializeGuard<WasmOperator>) -> Option<Arc<Operator>> {
    host.operators.get(&resource.namespace()?, &resource.name_any())
}

fn apply(host: &Arc<Host>, resource: DeserializeGuard<WasmOperator>) {
    let leaving = resource.meta().deletion_timestamp.is_some();
    let mut current = known(host, &resource);
    if let Some(old) = current.take_if(|old| leaving || resource.meta().uid.as_ref() != Some(&old.uid)) {
        remove(host, &old);
    }
    match (resource.0, current) {
        _ if leaving => {}
        (Err(invalid), _) => {
            tracing::warn!("cannot read the WasmOperator {:?}: {:?}", invalid.metadata.name, invalid.error);
        }
        (Ok(resource), Some(operator)) => {
            let new = Arc::new(Desired::of(resource));
            operator.desired.send_if_modified(|old| old.replace(new.clone()).is_none_or(|old| new.differs_from(&old)));
        }
        (Ok(resource), None) => {
            let operator = Arc::new(Operator::new(resource));
            host.operators.insert(operator.clone());
            tokio::spawn(lifecycle::supervise(host.clone(), operator));
        }
    }
}

fn remove(host: &Host, operator: &Operator) {
    host.operators.remove(operator);
    operator.desired.send_replace(None);
    // At once, so that it cannot overlap a new resource of the same name.
    if let Some(running) = operator.running() {
        running.stop();
    }
    host.store.forget(operator.key());
    tracing::info!("{}: deleted", operator.key());
}

/// Drops what was learned about operators that were deleted while the daemon was down.
fn forget_departed(host: &Host) {
    for key in host.store.keys() {
        if key.split_once('/').and_then(|(namespace, name)| host.operators.get(namespace, name)).is_none() {
            host.store.forget(&key);
        }
    }
}
