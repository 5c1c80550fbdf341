//! Installs the CRDs, and keeps one supervised operator for each `WasmOperator` that this node has claimed.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures::TryStreamExt;
use hibernal_api::WasmOperator;
use hibernal_cluster::View;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{self, Event};
use kube::{Resource, ResourceExt};
use tokio::sync::Notify;

use crate::host::Host;
use crate::lifecycle;
use crate::operator::{Desired, Operator};
use crate::placement::{Sighting, claims};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs operators during each of this node's tenures. Each begins with a new list, since the last may be stale.
pub async fn run(host: Arc<Host>) {
    let nodes = &host.setup.nodes;
    loop {
        tokio::select! {
            biased;
            () = async { nodes.ended(nodes.joined().await.tenure).await } => {}
            () = keep_following(&host) => {}
        }
        host.synced.store(false, Relaxed);
        host.operators.all().iter().for_each(|operator| stop(&host, operator.key(), "this node has lost its Lease"));
    }
}

/// Follows the API server for ever. While that is away, operators go on as they are.
async fn keep_following(host: &Arc<Host>) {
    let (mut retry, mut complaint) = (FIRST_RETRY, String::new());
    loop {
        let mut listed = false;
        let Err(error) = follow(host, &mut listed).await else { continue };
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
    host.setup.nodes.joined().await;
    let all_seen = Notify::new();
    let claims = async {
        all_seen.notified().await;
        claims::run(host).await
    };
    tokio::select! {
        ended = watch(host, listed, &all_seen) => ended,
        Err(error) = claims => Err(error),
    }
}

async fn watch(host: &Arc<Host>, listed: &mut bool, all_seen: &Notify) -> anyhow::Result<()> {
    let api = Api::<DeserializeGuard<WasmOperator>>::all(host.setup.client.clone());
    let mut events = Box::pin(watcher::watcher(api, watcher::Config::default().page_size(100)));
    let mut seen = HashSet::new();
    while let Some(event) = events.try_next().await.context("cannot watch WasmOperators")? {
        let view = host.setup.nodes.view().context("this node has lost its Lease")?;
        match event {
            Event::Init => seen.clear(),
            Event::InitApply(resource) => {
                seen.extend(resource.uid());
                apply(host, &view, resource);
            }
            Event::InitDone => {
                let seen = std::mem::take(&mut seen);
                let gone = host.operators.all().into_iter().filter(|old| !seen.contains(&old.uid));
                gone.for_each(|old| remove(host, old.key()));
                host.placements.retain(&seen);
                forget_departed(host);
                host.synced.store(true, Relaxed);
                host.trimmer.after_work();
                host.trimmer.after_free();
                *listed = true;
                all_seen.notify_one();
            }
            Event::Apply(resource) => apply(host, &view, resource),
            Event::Delete(resource) => remove(host, &key_of(&resource)),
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

fn key_of(resource: &DeserializeGuard<WasmOperator>) -> String {
    format!("{}/{}", resource.namespace().unwrap_or_default(), resource.name_any())
}

fn apply(host: &Arc<Host>, view: &View, resource: DeserializeGuard<WasmOperator>) {
    let (key, uid) = (key_of(&resource), resource.uid().unwrap_or_default());
    let leaving = resource.meta().deletion_timestamp.is_some();
    if leaving || host.operators.by_key(&key).is_some_and(|old| old.uid != uid) {
        remove(host, &key);
    }
    let mut resource = match resource.0 {
        _ if leaving => return,
        Err(invalid) => return tracing::warn!("cannot read the WasmOperator {key}: {:?}", invalid.error),
        Ok(resource) => resource,
    };
    let (namespace, name) = (resource.namespace().unwrap_or_default(), resource.name_any());
    let (version, status) =
        (resource.resource_version().unwrap_or_default(), resource.status.take().unwrap_or_default());
    let new = Arc::new(Desired::of(resource));
    let sighting = Sighting { key: key.clone(), uid: &uid, version, desired: new.clone(), status: &status };
    match (host.placements.observe(sighting, view), host.operators.by_key(&key)) {
        (false, _) => stop(host, &key, "it is no longer this node's"),
        (true, Some(operator)) => {
            operator.desired.send_if_modified(|old| old.replace(new.clone()).is_none_or(|old| new.differs_from(&old)));
        }
        (true, None) => {
            let operator = Arc::new(Operator::new(namespace, name, uid, status, new));
            host.operators.insert(operator.clone());
            tokio::spawn(lifecycle::supervise(host.clone(), operator));
        }
    }
}

/// Stops an operator if this node runs it, and logs `why`.
pub fn stop(host: &Host, key: &str, why: &str) {
    let Some(operator) = host.operators.by_key(key) else { return };
    host.operators.remove(&operator);
    operator.desired.send_replace(None);
    // At once, so that it cannot overlap its successor.
    if let Some(running) = operator.running() {
        running.stop();
    }
    tracing::info!("{key}: {why}");
}

fn remove(host: &Host, key: &str) {
    stop(host, key, "deleted");
    host.placements.remove(key);
    host.store.forget(key);
}

/// Drops what was learned about operators that were deleted while the daemon was down.
fn forget_departed(host: &Host) {
    host.store.keys().iter().filter(|key| !host.placements.contains(key)).for_each(|key| host.store.forget(key));
}
