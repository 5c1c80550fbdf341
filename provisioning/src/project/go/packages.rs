//! The packages of a program, and why one of them is there.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

/// The flag that makes `go list` print what a [`Package`] holds.
pub const FIELDS: &str = "-json=ImportPath,Name,Dir,GoFiles,Imports,Module,DepOnly,Error";
/// How many of the compiler's lines are shown for each package.
const SHOWN_LINES: usize = 8;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Package {
    import_path: String,
    name: String,
    pub dir: PathBuf,
    /// Those that are built for `wasip1`.
    pub go_files: Vec<String>,
    pub imports: Vec<String>,
    pub module: Module,
    dep_only: bool,
    error: Option<Problem>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Module {
    pub path: String,
    version: String,
    pub dir: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Problem {
    err: String,
}

/// A line of `go build -json`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct BuildEvent {
    import_path: String,
    output: String,
}

/// The compiler's errors, by import path.
pub struct Failures(BTreeMap<String, String>);

impl Failures {
    /// Reads what a failed `go build -json` printed.
    pub fn parse(events: &str) -> Self {
        let mut failures = BTreeMap::<String, String>::new();
        for event in serde_json::Deserializer::from_str(events).into_iter::<BuildEvent>().flatten() {
            *failures.entry(event.import_path).or_default() += &event.output;
        }
        Self(failures)
    }

    pub fn packages(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

/// By import path.
pub struct Packages(BTreeMap<String, Package>);

impl Packages {
    /// Reads what `go list -e -deps` printed with [`FIELDS`].
    pub fn parse(listed: &str) -> Result<Self> {
        let packages = serde_json::Deserializer::from_str(listed).into_iter::<Package>();
        let packages = packages.map(|package| package.map(|package| (package.import_path.clone(), package)));
        packages.collect::<Result<_, _>>().map(Self).context("cannot read what `go list` printed")
    }

    pub fn get(&self, import_path: &str) -> Option<&Package> {
        self.0.get(import_path)
    }

    fn asked_for(&self) -> impl Iterator<Item = &Package> {
        self.0.values().filter(|package| !package.dep_only)
    }

    /// Fails unless what the user called `given` is one program.
    pub fn check_program(&self, given: &str) -> Result<()> {
        match self.asked_for().collect::<Vec<_>>()[..] {
            [Package { error: Some(problem), .. }] => bail!("cannot build {given}: {}", problem.err),
            [package] => ensure!(package.name == "main", "{given} is not a program; name a package main"),
            ref packages => bail!("{given} matches {} packages; name the operator's package main", packages.len()),
        }
        Ok(())
    }

    /// The shortest chain of imports from the program to `wanted`.
    fn chain<'a>(&'a self, wanted: &'a str) -> Vec<&'a str> {
        let mut importers = BTreeMap::new();
        let mut queue: VecDeque<_> = self.asked_for().collect();
        while let Some(package) = queue.pop_front() {
            for import in &package.imports {
                importers.entry(import.as_str()).or_insert_with(|| {
                    queue.extend(self.get(import).filter(|next| next.dep_only));
                    package.import_path.as_str()
                });
            }
        }
        let is_dependency = |path: &str| self.get(path).is_none_or(|package| package.dep_only);
        let importer = |path: &&'a str| importers.get(path).copied().filter(|_| is_dependency(path));
        let mut chain: Vec<_> = std::iter::successors(Some(wanted), importer).collect();
        chain.reverse();
        chain
    }

    /// Names each package that failed, with its errors and who imports it.
    pub fn explain(&self, Failures(failures): &Failures) -> String {
        let (mut text, mut in_a_library) = (String::new(), false);
        for (path, output) in failures {
            let module = self.get(path).map(|package| &package.module).filter(|module| !module.version.is_empty());
            let version = module.map(|module| format!(" ({} {})", module.path, module.version)).unwrap_or_default();
            in_a_library |= module.is_some();
            let _ = write!(text, "\n\n{path}{version}:");
            for line in output.lines().filter(|line| !line.starts_with("# ")).take(SHOWN_LINES) {
                let _ = write!(text, "\n    {}", line.trim());
            }
            if let chain @ [_, _, ..] = &self.chain(path)[..] {
                let _ = write!(text, "\n  import chain: {}", chain.join("\n    -> "));
            }
        }
        if in_a_library {
            text += "\n\nWASI has no cgo, processes or raw system calls. Try a newer version of the library, or leave \
                     out what imports it, with one of the program's own --tags or with `//go:build !wasip1`.";
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTED: &str = r#"
        {"ImportPath": "x.test/raw", "DepOnly": true, "Module": {"Path": "x.test", "Version": "v1.2.0"}}
        {"ImportPath": "x.test/far", "DepOnly": true, "Imports": ["x.test/raw"]}
        {"ImportPath": "app/long", "DepOnly": true, "Imports": ["x.test/far"]}
        {"ImportPath": "app/short", "DepOnly": true, "Imports": ["x.test/raw", "app"]}
        {"ImportPath": "app", "Name": "main", "Imports": ["app/long", "app/short"]}"#;

    #[test]
    fn a_library_that_fails_is_named_with_its_version_and_its_shortest_chain() {
        let events = r##"{"ImportPath": "x.test/raw", "Output": "# x.test/raw\n"}
                         {"ImportPath": "x.test/raw", "Output": "raw.go:3:9: undefined: syscall.Mount\n"}"##;
        let text = Packages::parse(LISTED).unwrap().explain(&Failures::parse(events));
        let expected = "x.test/raw (x.test v1.2.0):\n    raw.go:3:9: undefined: syscall.Mount\n  \
                        import chain: app\n    -> app/short\n    -> x.test/raw\n\nWASI has no";
        assert!(text.trim_start().starts_with(expected), "{text}");
    }

    #[test]
    fn the_programs_own_mistake_gets_no_advice_about_libraries() {
        let text =
            Packages::parse(LISTED).unwrap().explain(&Failures::parse(r#"{"ImportPath": "app", "Output": "bad\n"}"#));
        assert_eq!(text, "\n\napp:\n    bad");
    }

    #[test]
    fn only_one_program_can_be_built() {
        for (listed, cause) in [
            (r#"{"ImportPath": "a", "Name": "a"}"#, "./x is not a program"),
            (r#"{"ImportPath": "a", "Name": "main"} {"ImportPath": "b"}"#, "matches 2 packages"),
            (r#"{"ImportPath": "./x", "Error": {"Err": "directory not found"}}"#, "directory not found"),
        ] {
            let error = Packages::parse(listed).unwrap().check_program("./x").unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
