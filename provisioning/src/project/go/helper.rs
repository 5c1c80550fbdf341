//! Programs that import the Go helper library. It adapts them itself, so they are built without the overlay.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::packages::Packages;
use crate::project::carried::{GO_MOD, GO_MODULE};
use crate::project::tool::{self, numbers};
use crate::terminal;

/// The libraries whose minor version must be at least the helper's.
const LIBRARIES: [&str; 2] = ["sigs.k8s.io/controller-runtime", "k8s.io/client-go"];
const REMEDY: &str = "remove the helper, which an operator does not need";

pub fn is_among(packages: &Packages) -> bool {
    packages.get(&format!("{GO_MODULE}/hibernal")).is_some()
}

pub fn check_toolchain(version: &str) -> Result<()> {
    let needed = helper_needs("go");
    ensure!(
        !is_older(version, needed),
        "{version} is too old: the helper needs Go {needed}; install it from https://go.dev/dl"
    );
    if is_older(needed, version) {
        terminal::note(&format!("warning: with {version} and the helper an operator hardly sleeps; {REMEDY}"));
    }
    Ok(())
}

/// Fails if the module around `folder` requires the helper, and a library that is too old for it.
pub fn check_requirements(folder: &Path) -> Result<()> {
    let go_mod = tool::output(super::command(folder).args(["mod", "edit", "-json"]))?;
    let go_mod: Value = serde_json::from_str(&go_mod).context("cannot read what `go mod edit` printed")?;
    let required =
        |module: &str| go_mod["Require"].as_array()?.iter().find(|it| it["Path"] == module)?["Version"].as_str();
    for library in LIBRARIES {
        if let Some(version) = required(GO_MODULE).and(required(library)) {
            let needed = helper_needs(library);
            ensure!(
                !is_older(version, needed),
                "{library} {version} is too old for the helper; run `go get {library}@{needed}`, or {REMEDY}"
            );
        }
    }
    Ok(())
}

/// The version that the helper's `go.mod` gives after the word `name`.
fn helper_needs(name: &str) -> &'static str {
    let mut words = GO_MOD.lines().map(str::split_whitespace);
    words.find_map(|mut line| (line.next()? == name).then(|| line.next())?).expect("the helper's go.mod names it")
}

fn is_older(version: &str, than: &str) -> bool {
    numbers(version)[..2] < numbers(than)[..2]
}
