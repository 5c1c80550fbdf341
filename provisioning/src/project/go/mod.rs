//! Building a Go program as a `wasip1` module.

mod helper;
mod overlay;
mod packages;
mod patches;
mod toolchain;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use super::settings::Project;
use super::tool;
use overlay::Overlay;
use packages::{Failures, Packages};
use toolchain::Toolchain;

/// The tag that embeds the time zone database, since a device may have none.
const TIME_ZONES: &str = "timetzdata";

/// What is passed on to `go build`.
#[derive(Default, clap::Args)]
pub struct Flags {
    /// Go's build tags, for --package
    #[arg(long, value_name = "TAGS", value_delimiter = ',', requires = "package")]
    tags: Vec<String>,
    /// Flags for Go's linker, such as "-X main.version=1.2", for --package
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, requires = "package")]
    ldflags: Option<String>,
}

/// `go`, in `folder`.
pub fn command(folder: &Path) -> Command {
    let mut command = Command::new("go");
    command.current_dir(folder);
    command
}

/// Builds a project's module, and returns its path.
pub fn compile(project: &Project) -> Result<PathBuf> {
    let kubebuilder = project.root.join("cmd/main.go").exists() && !project.root.join("main.go").exists();
    let main = project.settings.main.as_deref().unwrap_or(if kubebuilder { "cmd" } else { "." });
    let out = project.scratch()?.join("module.wasm");
    build(&project.root, &format!("./{}", main.trim_start_matches("./")), &Flags::default(), &out).map(|()| out)
}

/// Builds `package`, which is a path from `folder` or an import path, into the absolute path `out`.
pub fn build(folder: &Path, package: &str, flags: &Flags, out: &Path) -> Result<()> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    // A program's folder may be a module of its own, which go finds only from inside.
    let (folder, target) = match folder.join(package) {
        inner if inner.is_dir() => (inner, "."),
        _ => (folder.to_owned(), package),
    };
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let toolchain = Toolchain::find(&folder, scratch.path())?;
    let tags = |own: &str| format!("-tags={}", [&[own.to_owned()], &flags.tags[..]].concat().join(","));
    let list = |system: &str| {
        let mut list = toolchain.for_wasm("list");
        list.env("GOOS", system).args(["-e", "-deps", packages::FIELDS, &tags(TIME_ZONES), "--", target]);
        Packages::parse(&tool::output(&mut list)?)
    };
    let attempt = |tag: &str, linker: &str, overlay: Option<PathBuf>| {
        let mut build = toolchain.for_wasm("build");
        // -w without -s keeps function names, for backtraces.
        let linker = format!("-ldflags=-w {linker} {}", flags.ldflags.as_deref().unwrap_or_default());
        build.args(overlay.iter().flat_map(|overlay| [Path::new("-overlay"), overlay]));
        build.args(["-json", "-trimpath", "-buildvcs=false", &tags(tag), &linker, "-o"]).arg(out).args(["--", target]);
        tool::run(&mut build).map(|(status, events)| (!status.success()).then(|| Failures::parse(&events)))
    };

    helper::check_requirements(&folder)?;
    let packages = list("wasip1")?;
    packages.check_program(package)?;
    let failed = |failures: Failures| anyhow!("{package} does not build for Wasm{}", packages.explain(&failures));
    if helper::is_among(&packages) {
        helper::check_toolchain(&toolchain.version)?;
        // These let the helper tame os/signal.
        return attempt("ossignal", "-checklinkname=0", None)?.map_or(Ok(()), |failures| Err(failed(failures)));
    }

    let mut overlay = Overlay::new(&toolchain, scratch.path())?;
    overlay.add_shims(&packages)?;
    // Each failed package gets one more try. What was compiled before it is in go's cache by then.
    let mut retried = BTreeSet::new();
    while let Some(failures) = attempt(TIME_ZONES, "", Some(overlay.write()?))? {
        let (for_js, mut changed) = (list("js")?, false);
        for path in failures.packages().filter(|path| retried.insert(path.to_string())) {
            if let Some((package, for_js)) = packages.get(path).zip(for_js.get(path)) {
                changed |= overlay.use_js_files(package, for_js)?;
            }
        }
        if !changed {
            return Err(failed(failures));
        }
    }
    Ok(())
}
