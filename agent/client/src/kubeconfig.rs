//! Reading and merging kubeconfig files.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kube::config::Kubeconfig;
use serde_json::{Map, Value};

const MAX_BYTES: u64 = 16 << 20;
/// Each list, and the field in which its entries have their settings.
const LISTS: [(&str, &str); 3] = [("clusters", "cluster"), ("users", "user"), ("contexts", "context")];
const FILE_FIELDS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

/// Merges the files in `KUBECONFIG` that exist, or else reads `~/.kube/config`. The first to set something wins.
pub fn read_default() -> Result<Kubeconfig> {
    let Some(listed) = env::var_os("KUBECONFIG").filter(|listed| !listed.is_empty()) else {
        return read(&env::home_dir().context("there is no home folder")?.join(".kube/config"));
    };
    let is_there = |path: &PathBuf| path.try_exists().unwrap_or(true);
    let files: Vec<_> = env::split_paths(&listed).filter(is_there).collect();
    ensure!(!files.is_empty(), "no file in KUBECONFIG={listed:?} exists");
    files.iter().try_fold(Kubeconfig::default(), |all, file| Ok(all.merge(read(file)?)?))
}

/// Reads one file. The paths in it become absolute.
pub fn read(path: &Path) -> Result<Kubeconfig> {
    let absolute = std::path::absolute(path).with_context(|| format!("cannot read {path:?}"))?;
    let (folder, mut all) = (absolute.parent().unwrap_or(&absolute), Kubeconfig::default());
    for mut document in hibernal_bundle::read_documents(path, MAX_BYTES)? {
        let fields = document.as_object_mut().with_context(|| format!("{} is not a kubeconfig", path.display()))?;
        let kind = fields.get("kind").filter(|kind| is_set(kind) && *kind != "Config");
        ensure!(kind.is_none(), "{} is not a kubeconfig: its kind is not Config", path.display());
        fields.retain(|name, value| is_set(value) && !matches!(&**name, "preferences" | "extensions"));
        for (list, field) in LISTS {
            let entries = fields.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
            entries.filter_map(Value::as_object_mut).for_each(|entry| normalise(entry, field, folder));
        }
        // The error would quote the value, which may be a credential.
        let one = serde_path_to_error::deserialize(document).map_err(|error| error.path().to_string());
        all = all
            .merge(one.map_err(|at| anyhow::anyhow!("{}: {at} is incomplete or of the wrong type", path.display()))?)?;
    }
    Ok(all)
}

/// To Go, an empty field is one that is not there.
fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}

fn normalise(entry: &mut Map<String, Value>, field: &str, folder: &Path) {
    entry.retain(|_, value| is_set(value));
    entry.entry("name").or_insert("".into());
    let Some(settings) = entry.get_mut(field).and_then(Value::as_object_mut) else { return };
    settings.retain(|_, value| is_set(value));
    if field == "context" {
        settings.entry("cluster").or_insert("".into());
    }
    let resolve = |file: &mut String| *file = folder.join(&*file).to_string_lossy().into_owned();
    for (name, value) in settings {
        match (name.as_str(), value) {
            (name, Value::String(file)) if FILE_FIELDS.contains(&name) => resolve(file),
            (name, Value::String(base64)) if name.ends_with("-data") => base64.retain(|it| !matches!(it, '\r' | '\n')),
            ("exec", Value::Object(plugin)) => match plugin.get_mut("command") {
                Some(Value::String(command)) if command.contains(std::path::is_separator) => resolve(command),
                _ => {}
            },
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Kubeconfig> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("config"), text)?;
        read(&folder.path().join("config"))
    }

    #[test]
    fn empty_fields_are_absent_and_paths_start_at_the_file() {
        let text =
            "current-context: ''\nusers: [{name: a, user: {token: '', tokenFile: t, client-key-data: \"a\\nb\"}}]";
        let kubeconfig = serde_json::json!(parse(text).unwrap());
        let user = &kubeconfig["users"][0]["user"];
        assert!(kubeconfig["current-context"].is_null() && user["token"].is_null(), "{kubeconfig}");
        assert!(Path::new(user["tokenFile"].as_str().unwrap()).is_absolute() && user["client-key-data"] == "ab");
    }

    #[test]
    fn a_bad_file_is_named_and_its_values_are_not() {
        for (text, cause) in [
            ("just text", "is not a kubeconfig"),
            ("kind: Secret", "its kind is not Config"),
            ("users: [{name: a, user: hush}]", "users[0].user is incomplete or of the wrong type"),
            ("users: [{name: a, user: {token: hush}", "line 1"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains("config") && error.contains(cause) && !error.contains("hush"), "{error}");
        }
    }
}
