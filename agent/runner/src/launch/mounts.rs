//! Lays a guest's files out, and keeps them up to date.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hibernal_api::{Failure, Volume, VolumeMount, WasmOperatorSpec};
use hibernal_ingress::CertificateFiles;
use hibernal_sandbox::{FileError, FileTree, Files, Scratch};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::changes::Changes;
use super::fields::Fields;
use super::in_cluster;
use super::objects::Objects;
use super::tokens::Tokens;
use super::volumes::{Source, sources};
use crate::api_server::ApiServer;

const MAX_MOUNTS: usize = 32;
const MAX_SOURCES: usize = 128;
const MAX_FILES: usize = 4096;
const RETRY: Duration = Duration::from_secs(30);

fn misplaced(path: &str, error: FileError) -> Failure {
    Failure::invalid_spec(format!("cannot mount {path:?}: {error}"))
}

fn part(mount: &VolumeMount) -> &str {
    mount.sub_path.as_deref().unwrap_or_default().trim_end_matches('/')
}

/// Each mount with its volume.
fn mounted(spec: &WasmOperatorSpec) -> Result<Vec<(&VolumeMount, &Volume)>, Failure> {
    if spec.volume_mounts.len() > MAX_MOUNTS {
        return Err(Failure::invalid_spec(format!("spec.volumeMounts has more than {MAX_MOUNTS} entries")));
    }
    let (mut all, mut source_count) = (Vec::new(), 0);
    for mount @ VolumeMount { name, mount_path, .. } in &spec.volume_mounts {
        let volume = spec.volumes.iter().find(|volume| volume.name == *name);
        let volume = volume.ok_or_else(|| format!("spec.volumeMounts names {name:?}, which is not in spec.volumes"));
        let volume = volume.map_err(Failure::invalid_spec)?;
        source_count += sources(volume)?.len();
        if source_count > MAX_SOURCES {
            return Err(Failure::invalid_spec(format!("the mounted volumes have more than {MAX_SOURCES} sources")));
        }
        if !mount_path.starts_with('/') {
            return Err(Failure::invalid_spec(format!("the mountPath {mount_path:?} is not absolute")));
        }
        all.push((mount, volume));
    }
    Ok(all)
}

/// The folders that the guest may write to.
pub fn scratch(spec: &WasmOperatorSpec, quota: u64) -> Result<Scratch, Failure> {
    let (mut scratch, mut earlier) = (Scratch::new(quota), Vec::<&VolumeMount>::new());
    for (mount, _) in mounted(spec)?.into_iter().filter(|(_, volume)| volume.empty_dir.is_some()) {
        let holds = |one, other| Path::new(part(other)).starts_with(part(one));
        if earlier.iter().any(|other| other.name == mount.name && (holds(mount, other) || holds(other, mount))) {
            return Err(Failure::invalid_spec(format!("the emptyDir {:?} can be seen at one path only", mount.name)));
        }
        earlier.push(mount);
        if mount.read_only != Some(true) {
            scratch.add_root(&mount.mount_path).map_err(|error| misplaced(&mount.mount_path, error))?;
        }
    }
    Ok(scratch)
}

/// All that a guest's read-only files are made from.
pub struct Mounts {
    pub api: Arc<ApiServer>,
    pub changes: Arc<Changes>,
    pub fields: Fields,
    pub certificate: Option<CertificateFiles>,
    /// The program expects all that a Pod has.
    pub is_adapted: bool,
    pub tokens: Tokens,
}

impl Mounts {
    pub async fn tree(&mut self, objects: &mut Objects<'_>) -> Result<FileTree, Failure> {
        let (desired, mut tree, mut files) = (self.fields.desired.clone(), FileTree::default(), Vec::new());
        for (mount, volume) in mounted(&desired.spec)? {
            let (at, part, before) = (mount.mount_path.as_str(), part(mount), files.len());
            for (path, content) in self.contents(volume, objects).await? {
                let rest =
                    path.strip_prefix(part).filter(|rest| part.is_empty() || rest.is_empty() || rest.starts_with('/'));
                files.extend(rest.map(|rest| (format!("{at}/{rest}"), content)));
            }
            if files.len() > MAX_FILES {
                return Err(Failure::invalid_spec(format!("the mounted volumes have more than {MAX_FILES} files")));
            }
            if files.len() == before && (volume.empty_dir.is_none() || mount.read_only == Some(true)) {
                tree.add_folder(at).map_err(|error| misplaced(at, error))?;
            }
        }
        // Last, so that no mount can replace them.
        files.extend(in_cluster::fixed_files(objects.namespace).map(|(path, text)| (path, text.into())));
        for (path, content) in files {
            tree.add_file(&path, content).map_err(|error| misplaced(&path, error))?;
        }
        if self.is_adapted {
            for (path, text) in in_cluster::pod_files(&self.fields.operator.identity(&desired), &self.api.config) {
                if !tree.has(&path) {
                    tree.add_file(&path, text).map_err(|error| misplaced(&path, error))?;
                }
            }
        }
        Ok(tree)
    }

