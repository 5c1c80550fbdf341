//! `hibernal push --dry-run` and `--diff`: what a push would make, change and prune.

use anyhow::{Result, ensure};
use hibernal_api::manage::{BundleStatus, Object};
use hibernal_apply::{MARK_PREFIX, Objects, Receipt, differ, in_order, readers};
use hibernal_bundle::{Contents, Manifest};
use serde_json::{Value, json};
use similar::TextDiff;

use crate::cluster::Cluster;
use crate::output::{Change, to_yaml};

/// The flags that keep a push from changing anything.
#[derive(clap::Args, Clone, Copy)]
pub struct Preview {
    /// Only list what would be made, changed and pruned
    #[arg(long)]
    dry_run: bool,
    /// Like --dry-run, with the lines that would change. Secrets' values are hidden
    #[arg(long)]
    diff: bool,
}

impl Preview {
    /// Whether either flag is given.
    pub fn is_on(self) -> bool {
        self.dry_run || self.diff
    }

    /// What would become of each object of this version, and of the installed one if that `is_replaced`.
    pub async fn bundle(self, cluster: &Cluster, bundle: &Contents, is_replaced: bool) -> Result<Vec<Change>> {
        let (Contents { index, manifests, .. }, mut changes) = (bundle, Vec::new());
        ensure!(index.values.is_empty(), "the bundle uses the device's values, so only the device can try it");
        let path = format!("/bundles/{}", index.name);
        let status = cluster.ask::<Object<BundleStatus>>(http::Method::GET, &path, Vec::new());
        if let Some(newer) = status.await.ok().and_then(|it| it.status.version).filter(|_| is_replaced) {
            ensure!(
                newer <= index.version,
                "version {} of {} is older than version {newer}",
                index.version,
                index.name
            );
        }
        hibernal_apply::check(&cluster.client, bundle).await?;
        let installed = match Receipt::read(cluster.client.clone(), &index.name).await {
            _ if !is_replaced => Vec::new(),
            Ok(receipt) => receipt.objects,
            Err(error) => {
                cluster.warn(&format!("what would be pruned is not shown: {error}"));
                Vec::new()
            }
        };

        let (mut objects, mut changed) = (Objects::new(cluster.client.clone(), &index.name), Vec::new());
        for manifest in in_order(manifests) {
            let before = objects.snapshot(manifest).await?;
            // The server cannot try what needs another of the bundle's objects.
            let after = objects.send(manifest, index.version, true).await.unwrap_or_else(|_| manifest.value().clone());
            changes.push(self.change(manifest, before.live.as_ref(), Some(&after)));
            changed.extend(differ(before.live.as_ref().unwrap_or_default(), &after).then_some(before));
        }
        for manifest in objects.dropped(&installed, manifests).await? {
            match objects.own(&manifest).await? {
                Some((live, false)) => {
                    changes.push(self.change(&manifest, Some(&live), None));
                    changed.push(objects.snapshot(&manifest).await?);
                }
                Some((_, true)) => changes.push(Change::new(&manifest, Ok("would leave the bundle, and stay".into()))),
                None => {}
            }
        }
        let is_new =
            |program: &Manifest| changed.iter().any(|it| it.live.is_none() && it.object.key() == program.key());
        let restarted =
            readers(manifests, &Vec::from_iter(&changed)).into_iter().filter(|it| is_replaced && !is_new(it));
        changes.extend(restarted.map(|program| Change::new(program, Ok("would be restarted".into()))));
        Ok(changes)
    }

    /// What it means that `object` would go from `before` to `after`.
    pub fn change(self, object: impl ToString, before: Option<&Value>, after: Option<&Value>) -> Change {
        let (mut before, mut after) = (before.map(shown), after.map(shown));
        let message = match (&before, &after) {
            (None, _) => "would be made",
            (_, None) => "would be pruned",
            _ if before == after => "would stay as it is",
            _ => "would be changed",
        };
        let mut change = Change::new(object, Ok(message.into()));
        if self.diff && before != after {
            hide_secrets(before.as_mut(), after.as_mut());
            let [before, after] = [before, after].map(|it| it.map(|it| to_yaml(&it) + "\n").unwrap_or_default());
            change.diff = Some(TextDiff::from_lines(&before, &after).unified_diff().to_string());
        }
        change
    }
}

/// An object without what changes whenever it is written. The last configuration that kubectl applied may quote a Secret.
fn shown(object: &Value) -> Value {
    let (mut object, metadata) = (object.clone(), &object["metadata"]);
    let mut annotations = metadata["annotations"].as_object().cloned().unwrap_or_default();
    annotations.retain(|key, _| !key.starts_with(MARK_PREFIX) && !key.ends_with("/last-applied-configuration"));
    let kept = ["name", "namespace", "labels", "finalizers"].map(|field| (field, metadata[field].clone()));
    let kept = kept.into_iter().chain([("annotations", annotations.into())]);
    object["metadata"] = kept.filter(|(_, value)| !value.is_null() && *value != json!({})).collect();
    object.as_object_mut().map(|fields| fields.remove("status"));
    object.sort_all_objects();
    object
}

fn hide_secrets(before: Option<&mut Value>, after: Option<&mut Value>) {
    let old = before.as_deref().cloned().unwrap_or_default();
    for secret in before.into_iter().chain(after).filter(|object| object["kind"] == "Secret") {
        for field in ["data", "stringData"] {
            for (key, value) in secret.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten() {
                *value = if old[field][key] == *value { "(hidden)" } else { "(hidden, new)" }.into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diff_shows_that_a_secret_changes_and_not_to_what() {
        let secret = |version: &str, data| {
            let annotations =
                json!({"bundle.hibernal.dev/a": version, "kubectl.kubernetes.io/last-applied-configuration": "hush"});
            json!({"kind": "Secret", "metadata": {"resourceVersion": version, "annotations": annotations}, "data": data})
        };
        let change = |after| {
            let before = secret("1", json!({"same": "hush", "other": "hush"}));
            json!(Preview { dry_run: false, diff: true }.change("a", Some(&before), Some(&secret("2", after))))
        };
        assert_eq!(
            change(json!({"same": "hush", "other": "hush"})),
            json!({"object": "a", "ok": true, "message": "would stay as it is"})
        );
        let diff = change(json!({"same": "hush", "other": "hush!"}))["diff"].as_str().unwrap().to_owned();
        let lines: Vec<_> = diff.lines().filter(|line| line.starts_with(['+', '-'])).collect();
        assert!(lines.len() == 2 && lines[1].contains("hidden, new") && !diff.contains("hush"), "{diff}");
    }
}
