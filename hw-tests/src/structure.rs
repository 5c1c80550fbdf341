//! The shape of the workspace, as docs/architecture.md gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::{files_under, repository};

/// Each crate's source files, by their paths in `src`, without comments and unit tests.
fn crates() -> Vec<(PathBuf, BTreeMap<PathBuf, String>)> {
    let folders = repository().join("agent").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let ignored = Regex::new(r"(?m)^\s*//.*|^#\[cfg\(test\)\]\nmod tests \{(?s:.*)").unwrap();
    let read = |folder: PathBuf| {
        let source = folder.join("src");
        let is_code = |file: &PathBuf| file.extension() == Some("rs".as_ref()) && !file.ends_with("tests.rs");
        let files = files_under(&source).into_iter().filter(is_code).map(|file| {
            let code = ignored.replace_all(&std::fs::read_to_string(&file).unwrap(), "").into_owned();
            (file.strip_prefix(&source).unwrap().to_owned(), code)
        });
        (folder, files.collect())
    };
    folders.chain(["provisioning", "hw-tests"].map(|name| repository().join(name))).map(read).collect()
}

/// The first name of each path in what follows a `crate::`.
fn heads(paths: &str) -> Vec<&str> {
    let (mut depth, mut heads) = (0, Vec::new());
    for piece in paths.split_inclusive(['{', '}', ',']) {
        if depth == usize::from(paths.starts_with('{')) {
            heads.extend(piece.trim_start().split([':', ',', '{', '}', ' ']).next().filter(|name| !name.is_empty()));
        }
        depth = depth + usize::from(piece.ends_with('{')) - usize::from(piece.ends_with('}'));
    }
    heads
}

/// The top-level modules that import themselves through others, and those that import such a one.
fn circles(files: &BTreeMap<PathBuf, String>) -> BTreeMap<String, BTreeSet<String>> {
    let (exports, paths) = (Regex::new(r"use (\w+)::([^;]+);").unwrap(), Regex::new(r"crate::(\{[^;]+|\w+)").unwrap());
    let root = files.get(Path::new("lib.rs")).or(files.get(Path::new("main.rs"))).unwrap();
    let homes: BTreeMap<_, _> = (exports.captures_iter(root).map(|it| it.extract()))
        .flat_map(|(_, [module, names])| heads(names).into_iter().map(move |name| (name, module)))
        .collect();
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for (file, code) in files {
        let module = file.with_extension("").iter().next().unwrap().to_str().unwrap().to_owned();
        let names = paths.captures_iter(code).flat_map(|it| heads(it.get(1).unwrap().as_str()));
        let others = names.map(|name| homes.get(name).unwrap_or(&name).to_string()).filter(|other| *other != module);
        imports.entry(module.clone()).or_default().extend(others);
    }
    while let Some((leaf, _)) = imports.iter().find(|(_, others)| others.iter().all(|it| !imports.contains_key(it))) {
        imports.remove(&leaf.clone());
    }
    imports
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    let circle = [("lib.rs", "pub use a::{A, C};"), ("a.rs", "use crate::{b::{X, Y}, c};"), ("b/x.rs", "crate::C")];
    assert_eq!(circles(&circle.map(|(file, code)| (file.into(), code.into())).into()).len(), 2);
    for (folder, files) in crates() {
        assert_eq!(circles(&files), BTreeMap::new(), "in {folder:?}");
    }
}

#[test]
fn no_type_has_its_methods_in_more_than_three_files() {
    let blocks = Regex::new(r"(?m)^(?:unsafe )?impl(?:<[^{]*?>)? (?:[^{]* for )?(\w+)").unwrap();
    for (folder, files) in crates() {
        let mut places = BTreeMap::<_, BTreeSet<_>>::new();
        for (file, code) in &files {
            for (_, [name]) in blocks.captures_iter(code).map(|it| it.extract()) {
                // A type of the file's own is not its namesake elsewhere.
                if !["struct", "enum", "type"].iter().any(|word| code.contains(&format!("{word} {name}"))) {
                    places.entry(name).or_default().insert(file);
                }
            }
        }
        places.retain(|_, other_files| other_files.len() > 2);
        assert_eq!(places, BTreeMap::new(), "in {folder:?}");
    }
}
