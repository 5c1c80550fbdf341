//! A guest's arguments and environment, by a Pod's rules.

use std::collections::BTreeMap;

use hibernal_api::Amount;
use k8s_openapi::api::core::v1::{EnvVarSource, ResourceFieldSelector};

use super::objects::{Kind, Objects, Reference};
use super::volumes::KUBECONFIG;
use crate::failure::Failure;
use crate::operator::{Desired, Operator};

/// The most bytes of arguments and environment, as on Linux.
const MAX_BYTES: usize = 2 << 20;

/// What `fieldRef` and `resourceFieldRef` can name.
pub struct Fields<'a> {
    pub operator: &'a Operator,
    pub desired: &'a Desired,
    pub node: &'a str,
    pub memory_limit: u64,
    pub cpu: Option<f64>,
}

impl Fields<'_> {
    fn field(&self, path: &str) -> Result<String, String> {
        let entry = |prefix, map: &BTreeMap<String, String>| {
            let key = path.strip_prefix(prefix)?.strip_prefix("['")?.strip_suffix("']")?;
            Some(map.get(key).cloned().unwrap_or_default())
        };
        match path {
            "metadata.name" => Ok(self.operator.name.clone()),
            "metadata.namespace" => Ok(self.operator.namespace.clone()),
            "metadata.uid" => Ok(self.operator.uid.clone()),
            "spec.nodeName" => Ok(self.node.into()),
            "spec.serviceAccountName" => Ok(self.desired.spec.service_account().into()),
            _ => entry("metadata.labels", &self.desired.labels)
                .or_else(|| entry("metadata.annotations", &self.desired.annotations))
                .ok_or_else(|| format!("an operator has no field {path:?}")),
        }
    }

    fn resource(&self, selector: &ResourceFieldSelector) -> Result<String, String> {
        let amount = match selector.resource.as_str() {
            "limits.memory" => self.memory_limit as f64,
            // A guest has one thread, so one core is all that it can use.
            "limits.cpu" => self.cpu.unwrap_or(1.0),
            "limits.ephemeral-storage" => self.desired.spec.resources.limits.scratch_bytes().unwrap_or_default() as f64,
            other => return Err(format!("an operator has no resource {other:?}; use a limit, such as limits.memory")),
        };
        let divisor = selector.divisor.as_ref().map(|divisor| divisor.0.as_str()).filter(|divisor| *divisor != "0");
        let divisor = Amount::from(divisor.unwrap_or("1")).value().map_err(|error| error.to_string())?;
        // Rounded up, but not by the error of floating point.
        Ok(((amount / divisor - 1e-6).ceil() as u64).to_string())
    }
}

/// The arguments, starting with the operator's name, and the environment, in which `given` is the host's to set.
pub async fn resolve(
    fields: &Fields<'_>,
    given: Option<(String, String)>,
    objects: &mut Objects<'_>,
) -> Result<(Vec<String>, Vec<(String, String)>), Failure> {
    let mut room = MAX_BYTES;
    let mut admit = |what: &str, text: String| {
        room = room.checked_sub(text.len()).ok_or_else(|| {
            Failure::invalid_spec(format!("{what} takes the arguments and environment over {} MiB", MAX_BYTES >> 20))
        })?;
        if text.contains('\0') { Err(Failure::invalid_spec(format!("{what} contains a NUL byte"))) } else { Ok(text) }
    };

    let mut env = BTreeMap::new();
    for var in &fields.desired.spec.env {
        let what = format!("the variable {:?}", var.name);
        if var.name.is_empty() || var.name.contains(['=', '\0']) {
            return Err(Failure::invalid_spec(format!("{what} needs a name that has no '='")));
        }
        let value = match (var.value.as_deref().unwrap_or_default(), &var.value_from) {
            (value, None) => Some(expand(value, &env)),
            ("", Some(source)) => look_up(&what, source, fields, objects).await?,
            _ => return Err(Failure::invalid_spec(format!("{what} has both value and valueFrom"))),
        };
        if let Some(value) = value {
            env.insert(var.name.clone(), admit(&what, value)?);
        }
    }
    env.insert("KUBECONFIG".into(), KUBECONFIG.into());
    env.extend(given);

    let mut args = vec![fields.operator.name.clone()];
    for arg in &fields.desired.spec.args {
        args.push(admit("spec.args", expand(arg, &env))?);
    }
    Ok((args, env.into_iter().collect()))
}

async fn look_up(
    what: &str,
    source: &EnvVarSource,
    fields: &Fields<'_>,
    objects: &mut Objects<'_>,
) -> Result<Option<String>, Failure> {
    let invalid = |cause: String| Failure::invalid_spec(format!("{what}: {cause}"));
    let EnvVarSource { config_map_key_ref, secret_key_ref, field_ref, resource_field_ref, .. } = source;
    let (object, key) = match (config_map_key_ref, secret_key_ref, field_ref, resource_field_ref) {
        (Some(at), None, None, None) => {
            (Reference { kind: Kind::ConfigMap, name: &at.name, optional: at.optional }, &at.key)
        }
        (None, Some(at), None, None) => {
            (Reference { kind: Kind::Secret, name: &at.name, optional: at.optional }, &at.key)
        }
        (None, None, Some(field), None) => return fields.field(&field.field_path).map(Some).map_err(invalid),
        (None, None, None, Some(resource)) => return fields.resource(resource).map(Some).map_err(invalid),
        _ => return Err(invalid("give one of configMapKeyRef, secretKeyRef, fieldRef and resourceFieldRef".into())),
    };
    let Some(bytes) = objects.value(object, key).await? else { return Ok(None) };
    let text = String::from_utf8(bytes.into());
    text.map(Some).map_err(|_| invalid(format!("the key {key:?} of {object} is not UTF-8; mount it as a file")))
}

/// Replaces `$(NAME)` where the name is known, and `$$` by `$`. It stops early once the result is over the limit.
fn expand(mut text: &str, env: &BTreeMap<String, String>) -> String {
    let mut expanded = String::new();
    // Once no bracket is left to close a reference, none is searched for again.
    let mut closable = true;
    while let Some((before, after)) = text.split_once('$').filter(|_| expanded.len() <= MAX_BYTES) {
        expanded.push_str(before);
        let opened = after.strip_prefix('(').filter(|_| closable);
        let reference = opened.and_then(|opened| opened.split_once(')'));
        closable &= opened.is_some() == reference.is_some();
        text = if let Some((name, rest)) = reference {
            expanded.push_str(env.get(name).map_or(&text[before.len()..text.len() - rest.len()], String::as_str));
            rest
        } else {
            expanded.push('$');
            after.strip_prefix('$').unwrap_or(after)
        };
    }
    expanded + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_expand_as_in_a_pod() {
        let env = BTreeMap::from([("A".into(), "1".into()), ("B".into(), "$(A)".into())]);
        for (text, expanded) in [
            ("x$(A)y$(A)", "x1y1"),
            ("$(B)", "$(A)"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$1"),
            ("$(UNSET)$(A)", "$(UNSET)1"),
            ("$A ${A} $(A $$ $", "$A ${A} $(A $ $"),
        ] {
            assert_eq!(expand(text, &env), expanded);
        }
    }

    #[test]
    fn expansion_stops_soon_after_the_limit() {
        let env = BTreeMap::from([("A".into(), "x".repeat(1 << 20))]);
        assert!((MAX_BYTES..2 * MAX_BYTES).contains(&expand(&"$(A)".repeat(100_000), &env).len()));
    }
}
