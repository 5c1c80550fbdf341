//! What an `oci://` URL meant for an operator. It is kept in `<data-dir>/tags/`, so that the operator restarts on the
//! same module, with or without a network.

use std::fs;
use std::path::{Path, PathBuf};

use hibernal_api::{ModuleSource, PREVIOUS_MODULE, WasmOperator};
use hibernal_base::Digest;
use hibernal_bundle::Store;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::disk::read_json;

pub(crate) const FOLDER: &str = "tags";

/// What a tag meant when an operator last asked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Resolved {
    pub(crate) revision: String,
    pub(crate) module: Digest,
}

pub(crate) fn path(data_dir: &Path, namespace: &str, name: &str, url: &str) -> PathBuf {
    let key = format!("{namespace}/{name}/{url}");
    data_dir.join(FOLDER).join(format!("{}.json", Digest::of(key.as_bytes()).hex()))
}

/// The modules that these operators' tags mean. A tag that no operator has, and whose module is gone, is forgotten.
pub(crate) fn in_use(data_dir: &Path, store: &Store, operators: &[WasmOperator]) -> Vec<Digest> {
    let paths = |operator: &WasmOperator| {
        let (namespace, name) = (operator.namespace().unwrap_or_default(), operator.name_any());
        let urls = sources(operator).filter_map(|source| source.url);
        urls.map(|url| path(data_dir, &namespace, &name, &url)).collect::<Vec<_>>()
    };
    let used: Vec<_> = operators.iter().flat_map(paths).collect();
    let mut modules = Vec::new();
    for entry in fs::read_dir(data_dir.join(FOLDER)).into_iter().flatten().flatten() {
        match read_json::<Resolved>(&entry.path()) {
            Ok(Some(tag)) if used.contains(&entry.path()) => modules.push(tag.module),
            Ok(Some(tag)) if !store.contains(tag.module) => drop(fs::remove_file(entry.path())),
            _ => {}
        }
    }
    modules
}

/// The module that an operator runs, and the one that it can be rolled back to.
pub(crate) fn sources(operator: &WasmOperator) -> impl Iterator<Item = ModuleSource> {
    let previous = operator.annotations().get(PREVIOUS_MODULE).and_then(|json| serde_json::from_str(json).ok());
    [operator.spec.module.clone()].into_iter().chain(previous)
}
