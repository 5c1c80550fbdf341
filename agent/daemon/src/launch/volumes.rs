//! A guest's files: its kubeconfig, and the ConfigMaps and Secrets that it mounts.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use hibernal_api::{Volume, WasmOperatorSpec};
use hibernal_sandbox::{FileError, FileTree, Files};
use k8s_openapi::api::core::v1::{ConfigMap, KeyToPath, Secret};
use kube::Api;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::{WatchStreamExt, watcher};

use super::objects::{Kind, Objects, Reference};
use crate::failure::Failure;
use crate::host::Host;
use crate::operator::{Desired, Operator};

pub const KUBECONFIG: &str = "/var/run/hibernal/kubeconfig";
/// Where libraries look for a Pod's namespace.
const NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

const MAX_MOUNTS: usize = 32;
const MAX_FILES: usize = 4096;
const RETRY: Duration = Duration::from_secs(30);

fn kubeconfig(namespace: &str) -> String {
    serde_json::json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "hibernal",
        "contexts": [{ "name": "hibernal", "context": { "cluster": "gateway", "user": "operator", "namespace": namespace } }],
        "clusters": [{ "name": "gateway", "cluster": { "server": format!("http://{}", hibernal_net::GATEWAY) } }],
        "users": [{ "name": "operator", "user": {} }],
    })
    .to_string()
}

/// The object behind a volume, and the keys that were picked from it.
fn source(volume: &Volume) -> Result<(Reference<'_>, &[KeyToPath]), Failure> {
    let (kind, name, optional, items) = match (&volume.config_map, &volume.secret) {
        (Some(from), None) => (Kind::ConfigMap, from.name.as_str(), from.optional, &from.items),
        (None, Some(from)) => {
            (Kind::Secret, from.secret_name.as_deref().unwrap_or_default(), from.optional, &from.items)
        }
        _ => {
            return Err(Failure::invalid_spec(format!(
                "the volume {:?} needs one of configMap and secret",
                volume.name
            )));
        }
    };
    Ok((Reference { kind, name, optional }, items.as_deref().unwrap_or_default()))
}

fn volume<'a>(spec: &'a WasmOperatorSpec, name: &str) -> Result<&'a Volume, Failure> {
    let found = spec.volumes.iter().find(|volume| volume.name == name);
    found
        .ok_or_else(|| Failure::invalid_spec(format!("spec.volumeMounts names {name:?}, which is not in spec.volumes")))
}

/// A volume's files, by their paths in it.
async fn contents(volume: &Volume, objects: &mut Objects<'_>) -> Result<Vec<(String, Bytes)>, Failure> {
    let (object, items) = source(volume)?;
    if items.is_empty() {
        return Ok(objects.data(object).await?.cloned().into_iter().flatten().collect());
    }
    let mut files = Vec::new();
    for item in items {
        if item.path.starts_with('/') || item.path.split('/').any(|part| part == "..") {
            return Err(Failure::invalid_spec(format!("the path {:?} leaves the volume {:?}", item.path, volume.name)));
        }
        files.extend(objects.value(object, &item.key).await?.map(|content| (item.path.clone(), content)));
    }
    Ok(files)
}

pub async fn tree(spec: &WasmOperatorSpec, objects: &mut Objects<'_>) -> Result<FileTree, Failure> {
    if spec.volume_mounts.len() > MAX_MOUNTS {
        return Err(Failure::invalid_spec(format!("spec.volumeMounts has more than {MAX_MOUNTS} entries")));
    }
    let misplaced = |path: &str, error: FileError| Failure::invalid_spec(format!("cannot mount {path:?}: {error}"));
    let mut tree = FileTree::default();
    let mut files = Vec::new();
    for mount in &spec.volume_mounts {
        let at = mount.mount_path.as_str();
        if !at.starts_with('/') {
            return Err(Failure::invalid_spec(format!("the mountPath {at:?} is not absolute")));
        }
        let part = mount.sub_path.as_deref().unwrap_or_default().trim_end_matches('/');
        let before = files.len();
        for (path, content) in contents(volume(spec, &mount.name)?, objects).await? {
            let rest =
                path.strip_prefix(part).filter(|rest| part.is_empty() || rest.is_empty() || rest.starts_with('/'));
            files.extend(rest.map(|rest| (format!("{at}/{rest}"), content)));
        }
        if files.len() == before {
            tree.add_folder(at).map_err(|error| misplaced(at, error))?;
        } else if files.len() > MAX_FILES {
            return Err(Failure::invalid_spec(format!("the mounted volumes have more than {MAX_FILES} files")));
        }
    }
    // Last, so that no mount can replace them.
    files.push((KUBECONFIG.into(), kubeconfig(objects.namespace).into()));
    files.push((NAMESPACE.into(), objects.namespace.to_owned().into()));
    for (path, content) in files {
        tree.add_file(&path, content).map_err(|error| misplaced(&path, error))?;
    }
    Ok(tree)
}

/// Keeps `files` up to date with the mounted objects. If one goes missing, the files stay as they were.
pub async fn follow(host: Arc<Host>, operator: Arc<Operator>, desired: Arc<Desired>, files: Files) {
    let (client, spec) = (&host.setup.client, &desired.spec);
    let mounted = spec.volume_mounts.iter().filter_map(|mount| source(volume(spec, &mount.name).ok()?).ok());
    let watches = mounted.map(|(object, _)| {
        let resource = match object.kind {
            Kind::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
            Kind::Secret => ApiResource::erase::<Secret>(&()),
        };
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), &operator.namespace, &resource);
        let config = watcher::Config::default().fields(&format!("metadata.name={}", object.name));
        let changes = watcher::watcher(api, config).default_backoff().touched_objects();
        changes.filter_map(|change| async { change.ok().map(drop) }).boxed()
    });
    let mut changes = futures::stream::select_all(watches).ready_chunks(MAX_MOUNTS);
    let mut stale = false;
    loop {
        tokio::select! {
            Some(_) = changes.next() => {}
            () = tokio::time::sleep(RETRY), if stale => {}
            else => return,
        }
        match Box::pin(tree(spec, &mut Objects::new(client.clone(), &operator.namespace))).await {
            Ok(tree) => {
                files.replace(tree);
                stale = false;
            }
            Err(failure) if !std::mem::replace(&mut stale, true) => {
                tracing::warn!("{}: its files stay as they were: {}", operator.key(), failure.message);
            }
            Err(_) => {}
        }
    }
}
