//! `hibernal build`

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hibernal_base::Digest;
use hibernal_bundle::{Contents, SigningKey};
use tempfile::NamedTempFile;

use super::settings::{Language, Project};
use super::{go, rust, scaffold};
use crate::bundle::{self, Compiler, Create, Target};
use crate::{keygen, terminal};

/// Build a project's module and bundle into its dist folder, or any Go operator's module with --package
#[derive(clap::Args)]
pub struct Args {
    /// Build only the module of this Go package, such as ./cmd/controller. It needs no project, and changes no file
    #[arg(long, value_name = "PKG", requires = "out")]
    #[arg(conflicts_with_all = ["version", "precompile", "skip_field_check"])]
    package: Option<String>,
    /// Where --package writes the module
    #[arg(long, value_name = "FILE.wasm", requires = "package")]
    out: Option<PathBuf>,
    #[command(flatten)]
    go: go::Flags,
    /// The signing key [default: the project's setting, the fleet's key, or else one made for the project]
    #[arg(long, value_name = "FILE", env = "HIBERNAL_KEY")]
    key: Option<PathBuf>,
    /// The bundle's version [default: the time in seconds, if anything has changed]
    #[arg(long, value_name = "N", value_parser = bundle::parse_version)]
    version: Option<u64>,
    /// Include native code for these processors [default: the project's setting]
    #[arg(long, value_name = "TARGETS", value_delimiter = ',')]
    precompile: Option<Vec<Target>>,
    /// The hibernald that precompiles, of the devices' release [default: beside this program, or on the PATH]
    #[arg(long, value_name = "FILE", env = "HIBERNALD")]
    hibernald: Option<PathBuf>,
    /// Leave unknown fields for the device to judge, whose Kubernetes may be newer than this program
    #[arg(long)]
    skip_field_check: bool,
    /// A folder in the project, or in the Go module
    #[arg(default_value = ".")]
    folder: PathBuf,
}

/// Runs the command. A failure leaves the last build's files as they were.
pub fn run(args: Args) -> Result<()> {
    if let (Some(package), Some(out)) = (&args.package, &args.out) {
        return build_package(&args.folder, package, &args.go, out);
    }
    let project = Project::around(&args.folder)?;
    let key = choose_key(&project, args.key)?;
    let signer = SigningKey::read(&key)?.public();
    let module = compile(&project)?;
    let (digest, files) = (Digest::of_file(&module)?, project.manifests()?);
    let precompile = args.precompile.or(project.settings.precompile.clone()).unwrap_or_default();
    if project.language == Language::Go && precompile.is_empty() {
        terminal::note("note: a small board cannot compile a Go module; for one, add --precompile aarch64");
    }

    let out = project.bundle();
    let last = bundle::open(&out).ok().and_then(|file| hibernal_bundle::inspect(file).ok());
    let is_current = |Contents { index, signer: last_signer, manifests }: &Contents| -> Result<bool> {
        Ok(*last_signer == signer
            && args.version.is_none_or(|version| version == index.version)
            && index.modules.iter().map(|module| module.digest).eq([digest])
            && index
                .code
                .iter()
                .map(|code| &code.engine)
                .eq(&Compiler::new(args.hibernald.clone())?.engines(&precompile)?)
            && *manifests == bundle::read_manifests(&Vec::from_iter(&files), &[(digest, &module)], None, false)?)
    };
    let (version, news) = match &last {
        Some(last) if is_current(last)? => {
            // `push` compares this time with the sources'.
            fs::File::options().append(true).open(&out)?.set_modified(SystemTime::now())?;
            (last.index.version, ", unchanged")
        }
        _ => {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let version = args.version.unwrap_or(now.max(last.map_or(0, |last| last.index.version + 1)));
            fs::create_dir_all(project.root.join("dist")).context("cannot make the dist folder")?;
            bundle::create(Create {
                key: key.clone(),
                out: out.clone(),
                name: project.name.clone(),
                version,
                module: vec![module.clone()],
                image: Vec::new(),
                use_values: false,
                precompile,
                hibernald: args.hibernald,
                skip_field_check: args.skip_field_check,
                files,
                default_namespace: None,
            })?;
            (version, "")
        }
    };
    let module = publish(&module, &bundle::temporary_beside(&project.module())?, &project.module())?;
    terminal::print(&format!(
        "{module}\nbundle  {} (version {version}{news})\nkey     {}",
        out.display(),
        key.display()
    ))
}

fn build_package(folder: &Path, package: &str, flags: &go::Flags, out: &Path) -> Result<()> {
    ensure!(!out.is_dir(), "--out {} is a folder; name a file, such as operator.wasm", out.display());
    // First, so that a wrong --out does not cost a whole build.
    let (copy, scratch) = (bundle::temporary_beside(out)?, tempfile::tempdir()?);
    let module = scratch.path().join("module.wasm");
    go::build(folder, package, flags, &module)?;
    terminal::print(&publish(&module, &copy, out)?)
}

/// Puts `module` at `out` by way of `copy`, and returns the line that says so.
fn publish(module: &Path, copy: &NamedTempFile, out: &Path) -> Result<String> {
    let bytes = fs::copy(module, copy).with_context(|| format!("cannot write {}", out.display()))?;
    hibernal_base::file::persist(copy.path(), out)?;
    Ok(format!("module  {} ({})", out.display(), indicatif::HumanBytes(bytes)))
}

/// Builds the module, and returns where the language's tools left it.
pub fn compile(project: &Project) -> Result<PathBuf> {
    if scaffold::helper_is_stale(project) {
        terminal::note("note: the project's helper library is not this release's; `hibernal adopt` replaces it");
    }
    match project.language {
        Language::Rust => rust::compile(project),
        Language::Go => go::compile(project),
    }
}

fn choose_key(project: &Project, flag: Option<PathBuf>) -> Result<PathBuf> {
    let of_fleet = |folder: &Path| folder.join("signing.key");
    let named = flag
        .or_else(|| Some(project.root.join(project.settings.key.as_ref()?)))
        .or_else(|| Some(of_fleet(env::var_os("HIBERNAL_FLEET").filter(|folder| !folder.is_empty())?.as_ref())));
    let mut nearby = project.root.ancestors().take(2).map(|folder| of_fleet(&folder.join("fleet")));
    if let Some(key) = named.or_else(|| nearby.find(|key| key.exists())) {
        return Ok(key);
    }
    let own = project.own_key();
    if !own.exists() {
        project.scratch()?;
        keygen::create(&own, &SigningKey::generate()?.to_pem(), 0o600)?;
    }
    Ok(own)
}
