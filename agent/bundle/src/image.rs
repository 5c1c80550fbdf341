//! Archives of container images, as `docker save`, `podman save` and `ctr images export` write them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use oci_spec::distribution::Reference;
use serde_json::Value;

use crate::Error;

const LARGEST_LIST: u64 = 1 << 20;

/// The names that containerd gives the images when it imports the archive.
pub(crate) fn names(path: &Path) -> Result<Vec<String>, Error> {
    let lists = read_lists(File::open(path).map_err(Error::file("read", path))?);
    let (docker, oci) = lists.ok().filter(|(docker, oci)| !docker.is_null() || !oci.is_null()).ok_or_else(|| {
        Error::bad_file(path, "not an archive of container images; make it with `docker save`, and do not compress it")
    })?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let annotated = items(&oci["manifests"]).into_iter().filter_map(|entry| {
        let annotation = |key| entry["annotations"][key].as_str().map(str::to_owned);
        // That one may be only a tag.
        let reference = annotation("org.opencontainers.image.ref.name").filter(|name| name.contains('/'));
        annotation("io.containerd.image.name").or(reference)
    });
    let tags = items(&docker).into_iter().flat_map(|entry| items(&entry["RepoTags"]));
    let written: Vec<String> =
        if oci.is_null() { tags.filter_map(|tag| Some(tag.as_str()?.into())).collect() } else { annotated.collect() };
    let in_full = |name: &String| match name.parse::<Reference>() {
        Ok(reference) => Ok(reference.whole()),
        Err(_) => Err(Error::bad_file(path, format!("{name:.300?} is not an image's name"))),
    };
    match written.iter().map(in_full).collect::<Result<BTreeSet<_>, _>>()? {
        names if names.is_empty() => Err(Error::bad_file(path, "its image has no name; save it as NAME:TAG")),
        names => Ok(names.into_iter().collect()),
    }
}

/// Docker's list of the images, and OCI's. One that is missing is null.
fn read_lists(file: File) -> io::Result<(Value, Value)> {
    let (mut docker, mut oci) = (Value::Null, Value::Null);
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let list = match entry.path()?.to_string_lossy().trim_start_matches("./") {
            "manifest.json" => &mut docker,
            "index.json" => &mut oci,
            _ => continue,
        };
        *list = serde_json::from_reader(entry.take(LARGEST_LIST))?;
    }
    Ok((docker, oci))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_in(entry: &str, text: &str) -> Result<Vec<String>, String> {
        let mut archive = tar::Builder::new(tempfile::NamedTempFile::new().unwrap());
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, entry, text.as_bytes()).unwrap();
        names(archive.into_inner().unwrap().path()).map_err(|error| error.to_string())
    }

    #[test]
    fn names_are_those_that_containerd_gives() {
        let docker = r#"[{"RepoTags": ["web:1", "shop.example/a/b:2"]}]"#;
        assert_eq!(names_in("manifest.json", docker).unwrap(), ["docker.io/library/web:1", "shop.example/a/b:2"]);
        let oci = r#"{"manifests": [{"annotations": {"org.opencontainers.image.ref.name": "localhost/web:1"}}]}"#;
        assert_eq!(names_in("index.json", oci).unwrap(), ["localhost/web:1"]);
    }

    #[test]
    fn an_archive_that_no_pod_could_use_is_refused() {
        let tag_alone = r#"{"manifests": [{"annotations": {"org.opencontainers.image.ref.name": "1"}}]}"#;
        assert!(names_in("index.json", tag_alone).unwrap_err().contains("has no name"));
        assert!(names_in("manifest.json", r#"[{"RepoTags": null}]"#).unwrap_err().contains("has no name"));
        assert!(names_in("manifest.json", r#"[{"RepoTags": ["--all"]}]"#).unwrap_err().contains("not an image's name"));
        assert!(names_in("bin/sh", "").unwrap_err().contains("docker save"));
    }
}
