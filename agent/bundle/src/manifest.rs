//! Kubernetes objects, from the YAML that people write to the JSON that a bundle holds.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use hibernal_base::{Digest, drives_terminal};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::read_text_from;
use crate::{Error, documents, exported, limits};

/// A Kubernetes object that has an API version, a kind and a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Manifest(Value);

/// Two manifests with the same key are one object. So are two that differ only in a namespace that their kind lacks.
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
            // Roles may have nearly any name, and a request encodes it.
            let is_allowed = |c: char| match field {
                "metadata.name" => !drives_terminal(c) && !"%?#\\".contains(c),
                _ => c.is_ascii_graphic() && !"%?#\\".contains(c),
            };
            let segment = |text: &str| !matches!(text, "" | "." | "..") && text.chars().all(is_allowed);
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

    /// The namespace in its metadata, if any.
    pub fn stated_namespace(&self) -> Option<&str> {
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
    let text = read_text_from(source, path, limits::MANIFESTS)?;
    let read = || {
        let objects = documents::parse(&text)?.into_iter().flat_map(open_lists);
        let numbered = objects.filter(|object| !object.as_object().is_some_and(serde_json::Map::is_empty)).zip(1..);
        let convert = |(mut object, number): (Value, u32)| {
            exported::clean(&mut object);
            object.sort_all_objects();
            Manifest::try_from(object).map_err(|problem| format!("object {number}: {problem}"))
        };
        numbered.map(convert).collect::<Result<_, String>>()
    };
    read().map_err(|problem| Error::bad_file(path, documents::explain(&text, problem)))
}

/// The items of a list, or else the object itself. In a list that the API server wrote, the items have no kind.
fn open_lists(mut object: Value) -> Vec<Value> {
    let kind = object["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
    let version = object["apiVersion"].clone();
    match (kind, object.get_mut("items")) {
        (Some(_), Some(Value::Null)) => Vec::new(),
        (Some(kind), Some(Value::Array(items))) => {
            for item in items.iter_mut().filter(|item| item.is_object() && item["kind"].is_null() && !kind.is_empty()) {
                (item["apiVersion"], item["kind"]) = (version.clone(), kind.as_str().into());
            }
            std::mem::take(items)
        }
        _ => vec![object],
    }
}