    /// A volume's files, by their paths in it.
    async fn contents(&mut self, volume: &Volume, objects: &mut Objects<'_>) -> Result<Vec<(String, Bytes)>, Failure> {
        let invalid = |cause: String| Failure::invalid_spec(format!("the volume {:?}: {cause}", volume.name));
        let mut files = Vec::new();
        for source in sources(volume)? {
            match source {
                Source::Object(object, []) => files.extend(objects.data(object).await?.cloned().into_iter().flatten()),
                Source::Object(object, items) => {
                    for item in items {
                        files.extend(
                            objects.value(object, &item.key).await?.map(|content| (item.path.clone(), content)),
                        );
                    }
                }
                Source::Fields(items) => {
                    for item in items {
                        let text = match (&item.field_ref, &item.resource_field_ref) {
                            (Some(field), None) => self.fields.field(&field.field_path),
                            (None, Some(resource)) => self.fields.resource(resource),
                            _ => Err("give one of fieldRef and resourceFieldRef".into()),
                        };
                        files.push((item.path.clone(), text.map_err(invalid)?.into()));
                    }
                }
                Source::Token(wanted) => {
                    let identity = self.fields.operator.identity(&self.fields.desired);
                    files.push((wanted.path.clone(), self.tokens.get(&self.api.client, &identity, wanted).await?));
                }
                Source::Certificate => {
                    let certificate =
                        self.certificate.as_mut().ok_or_else(|| invalid("it needs spec.network.listen".into()))?;
                    files.extend(certificate.current().await);
                }
            }
        }
        match files.iter().find(|(path, _)| path.starts_with('/') || path.split('/').any(|part| part == "..")) {
            Some((path, _)) => {
                Err(Failure::invalid_spec(format!("the path {path:?} leaves the volume {:?}", volume.name)))
            }
            None => Ok(files),
        }
    }

    /// Keeps `files` up to date. If something that they are made from goes missing, they stay as they were.
    pub async fn follow(mut self: Box<Self>, files: Files) {
        let (api, operator, first) = (self.api.clone(), self.fields.operator.clone(), self.fields.desired.clone());
        let all = mounted(&first.spec).into_iter().flatten().filter_map(|(_, volume)| sources(volume).ok()).flatten();
        let changed = Arc::new(Notify::new());
        for source in all {
            if let Source::Object(object, _) = source {
                self.changes.subscribe(&operator.id.namespace, object, &changed);
                // It may have changed since it was read.
                changed.notify_one();
            }
        }
        let (mut desired, mut retry_at) = (operator.desired.subscribe(), None);
        loop {
            let due = retry_at.or(self.tokens.stale_at());
            tokio::select! {
                () = changed.notified() => {}
                Ok(()) = desired.changed() => match desired.borrow().clone().filter(|new| new.continues(&first)) {
                    Some(new) => self.fields.desired = new,
                    None => continue,
                },
                () = async { if let Some(files) = &mut self.certificate { files.changed().await } else { pending().await } } => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
            let _turn = api.lookups.acquire().await;
            match Box::pin(self.tree(&mut Objects::new(api.client.clone(), &operator.id.namespace))).await {
                Ok(tree) => {
                    files.replace(tree);
                    retry_at = None;
                }
                Err(failure) if retry_at.replace(Instant::now() + RETRY).is_none() => {
                    tracing::warn!("{}: its files stay as they were: {}", operator.key(), failure.message);
                }
                Err(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_empty_dir_may_be_mounted_in_parts_but_no_part_twice() {
        for (parts, is_valid) in [(["a", "b"], true), (["a", "ab"], true), (["", "a"], false), (["a/b", "a"], false)] {
            let mounts = parts.map(|part| json!({"name": "v", "mountPath": format!("/in-{part}"), "subPath": part}));
            let spec = json!({"module": {}, "volumes": [{"name": "v", "emptyDir": {}}], "volumeMounts": mounts});
            assert_eq!(scratch(&serde_json::from_value(spec).unwrap(), 1).is_ok(), is_valid, "{parts:?}");
        }
    }
}
