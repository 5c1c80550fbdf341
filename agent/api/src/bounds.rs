//! The limits on every value of a `WasmOperator` that has none of its own.
//!
//! The CRD states them. They are checked again when a resource is read, because an older CRD may have let it in.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use serde_json::Value;

use crate::units::MAX_AMOUNT_CHARS;

/// In a list or a map.
const MAX_ENTRIES: usize = 4096;
const MAX_LEVELS: usize = 16;

/// Arguments and values carry users' data. Other text is a name or a path.
fn max_chars(field: &str) -> usize {
    if matches!(field, "args" | "value") { 2 << 20 } else { 4096 }
}

/// Writes the limits into the schema of `field`, and of all below it.
pub(crate) fn impose(field: &str, schema: &mut JSONSchemaProps) {
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        schema.max_items.get_or_insert(MAX_ENTRIES as i64);
        impose(field, items);
    } else if let Some(JSONSchemaPropsOrBool::Schema(values)) = &mut schema.additional_properties {
        schema.max_properties.get_or_insert(MAX_ENTRIES as i64);
        impose(field, values);
    } else if schema.type_.is_none() && schema.x_kubernetes_preserve_unknown_fields == Some(true) {
        (schema.max_length, schema.max_items, schema.max_properties) =
            (Some(MAX_AMOUNT_CHARS as i64), Some(0), Some(0));
    } else if schema.type_.as_deref().is_none_or(|kind| kind == "string") && schema.enum_.is_none() {
        schema.max_length.get_or_insert(max_chars(field) as i64);
    }
    schema.properties.iter_mut().flatten().for_each(|(name, schema)| impose(name, schema));
}

/// Removes the fields of `spec` that break a limit. Gives the path within the first, and the cause.
pub(crate) fn remove_excess(spec: &mut Value) -> Option<String> {
    let mut first = None;
    spec.as_object_mut()?.retain(|name, value| {
        let Some(cause) = excess(name, value, 0) else { return true };
        first.get_or_insert(format!(".{name}{cause}"));
        false
    });
    first
}

fn excess(field: &str, value: &Value, level: usize) -> Option<String> {
    let entries = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len()));
    match value {
        _ if level > MAX_LEVELS => Some(": it is nested too deeply".into()),
        _ if entries > Some(MAX_ENTRIES) => Some(format!(": it has more than {MAX_ENTRIES} entries")),
        Value::String(text) if text.chars().count() > max_chars(field) => {
            Some(format!(": it is longer than {} characters", max_chars(field)))
        }
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(at, item)| Some(format!("[{at}]{}", excess(field, item, level + 1)?)))
        }
        Value::Object(fields) => {
            fields.iter().find_map(|(name, value)| Some(format!(".{name:.64}{}", excess(name, value, level + 1)?)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn check(path: &str, schema: &Value) {
        let needs: &[&str] = match schema["type"].as_str() {
            Some("string") => &["maxLength", "enum"],
            Some("array") => &["maxItems"],
            Some("integer") => &["maximum", "format"],
            Some("object") if schema["additionalProperties"].is_object() => &["maxProperties"],
            Some("object" | "boolean") => &["type"],
            _ => &["maxLength"],
        };
        assert!(needs.iter().any(|limit| schema.get(limit).is_some()), "{path} has no bound");
        let inner = ["items", "additionalProperties"].into_iter().filter_map(|key| schema.get(key));
        inner.for_each(|inner| check(path, inner));
        for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
            check(&format!("{path}.{name}"), inner);
        }
    }

    #[test]
    fn every_value_in_the_definition_is_bounded() {
        check("", &json!(crate::WasmOperator::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
    }
}
