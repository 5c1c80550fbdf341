//! The files that `go build -overlay` lays over the toolchain and the program's libraries. Nothing on disk changes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::packages::{Package, Packages};
use super::patches::{LIBRARIES, RELEASES, STANDARD, Shim};
use super::toolchain::Toolchain;
use crate::project::{carried, tool};

pub struct Overlay<'a> {
    toolchain: &'a Toolchain,
    scratch: &'a Path,
    /// What go is to see at each path. `None` hides the file.
    files: BTreeMap<PathBuf, Option<String>>,
    /// The modules that are replaced by copies, and where those are.
    copies: BTreeMap<String, PathBuf>,
}

impl<'a> Overlay<'a> {
    /// The overlay of the standard library, which keeps its files in `scratch`.
    pub fn new(toolchain: &'a Toolchain, scratch: &'a Path) -> Result<Self> {
        let files = standard_library(&toolchain.version, &toolchain.root.join("src"))?;
        Ok(Self { toolchain, scratch, files, copies: BTreeMap::new() })
    }

    /// Adds our own files to those of the program's libraries that need them.
    pub fn add_shims(&mut self, packages: &Packages) -> Result<()> {
        let shims: BTreeMap<_, _> = carried::under("overlay/libraries/").collect();
        for (import_path, file, shim) in LIBRARIES {
            let Some(package) = packages.get(import_path).filter(|package| package.dir.is_dir()) else { continue };
            if matches!(shim, Shim::Supplies(declaration) if declares(package, declaration)?) {
                continue;
            }
            let folder = self.folder_of(package)?;
            if matches!(shim, Shim::Replaces) {
                self.files.extend(package.go_files.iter().map(|name| (folder.join(name), None)));
            }
            self.files.insert(folder.join("hibernal.go"), Some(shims[*file].clone()));
        }
        Ok(())
    }

    /// Builds a package from the files that it has for `js`, the older Wasm port, which more libraries know
    /// than WASI. False if that would change nothing, or needs a browser.
    pub fn use_js_files(&mut self, package: &Package, for_js: &Package) -> Result<bool> {
        if for_js.go_files == package.go_files || for_js.imports.iter().any(|import| import == "syscall/js") {
            return Ok(false);
        }
        let folder = self.folder_of(package)?;
        for name in package.go_files.iter().filter(|name| !for_js.go_files.contains(name)) {
            self.files.insert(folder.join(name), None);
        }
        for name in for_js.go_files.iter().filter(|name| !package.go_files.contains(name)) {
            let unconstrained = read(&package.dir.join(name))?.replacen("//go:build", "//", 1);
            let renamed = folder.join(name.replace(".go", "_hibernal.go"));
            self.files.insert(renamed, Some(unconstrained.replace("// +build", "//")));
        }
        Ok(true)
    }

    /// Where go will look for a package. No overlay may name a file in the module cache, so a module from there is
    /// replaced by a copy.
    fn folder_of(&mut self, Package { dir, module, .. }: &Package) -> Result<PathBuf> {
        if !dir.starts_with(&self.toolchain.module_cache) {
            return Ok(dir.clone());
        }
        if !self.copies.contains_key(&module.path) {
            let copy = self.scratch.join(format!("module-{}", self.copies.len()));
            copy_folder(&module.dir, &copy).with_context(|| format!("cannot copy {}", module.dir.display()))?;
            // A module from before go.mod has none, and a replacement needs one.
            if !copy.join("go.mod").exists() {
                fs::write(copy.join("go.mod"), format!("module {}\n", module.path))?;
            }
            self.copies.insert(module.path.clone(), copy);
        }
        Ok(self.copies[&module.path].join(dir.strip_prefix(&module.dir)?))
    }

    /// Writes the files, and returns the path of the one that lists them.
    pub fn write(&mut self) -> Result<PathBuf> {
        if !self.copies.is_empty() {
            let (verb, definition) = self.toolchain.definition();
            let mut edit = self.toolchain.for_wasm(verb);
            edit.args(["edit", "-print"]);
            edit.args(self.copies.iter().map(|(module, copy)| format!("-replace={module}={}", copy.display())));
            self.files.insert(definition.to_owned(), Some(tool::output(edit.arg(definition))?));
        }
        let write = |name: String, text: &str| {
            let path = self.scratch.join(name);
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display())).map(|()| path)
        };
        let mut replaced = BTreeMap::new();
        for (number, (path, text)) in self.files.iter().enumerate() {
            let file = text.as_ref().map(|text| write(format!("{number}.overlay"), text)).transpose()?;
            replaced.insert(path, file.unwrap_or_default());
        }
        write("overlay.json".into(), &serde_json::to_string(&BTreeMap::from([("Replace", replaced)]))?)
    }
}

/// The files to lay over `source`, which is the standard library of the release `version`.
fn standard_library(version: &str, source: &Path) -> Result<BTreeMap<PathBuf, Option<String>>> {
    let [major, minor, _] = tool::numbers(version);
    let supported = RELEASES.map(|minor| format!("1.{minor}")).join(" and ");
    ensure!(
        major == 1 && RELEASES.contains(&minor),
        "{version} is not a release of Go that this hibernal can adapt, which are {supported}. Install one, or have \
         go fetch it, as with GOTOOLCHAIN=go1.{}.0",
        RELEASES[RELEASES.len() - 1]
    );
    let mut files: BTreeMap<_, _> =
        carried::under("overlay/std/").map(|(path, text)| (source.join(path), Some(text))).collect();
    for (path, edits) in STANDARD {
        let file = source.join(path);
        let edited = edits.iter().try_fold(read(&file)?, |text, edit| edit.apply(&text)).map_err(|anchor| {
            anyhow!("{path} of {version} differs from what this hibernal knows, at {anchor:?}; update hibernal")
        })?;
        files.insert(file, Some(edited));
    }
    Ok(files)
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

fn declares(package: &Package, declaration: &str) -> Result<bool> {
    let sources = package.go_files.iter().map(|name| read(&package.dir.join(name))).collect::<Result<Vec<_>>>()?;
    Ok(sources.iter().flat_map(|source| source.lines()).any(|line| line.starts_with(declaration)))
}

/// The copies can be written and deleted, unlike the module cache's files.
fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    from.read_dir()?.try_for_each(|entry| {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_folder(&from, &to) } else { fs::write(to, fs::read(from)?) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapt(version: &str, source: &Path) -> String {
        standard_library(version, source).unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_release_is_refused_by_name() {
        for version in ["go1.25.7", "go1.28rc1", "go2.26.0"] {
            let error = adapt(version, Path::new("unread"));
            assert!(error.starts_with(version) && error.contains("1.26 and 1.27"), "{error}");
        }
    }

    #[test]
    fn a_known_release_whose_source_has_changed_is_refused_with_the_file() {
        let source = tempfile::tempdir().unwrap();
        fs::create_dir(source.path().join("runtime")).unwrap();
        fs::write(source.path().join("runtime/runtime2.go"), "package runtime\n").unwrap();
        assert!(adapt("go1.27.99", source.path()).starts_with("runtime/runtime2.go of go1.27.99 differs"));
    }
}
