//! The Go toolchain that a module's `go.mod` selects.

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_dir as symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::project::tool;

/// What `go env` says.
#[derive(Deserialize)]
pub struct Toolchain {
    /// Such as `go1.26.8`.
    #[serde(rename = "GOVERSION")]
    pub version: String,
    #[serde(rename = "GOROOT")]
    pub root: PathBuf,
    #[serde(rename = "GOMODCACHE")]
    pub module_cache: PathBuf,
    #[serde(rename = "GOMOD")]
    go_mod: PathBuf,
    #[serde(rename = "GOWORK")]
    go_work: PathBuf,
    #[serde(skip)]
    folder: PathBuf,
}

impl Toolchain {
    /// The toolchain for `folder`. It stays usable for as long as `scratch` exists.
    pub fn find(folder: &Path, scratch: &Path) -> Result<Self> {
        let names = ["GOVERSION", "GOROOT", "GOMODCACHE", "GOMOD", "GOWORK"];
        let printed = tool::output(super::command(folder).args(["env", "-json"]).args(names))?;
        let found: Self = serde_json::from_str(&printed).context("cannot read what `go env` printed")?;
        let mut found = Self { folder: folder.to_owned(), ..found };
        ensure!(found.go_mod.is_file(), "{} is not in a Go module: there is no go.mod", folder.display());
        // No overlay may name a file in the module cache, which is where go keeps the toolchains that it downloads.
        if found.root.starts_with(&found.module_cache) {
            let link = scratch.join("goroot");
            symlink(&found.root, &link).with_context(|| format!("cannot link to {}", found.root.display()))?;
            found.root = link;
        }
        Ok(found)
    }

    /// The file that says which modules are used, after the command that edits it: `mod` or `work`.
    pub fn definition(&self) -> (&'static str, &Path) {
        if self.go_work.is_absolute() { ("work", &self.go_work) } else { ("mod", &self.go_mod) }
    }

    /// `go VERB`, for `wasip1`.
    pub fn for_wasm(&self, verb: &str) -> Command {
        let mut go = Command::new(self.root.join("bin/go"));
        go.current_dir(&self.folder).env("GOROOT", &self.root).arg(verb);
        go.envs([("GOTOOLCHAIN", "local"), ("GOOS", "wasip1"), ("GOARCH", "wasm"), ("CGO_ENABLED", "0")]);
        go
    }
}
