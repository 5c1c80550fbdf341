//! Gives one operator another module, with the user's own credentials, and puts the old one back if it fails.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use hibernal_api::{PREVIOUS_MODULE, WasmOperator};
use hibernal_bundle::Manifest;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Map, Value, json};

use super::list::short;
use crate::cluster::Cluster;
use crate::terminal::{self, explain};

const FIELD_MANAGER: &str = "hibernal";
/// A module may have to be compiled on a slow board.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How long to wait for a changed operator.
#[derive(clap::Args, Default, PartialEq)]
pub struct Wait {
    /// Put the previous module back if the operator is not Ready after this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Return at once, and leave the new module whatever becomes of it
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
}

/// An operator as it was before a change. It is handled as JSON, so fields that this program does not know survive.
pub struct Rollout<'a> {
    cluster: &'a Cluster,
    api: Api<DynamicObject>,
    name: &'a str,
    before: Option<DynamicObject>,
}

impl<'a> Rollout<'a> {
    /// Reads the operator, which need not exist.
    pub async fn prepare(cluster: &'a Cluster, name: &'a str) -> Result<Self> {
        let api = Api::namespaced_with(cluster.client.clone(), &cluster.namespace, &resource());
        let before = match api.get(name).await {
            Ok(operator) => Some(operator),
            Err(kube::Error::Api(status))
                if status.details.as_ref().is_some_and(|it| it.name == name) && status.code == 404 =>
            {
                None
            }
            Err(error) => return Err(cluster.diagnose(error)),
        };
        Ok(Self { cluster, api, name, before })
    }

    /// The `spec.module` that the last push or rollback replaced.
    pub fn previous_module(&self) -> Result<Value> {
        let before =
            self.before.as_ref().with_context(|| format!("not found in namespace {:?}", self.cluster.namespace))?;
        let recorded = before
            .annotations()
            .get(PREVIOUS_MODULE)
            .context("no push has replaced its module; if it came in a bundle, use `hibernal rollback bundle/NAME`")?;
        let module: Map<_, _> =
            serde_json::from_str(recorded).with_context(|| format!("its annotation {PREVIOUS_MODULE} is damaged"))?;
        Ok(module.into())
    }

    /// Asks the API server whether it would accept the change. `edit` gives the spec's fields to replace.
    /// Gives the operator as it is, and as it would be.
    pub async fn rehearse(&self, edit: impl Fn(&Value) -> Map<String, Value>) -> Result<(Option<Value>, Value)> {
        Ok((self.before.as_ref().map(|before| json!(before)), json!(self.write(&edit(self.spec()), true).await?)))
    }

    /// Makes the change, waits for its result, and says what was done.
    pub async fn perform(&self, edit: impl Fn(&Value) -> Map<String, Value>, wait: &Wait) -> Result<String> {
        let fields = edit(self.spec());
        let after = self.write(&fields, false).await?;
        let module = &fields["module"];
        let module =
            module["digest"].as_str().map(short).or(module["url"].as_str().map(Into::into)).unwrap_or_default();
        let changed = self.before.as_ref().filter(|before| before.metadata.generation != after.metadata.generation);
        let done = match (&self.before, changed) {
            (None, _) => format!("created with module {module}"),
            (_, Some(_)) => format!("updated to module {module}"),
            (_, None) => format!("has module {module} already"),
        };
        if after.data["spec"]["suspend"] == true {
            return Ok(done + "; it is suspended");
        } else if wait.no_wait {
            return Ok(done);
        }

        let _waiting = terminal::spinner(&self.cluster.label("waiting for the operator"));
        let timeout = wait.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let operator = Manifest::try_from(json!(after)).map_err(anyhow::Error::msg)?;
        match (hibernal_apply::wait_ready(&self.cluster.client, &[&operator], timeout).await, changed) {
            (Ok(()), _) => Ok(done),
            (Err(cause), None) => bail!("{done}, but {cause}; see `hibernal logs {}`", self.name),
            (Err(cause), Some(before)) => Err(match self.undo(before, &after, &fields).await {
                Ok(()) => anyhow!("{cause}; the previous module is back"),
                Err(error) => anyhow!("{cause}; the previous module could not be put back: {}", explain(&error)),
            }),
        }
    }

    fn spec(&self) -> &Value {
        self.before.as_ref().map_or(&Value::Null, |before| &before.data["spec"])
    }

    async fn write(&self, fields: &Map<String, Value>, dry_run: bool) -> Result<DynamicObject> {
        let written = if self.before.is_some() {
            let mut patch = json!({"spec": replacing(self.spec(), fields)});
            if fields["module"] != self.spec()["module"] {
                patch["metadata"] = json!({"annotations": {PREVIOUS_MODULE: self.spec()["module"].to_string()}});
            }
            self.api.patch(self.name, &PatchParams { dry_run, ..patch_params() }, &Patch::Merge(patch)).await
        } else {
            let operator = DynamicObject::new(self.name, &resource()).data(json!({"spec": fields}));
            self.api.create(&PostParams { dry_run, field_manager: Some(FIELD_MANAGER.into()) }, &operator).await
        };
        written.map_err(|error| self.cluster.diagnose(error))
    }

    async fn undo(&self, before: &DynamicObject, after: &DynamicObject, fields: &Map<String, Value>) -> Result<()> {
        let now = self.api.get(self.name).await?;
        if (&now.metadata.uid, now.metadata.generation) != (&after.metadata.uid, after.metadata.generation) {
            bail!("someone else has changed the operator meanwhile");
        }
        let old = fields.keys().map(|key| (key.clone(), before.data["spec"][key].clone())).collect();
        let patch = json!({
            "metadata": {"annotations": {PREVIOUS_MODULE: before.annotations().get(PREVIOUS_MODULE)}},
            "spec": replacing(&now.data["spec"], &old),
        });
        self.api.patch(self.name, &patch_params(), &Patch::Merge(patch)).await?;
        Ok(())
    }
}

fn resource() -> ApiResource {
    ApiResource::erase::<WasmOperator>(&())
}

/// The parameters of this program's own patches.
pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() }
}

/// The merge patch that replaces these fields of `spec`, where a plain one would merge a new module into the old.
fn replacing(spec: &Value, fields: &Map<String, Value>) -> Map<String, Value> {
    let mut patch = fields.clone();
    for (key, new) in &mut patch {
        if let (Some(old), Some(new)) = (spec[key].as_object(), new.as_object_mut()) {
            for name in old.keys() {
                new.entry(name).or_insert(Value::Null);
            }
        }
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_module_does_not_inherit_the_old_url() {
        let spec = json!({"module": {"url": "oci://old", "digest": "old"}, "suspend": false});
        let fields = json!({"module": {"digest": "new"}, "env": null});
        let patch = Value::from(replacing(&spec, fields.as_object().unwrap()));
        assert_eq!(patch, json!({"module": {"url": null, "digest": "new"}, "env": null}));
    }
}
