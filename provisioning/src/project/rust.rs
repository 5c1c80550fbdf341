//! Building a Rust project as a `wasm32-wasip2` component.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use toml_edit::DocumentMut;

use super::settings::{Project, SETTINGS};
use super::tool::{self, numbers};
use crate::terminal;

const TARGET: &str = "wasm32-wasip2";
const PROFILE: &str = include_str!("../../../operators/rust/wasm.toml");
/// tokio's sockets on WASI are behind this flag.
const FLAG: [&str; 2] = ["--cfg", "tokio_unstable"];

/// The oldest release of each library that works on WASI, and what to do about an older one.
const OLDEST: [(&str, &str, &str); 2] =
    [("kube", "5.0", "use kube 5.3, with k8s-openapi 0.29"), ("tokio", "1.51", "run `cargo update tokio`")];

/// A crate of the build for Wasm.
struct Library<'a> {
    name: &'a str,
    version: &'a str,
    features: Vec<&'a str>,
}

/// Builds the module, and returns its path.
pub fn compile(project: &Project) -> Result<PathBuf> {
    let flags = flags_from_environment();
    check_toolchain(project, flags.as_deref().unwrap_or_default())?;
    let cargo = |verb: &str| {
        let mut command = Command::new("cargo");
        command.current_dir(&project.root).args([verb, "--target", TARGET]);
        match &flags {
            Some(flags) => command.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")),
            None => command.args(["--config", &format!("target.{TARGET}.rustflags={FLAG:?}")]),
        };
        command
    };
    let tree = ["--edges", "normal,no-proc-macro", "--prefix", "none", "--color", "never", "--format", "{f} {p}"];
    let tree = tool::output(cargo("tree").args(tree))?;
    let libraries: Vec<_> = tree.lines().filter_map(Library::parse).collect();
    check_libraries(&libraries)?;

    let manifest = fs::read_to_string(project.root.join("Cargo.toml"))?.parse::<DocumentMut>()?;
    let mut build = cargo("build");
    build.args(["--profile", "wasm", "--message-format", "json-render-diagnostics"]);
    if manifest.get("profile").and_then(|profiles| profiles.get("wasm")).is_none() {
        let profile = project.scratch()?.join("profile.toml");
        fs::write(&profile, PROFILE)?;
        build.arg("--config").arg(profile);
    }
    let default_run = manifest.get("package").and_then(|package| package.get("default-run")?.as_str());
    build.args(project.settings.main.as_deref().or(default_run).map(|name| format!("--bin={name}")));
    let messages = tool::output(&mut build).map_err(|error| match obstacles(&libraries)[..] {
        [] => error,
        ref obstacles => anyhow::anyhow!("{error}\n{}", obstacles.join("\n")),
    })?;

    let program = |line: &str| Some(PathBuf::from(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?));
    match &messages.lines().filter_map(program).collect::<Vec<_>>()[..] {
        [module] => Ok(module.clone()),
        [] => bail!("the project has no program: an operator needs a src/main.rs"),
        _ => bail!("the project has several programs; set `main` in {SETTINGS} to the operator's"),
    }
}

/// The user's flags with [`FLAG`], if a variable gives any. Cargo then ignores those of its configuration.
fn flags_from_environment() -> Option<Vec<String>> {
    let mut flags: Vec<String> = match env::var("CARGO_ENCODED_RUSTFLAGS") {
        Ok(flags) => flags.split_terminator('\x1f').map(Into::into).collect(),
        Err(_) => env::var("RUSTFLAGS").ok()?.split_whitespace().map(Into::into).collect(),
    };
    if !flags.windows(2).any(|pair| pair == FLAG) {
        flags.extend(FLAG.map(Into::into));
    }
    Some(flags)
}

fn check_toolchain(project: &Project, flags: &[String]) -> Result<()> {
    let rustc = |args: &[&str]| tool::output(Command::new("rustc").current_dir(&project.root).args(args).args(flags));
    let (version, needed) = (rustc(&["--version"])?, env!("CARGO_PKG_RUST_VERSION"));
    let too_old = numbers(&version) < numbers(needed);
    ensure!(!too_old, "{} is too old: the helper needs Rust {needed}; run `rustup update`", version.trim());
    let library =
        rustc(&["--print", "target-libdir", "--target", TARGET]).context("cannot look for the Wasm target")?;
    ensure!(
        Path::new(library.trim()).is_dir(),
        "Rust's standard library for Wasm is not installed; run `rustup target add {TARGET}`"
    );
    Ok(())
}

impl<'a> Library<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split(' ');
        let features = words.next()?.split(',').collect();
        Some(Self { features, name: words.next()?, version: words.next()?.trim_start_matches('v') })
    }
}

fn check_libraries(libraries: &[Library]) -> Result<()> {
    for (name, oldest, advice) in OLDEST {
        let is_old = |library: &&Library| library.name == name && numbers(library.version) < numbers(oldest);
        if let Some(Library { version, .. }) = libraries.iter().find(is_old) {
            bail!("{name} {version} is too old to build for Wasm; {advice}");
        }
    }
    let has = |name| libraries.iter().any(|library| library.name == name);
    if has("kube") && !has("hibernal-operator") {
        terminal::note("warning: without the helper library kube cannot reach the API server; see `hibernal adopt`");
    }
    // This builds, and panics at the start.
    if libraries.iter().any(|library| library.name == "tokio" && library.features.contains(&"rt-multi-thread")) {
        terminal::note("note: WASI has one thread, so main needs #[tokio::main(flavor = \"current_thread\")]");
    }
    Ok(())
}

/// What is known to break a build for Wasm, to explain one that has failed.
fn obstacles(libraries: &[Library]) -> Vec<&'static str> {
    let obstacle = |library: &Library| match library.name {
        "kube" if library.features.iter().any(|feature| feature.ends_with("-tls")) => Some(
            "Give kube `default-features = false, features = [\"client\", …]`: the host does TLS, and the helper turns \
             it on for native builds.",
        ),
        "hyper-util" if numbers(library.version) > [0, 1, 21] => {
            Some("kube needs hyper-util 0.1.21 on Wasm; `hibernal adopt` adds the helper, which pins it.")
        }
        "actix-server" => Some("actix needs threads and signals, which WASI lacks; serve with axum or hyper."),
        "openssl-sys" | "aws-lc-sys" => {
            Some("OpenSSL and aws-lc do not build for Wasm; `cargo tree -i` shows their user.")
        }
        _ => None,
    };
    let mut found: Vec<_> = libraries.iter().filter_map(obstacle).collect();
    found.sort_unstable();
    found.dedup();
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn libraries(tree: &str) -> Vec<Library<'_>> {
        tree.lines().filter_map(Library::parse).collect()
    }

    #[test]
    fn an_old_library_is_named_even_beside_a_new_one() {
        let error = check_libraries(&libraries(" a v0.1.0 (/a b)\nclient kube v5.3.0\nclient kube v0.98.0 (*)"));
        assert!(error.unwrap_err().to_string().starts_with("kube 0.98.0 is too old"));
    }

    #[test]
    fn each_obstacle_is_named_once() {
        let tree =
            "client,rustls-tls kube v5.3.0\nclient,rustls-tls kube v5.3.0 (*)\n hyper-util v0.1.21\nrt tokio v1.55.0";
        let found = obstacles(&libraries(tree));
        assert!(matches!(found[..], [only] if only.contains("default-features")), "{found:?}");
    }
}
