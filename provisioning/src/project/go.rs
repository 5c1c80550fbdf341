//! Building a Go project as a `wasip1` module.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::carried::{GO_MOD, GO_MODULE};
use super::settings::{Project, SETTINGS};
use super::tool::{self, numbers};
use crate::terminal;

/// The libraries whose minor version must be at least the helper's.
const LIBRARIES: [&str; 2] = ["sigs.k8s.io/controller-runtime", "k8s.io/client-go"];

/// `go`, in the project's folder.
pub fn command(project: &Project) -> Command {
    let mut command = Command::new("go");
    command.current_dir(&project.root);
    command
}

/// Builds the module, and returns its path.
pub fn compile(project: &Project) -> Result<PathBuf> {
    let (version, needed) = (tool::output(command(project).args(["env", "GOVERSION"]))?, helper_needs("go"));
    ensure!(
        !is_older(&version, needed),
        "{} is too old: the helper needs Go {needed}; install it from https://go.dev/dl",
        version.trim()
    );
    let go_mod = tool::output(command(project).args(["mod", "edit", "-json"]))?;
    check_libraries(&serde_json::from_str(&go_mod).context("cannot read what `go mod edit` printed")?)?;

    let kubebuilder = project.root.join("cmd/main.go").exists() && !project.root.join("main.go").exists();
    let main = project.settings.main.as_deref().unwrap_or(if kubebuilder { "cmd" } else { "." });
    let main = format!("./{}", main.trim_start_matches("./"));
    let for_wasm = |verb: &str| {
        let mut go = command(project);
        go.envs([("GOOS", "wasip1"), ("GOARCH", "wasm"), ("CGO_ENABLED", "0")]).args([verb, "-tags=ossignal"]);
        go
    };
    let listed = tool::output(for_wasm("list").args(["-f", "{{.Name}} {{join .Deps \" \"}}", &main]))?;
    let mut packages = listed.split_whitespace();
    ensure!(packages.next() == Some("main"), "{main} is not a program; set `main` in {SETTINGS}");
    if !packages.any(|package| package.starts_with(GO_MODULE)) {
        terminal::note(
            "warning: without the helper library the module cannot reach the API server; see `hibernal adopt`",
        );
    }

    let out = project.scratch()?.join("module.wasm");
    // -w without -s keeps function names, for backtraces. The tag and -checklinkname let the helper tame os/signal.
    let flags = ["-trimpath", "-buildvcs=false", "-ldflags=-w -checklinkname=0", "-o"];
    tool::output(for_wasm("build").args(flags).arg(&out).arg(&main)).context(
        "the project does not build for Wasm. If the errors are in a library, it is too old for GOOS=wasip1, or needs \
         cgo or a system call that WASI lacks: update it, or keep it out with `//go:build !wasip1`",
    )?;
    Ok(out)
}

/// The version that the helper's `go.mod` gives after the word `name`.
fn helper_needs(name: &str) -> &'static str {
    let mut words = GO_MOD.lines().map(str::split_whitespace);
    words.find_map(|mut line| (line.next()? == name).then(|| line.next())?).expect("the helper's go.mod names it")
}

fn is_older(version: &str, needed: &str) -> bool {
    numbers(version)[..2] < numbers(needed)[..2]
}

fn check_libraries(go_mod: &Value) -> Result<()> {
    for library in LIBRARIES {
        let required = go_mod["Require"].as_array().into_iter().flatten().find(|required| required["Path"] == library);
        let (version, needed) = (required.and_then(|required| required["Version"].as_str()), helper_needs(library));
        if let Some(version) = version {
            ensure!(
                !is_older(version, needed),
                "{library} {version} is too old for a Wasm build with the helper; run `go get {library}@{needed}`"
            );
        }
    }
    Ok(())
}
