//! Kubernetes objects, from the YAML that people write to the JSON that a bundle holds.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use hibernal_base::Digest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::read_text_from;
use crate::{Error, limits};

/// Metadata that `kubectl get -o yaml` prints, and that means nothing in another cluster.
const SERVER_METADATA: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// A Kubernetes object that has an API version, a kind and a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Manifest(Value);

/// What makes two manifests the same object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectKey {
    group: String,
    kind: String,
    namespace: String,
    name: String,
}

impl TryFrom<Value> for Manifest {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if !value.is_object() {
            return Err("this is not a Kubernetes object, which is a mapping with apiVersion, kind and metadata".into());
        }
        // These fields end up in request paths, so each must stay the path segments that it looks like.
        for (field, required, segments) in
            [("apiVersion", true, 2), ("kind", true, 1), ("metadata.name", true, 1), ("metadata.namespace", false, 1)]
        {
            let segment = |text: &str| {
                !matches!(text, "" | "." | "..") && text.chars().all(|c| c.is_ascii_graphic() && !"%?#\\".contains(c))
            };
            match field.split('.').fold(&value, |value, key| &value[key]) {
                Value::Null if required => return Err(format!("{field} is missing")),
                Value::Null => {}
                Value::String(text) if text.is_empty() && !required => {}
                Value::String(text) if text.split('/').count() <= segments && text.split('/').all(segment) => {}
                Value::String(text) => return Err(format!("{text:?} is not a valid {field}")),
                _ => return Err(format!("{field} must be a string; put it in quotes")),
            }
        }
        if !matches!(value["metadata"]["annotations"], Value::Null | Value::Object(_)) {
            return Err("metadata.annotations must be a mapping".into());
        }
        Ok(Self(value))
    }
}

impl Manifest {
    /// The whole object.
    pub fn value(&self) -> &Value {
        &self.0
    }

    /// The API group, which is empty for core kinds, and the version.
    pub fn group_version(&self) -> (&str, &str) {
        let api_version = self.0["apiVersion"].as_str().unwrap_or_default();
        api_version.split_once('/').unwrap_or(("", api_version))
    }

    /// The kind.
    pub fn kind(&self) -> &str {
        self.0["kind"].as_str().unwrap_or_default()
    }

    /// The name.
    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The namespace that the object goes to if its kind has namespaces: the stated one, or `default`.
    pub fn namespace(&self) -> &str {
        self.stated_namespace().unwrap_or("default")
    }

    fn stated_namespace(&self) -> Option<&str> {
        self.0["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty())
    }

    /// Whether the object is of this group and kind.
    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.group_version().0 == group && self.kind() == kind
    }

    /// Whether this is a WasmOperator.
    pub fn is_operator(&self) -> bool {
        self.is("hibernal.dev", "WasmOperator")
    }

    /// Whether this is a CustomResourceDefinition.
    pub fn is_definition(&self) -> bool {
        self.is("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    /// Whether this is the CustomResourceDefinition of `other`'s kind.
    pub fn defines(&self, other: &Self) -> bool {
        let spec = &self.0["spec"];
        self.is_definition() && spec["group"] == other.group_version().0 && spec["names"]["kind"] == other.kind()
    }

    /// The module that a WasmOperator names by digest alone, and so expects in the store.
    pub fn stored_module(&self) -> Result<Option<Digest>, Error> {
        let module = &self.0["spec"]["module"];
        if !self.is_operator() || module["url"].as_str().is_some_and(|url| !url.is_empty()) {
            return Ok(None);
        }
        match module["digest"].as_str().map(str::parse) {
            Some(Ok(digest)) => Ok(Some(digest)),
            Some(Err(error)) => Err(Error::Invalid(format!("{self}: spec.module.digest: {error}"))),
            None => Err(Error::Invalid(format!("{self}: spec.module needs a digest or a url"))),
        }
    }

    /// The object's identity.
    pub fn key(&self) -> ObjectKey {
        ObjectKey {
            group: self.group_version().0.into(),
            kind: self.kind().into(),
            namespace: self.namespace().into(),
            name: self.name().into(),
        }
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.stated_namespace() {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind(), self.name()),
            None => write!(f, "{} {}", self.kind(), self.name()),
        }
    }
}

/// Fails unless these objects can be one bundle's.
pub(crate) fn check_set(manifests: &[Manifest]) -> Result<(), Error> {
    if manifests.len() > limits::OBJECTS {
        return Err(Error::Invalid(format!(
            "{} objects are too many: the limit is {}",
            manifests.len(),
            limits::OBJECTS
        )));
    }
    let mut seen = BTreeSet::new();
    for manifest in manifests {
        if !seen.insert(manifest.key()) {
            return Err(Error::Invalid(format!("{manifest} is defined twice; keep one")));
        }
        manifest.stored_module()?;
    }
    Ok(())
}

/// Reads the objects in a YAML or JSON file, as kubectl would: empty documents are skipped and a `List` is opened.
pub fn parse_manifests(path: &Path) -> Result<Vec<Manifest>, Error> {
    parse_manifests_from(File::open(path).map_err(Error::file("read", path))?, path)
}

/// The same from `source`, which errors call `path`.
pub fn parse_manifests_from(source: impl Read, path: &Path) -> Result<Vec<Manifest>, Error> {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = limits::DEPTH;
    budget.max_documents = 4 * limits::OBJECTS;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.legacy_octal_numbers = true;
    // A snippet could show a Secret's value.
    options.with_snippet = false;
    // Files that were saved with a byte order mark and then joined have one after each separator.
    let text = read_text_from(source, path, limits::MANIFESTS)?.replace("\n\u{feff}", "\n");
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text, options)
        .map_err(|error| Error::bad_file(path, error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))?;

    let objects = documents.into_iter().flat_map(|mut document| {
        let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        match document.get_mut("items").and_then(Value::as_array_mut) {
            Some(items) if is_list => std::mem::take(items),
            _ => vec![document],
        }
    });
    let numbered = objects.filter(|object| !object.as_object().is_some_and(serde_json::Map::is_empty)).zip(1..);
    numbered
        .map(|(object, number)| {
            Manifest::try_from(tidy(object))
                .map_err(|problem| Error::bad_file(path, format!("object {number}: {problem}")))
        })
        .collect()
}

/// Drops what only a server may set, and orders the keys.
fn tidy(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, _| !SERVER_METADATA.contains(&key.as_str()));
    }
    object.sort_all_objects();
    object
}
