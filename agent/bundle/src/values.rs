//! A device's own values in a bundle's manifests.
//!
//! `${values.KEY}` in a string stands for the value, and `$${values.` for the text `${values.`. The manifests are parsed
//! first and a value is not looked into, so whatever it holds stays text.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{Error, Manifest, limits, manifest};

const START: &str = "${values.";

/// Fails unless `key` can name a value.
pub fn check_key(key: &str) -> Result<(), String> {
    if key.len() <= 63 && hibernal_base::name::is_made_of(key, "-_.") {
        return Ok(());
    }
    Err(format!("{key:.80?} is not a value's key; use up to 63 letters, digits, '-', '_' and '.'"))
}

/// The keys that `manifests` use.
pub fn keys(manifests: &[Manifest]) -> Result<BTreeSet<String>, Error> {
    let mut keys = BTreeSet::new();
    for manifest in manifests {
        let mut note = |key: &str| {
            keys.insert(key.to_owned());
            Ok("")
        };
        substitute(&mut manifest.value().clone(), &mut note).map_err(in_object(manifest))?;
    }
    Ok(keys)
}

/// `manifests` with `values` in them.
pub fn fill(manifests: &[Manifest], values: &BTreeMap<String, String>) -> Result<Vec<Manifest>, Error> {
    let missing: Vec<_> = keys(manifests)?.into_iter().filter(|key| !values.contains_key(key)).collect();
    if !missing.is_empty() {
        let advice = "`hibernal config apply --value KEY=TEXT` sets one";
        return Err(Error::Invalid(format!("this device has no value for {}; {advice}", missing.join(", "))));
    }
    let mut added = 0;
    let mut look_up = |key: &str| {
        added += values[key].len() as u64;
        Error::check_size("the sum of the values that are filled in", added, limits::MANIFESTS)
            .map_err(|error| error.to_string())?;
        Ok(values[key].as_str())
    };
    let mut filled = Vec::new();
    for manifest in manifests {
        let mut object = manifest.value().clone();
        let checked = substitute(&mut object, &mut look_up).and_then(|()| Manifest::try_from(object));
        filled.push(checked.map_err(in_object(manifest))?);
    }
    manifest::check_set(&filled).map(|()| filled)
}

fn in_object(manifest: &Manifest) -> impl FnOnce(String) -> Error {
    move |problem| Error::Invalid(format!("{manifest}: {problem}"))
}

fn substitute<'v>(value: &mut Value, look_up: &mut impl FnMut(&str) -> Result<&'v str, String>) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| substitute(item, look_up)),
        Value::Object(fields) => match fields.keys().find(|name| name.contains(START)) {
            Some(name) => Err(format!("{name:.80?} is a field's name, where no value is filled in")),
            None => fields.values_mut().try_for_each(|item| substitute(item, look_up)),
        },
        Value::String(text) => {
            let (mut filled, mut rest) = (String::new(), text.as_str());
            while let Some((before, after)) = rest.split_once(START) {
                if let Some(before) = before.strip_suffix('$') {
                    filled.extend([before, START]);
                    rest = after;
                } else {
                    let key;
                    (key, rest) =
                        after.split_once('}').ok_or_else(|| format!("{START}{after:.40} has no closing }}"))?;
                    check_key(key)?;
                    filled.extend([before, look_up(key)?]);
                }
            }
            *text = filled + rest;
            Ok(())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn filled(name: &str, data: Value, value: &str) -> Result<Value, String> {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
        let values = [("a".into(), value.into()), ("b".into(), "B".into())].into();
        let all = fill(&[object.try_into().unwrap()], &values).map_err(|error| error.to_string())?;
        Ok(all[0].value()["data"].clone())
    }

    #[test]
    fn any_value_stays_text() {
        let pieces = ["\"", "'", "\n", "\\", "$", "{", "}", "${values.b}", "$${values.", ": ", "---", "é", "\u{1b}"];
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let value: String = (0..rng.usize(..8)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            let data = filled("x", json!({"k": ["<${values.a}${values.b}>", 1]}), &value);
            assert_eq!(data, Ok(json!({"k": [format!("<{value}B>"), 1]})), "seed {seed}");
        }
    }

    #[test]
    fn other_dollars_are_left_alone() {
        let data = filled("x", json!("$HOME ${HOME} $$ $${values.c} ${value.a}"), "");
        assert_eq!(data, Ok(json!("$HOME ${HOME} $$ ${values.c} ${value.a}")));
    }

    #[test]
    fn what_cannot_be_filled_in_is_named() {
        for (name, data, value, cause) in [
            ("x", json!("${values.z} ${values.c}"), "", "no value for c, z"),
            ("x", json!("${values.a"), "", "has no closing }"),
            ("x", json!("${values.a b}"), "", "is not a value's key"),
            ("x", json!({"${values.a}": ""}), "", "is a field's name"),
            ("${values.a}", json!({}), "../secrets/x", "is not a valid metadata.name"),
            ("x", json!("${values.a}".repeat(9000)), &"x".repeat(1000), "is too large"),
        ] {
            let error = filled(name, data, value).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
