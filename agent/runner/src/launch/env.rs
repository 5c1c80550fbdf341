//! A guest's arguments and environment, by a Pod's rules.

use std::collections::BTreeMap;

use hibernal_api::Failure;
use k8s_openapi::api::core::v1::{EnvFromSource, EnvVarSource};

use super::fields::Fields;
use super::in_cluster::KUBECONFIG;
use super::objects::{Kind, Objects, Reference};

/// The most bytes of arguments and environment, as on Linux.
const MAX_BYTES: usize = 2 << 20;

/// The arguments, starting with the operator's name, and the environment. The spec can change `defaults`, but `given`
/// is the host's to set.
pub async fn resolve(
    fields: &Fields,
    defaults: impl IntoIterator<Item = (String, String)>,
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

    let mut env = BTreeMap::from_iter(defaults);
    for source in &fields.desired.spec.env_from {
        let (object, prefix) = (whole_object(source)?, source.prefix.as_deref().unwrap_or_default());
        if prefix.contains('=') {
            return Err(Failure::invalid_spec(format!("the prefix {prefix:?} in spec.envFrom has an '='")));
        }
        for (key, bytes) in objects.data(object).await?.into_iter().flatten() {
            let value = match text(object, key, bytes) {
                // As in a Pod, a ConfigMap's binary data is passed over.
                Err(_) if object.kind == Kind::ConfigMap => continue,
                value => value?,
            };
            env.insert(admit("spec.envFrom", format!("{prefix}{key}"))?, admit("spec.envFrom", value)?);
        }
    }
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

    let mut args = vec![fields.operator.id.name.clone()];
    for arg in &fields.desired.spec.args {
        args.push(admit("spec.args", expand(arg, &env))?);
    }
    Ok((args, env.into_iter().collect()))
}

async fn look_up(
    what: &str,
    source: &EnvVarSource,
    fields: &Fields,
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
    objects.value(object, key).await?.map(|bytes| text(object, key, &bytes)).transpose()
}

fn whole_object(source: &EnvFromSource) -> Result<Reference<'_>, Failure> {
    match (&source.config_map_ref, &source.secret_ref) {
        (Some(from), None) => Ok(Reference { kind: Kind::ConfigMap, name: &from.name, optional: from.optional }),
        (None, Some(from)) => Ok(Reference { kind: Kind::Secret, name: &from.name, optional: from.optional }),
        _ => Err(Failure::invalid_spec("each entry of spec.envFrom needs one of configMapRef and secretRef")),
    }
}

fn text(object: Reference<'_>, key: &str, bytes: &[u8]) -> Result<String, Failure> {
    let not_text = |_| Failure::invalid_spec(format!("the key {key:?} of {object} is not UTF-8; mount it as a file"));
    String::from_utf8(bytes.into()).map_err(not_text)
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
