//! `hibernal bundle`: making and checking signed bundles.

mod fields;
mod precompile;
mod selection;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_base::Digest;
use hibernal_bundle::{Builder, Contents, Error, Manifest, SigningKey, Trust, limits, parse_manifests};
use serde_json::json;
use tempfile::NamedTempFile;

pub use self::fields::check as check_fields;
pub use self::precompile::{Compiler, Target, hibernald};
pub use self::selection::left_out;
use crate::terminal;

/// Make and check signed bundles.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Pack modules and their manifests into a signed bundle
    Create(Create),
    /// Check a bundle as a device would, and list what it holds
    Verify(Verify),
}

/// What goes into a bundle.
#[derive(clap::Args)]
pub struct Create {
    /// The signing key, from `hibernal keygen`
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// The bundle to write
    #[arg(long, value_name = "FILE.hib")]
    pub out: PathBuf,
    /// The name that devices compare versions under
    #[arg(long)]
    pub name: String,
    /// An integer, higher than the last bundle's of this name
    #[arg(long, value_name = "N", value_parser = parse_version)]
    pub version: u64,
    /// A module to include; repeat it for more. Manifests name a module by its digest
    #[arg(long, value_name = "FILE.wasm")]
    pub module: Vec<PathBuf>,
    /// Container images to include, as `docker save` writes them; repeat it for more
    #[arg(long, value_name = "FILE.tar")]
    pub image: Vec<PathBuf>,
    /// Have each device fill its own values in for ${values.KEY} in the manifests' strings
    #[arg(long)]
    pub use_values: bool,
    /// Include native code for these processors, so that devices need not compile
    #[arg(long, value_name = "TARGETS", value_delimiter = ',')]
    pub precompile: Vec<Target>,
    /// The hibernald that precompiles, of the devices' release [default: beside this program, or on the PATH]
    #[arg(long, value_name = "FILE", env = "HIBERNALD")]
    pub hibernald: Option<PathBuf>,
    /// Leave unknown fields for the device to judge, whose Kubernetes may be newer than this program
    #[arg(long)]
    pub skip_field_check: bool,
    /// Kubernetes manifests, in YAML or JSON. A file named *.wasm counts as a --module
    #[arg(value_name = "MANIFEST.yaml")]
    pub files: Vec<PathBuf>,
    /// For the objects that state none.
    #[arg(skip)]
    pub default_namespace: Option<String>,
}

/// Reads a bundle's version.
pub fn parse_version(text: &str) -> Result<u64, String> {
    let advice = if text.contains('.') { "; for 1.2.3 you could write 1002003" } else { "" };
    let version = text.parse().ok().filter(|version| *version <= limits::VERSION);
    version.ok_or_else(|| format!("a bundle's version is one whole number, from 0 to {}{advice}", limits::VERSION))
}

#[derive(clap::Args)]
struct Verify {
    /// A public key to trust; repeat it for more. With none, every bundle is refused
    #[arg(long, value_name = "FILE.pub")]
    trust: Vec<PathBuf>,
    /// The bundle
    #[arg(value_name = "FILE.hib")]
    bundle: PathBuf,
}

/// Runs a subcommand. `default_namespace` is that of `-n`.
pub fn run(args: Args, default_namespace: Option<String>) -> Result<()> {
    match args.command {
        Command::Create(args) => terminal::print(&summary(&create(Create { default_namespace, ..args })?)),
        Command::Verify(args) => {
            let trust = Trust::read(&args.trust)?;
            let contents = hibernal_bundle::verify(open(&args.bundle)?, &trust);
            terminal::print(&summary(&contents.with_context(|| args.bundle.display().to_string())?))
        }
    }
}

/// Opens a bundle file, unless its size alone rules it out.
pub fn open(path: &Path) -> Result<File> {
    let file = File::open(path).map_err(Error::file("read", path))?;
    Error::check_size(path.display(), file.metadata()?.len(), limits::BUNDLE)?;
    Ok(file)
}

/// Writes a bundle, whole or not at all.
pub fn create(args: Create) -> Result<Contents> {
    hibernal_bundle::check_name(&args.name)?;
    let key = SigningKey::read(&args.key)?;
    if let Ok(out) = fs::canonicalize(&args.out) {
        let mut inputs = args.files.iter().chain(&args.module).chain(&args.image).chain([&args.key]);
        let is_out = |input: &PathBuf| fs::canonicalize(input).is_ok_and(|input| input == out);
        ensure!(!inputs.any(is_out), "--out {} is one of the inputs", args.out.display());
    }
    let is_module = |path: &&PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("wasm"));
    let (more_modules, files): (Vec<_>, Vec<_>) = args.files.iter().partition(is_module);

    let mut builder = Builder::default();
    let mut modules: Vec<(Digest, &Path)> = Vec::new();
    for path in args.module.iter().chain(more_modules) {
        let digest = builder.module(path)?;
        if modules.iter().all(|(known, _)| *known != digest) {
            modules.push((digest, path));
        }
    }
    let manifests = read_manifests(&files, &modules, args.default_namespace.as_deref(), !args.skip_field_check)?;
    let is_empty = manifests.is_empty() && modules.is_empty() && args.image.is_empty();
    ensure!(!is_empty, "the bundle would be empty; give manifests and --module");
    builder.manifests(manifests.iter().cloned());
    args.image.iter().try_for_each(|path| builder.image(path))?;
    if args.use_values {
        builder.use_values()?;
    } else if hibernal_bundle::values::keys(&manifests).is_ok_and(|keys| !keys.is_empty()) {
        terminal::note("warning: ${values.KEY} stays as it is written, unless you give --use-values");
    }

    let mut out = temporary_beside(&args.out)?;
    let compiler = Compiler::new(args.hibernald)?;
    compiler.add_code(&mut builder, &modules, &args.precompile)?;
    let working = terminal::spinner("compressing");
    let index = builder.write(&args.name, args.version, &key, BufWriter::new(out.as_file_mut()))?;
    drop(working);
    Error::check_size("the bundle", out.as_file().metadata()?.len(), limits::BUNDLE)?;
    hibernal_base::file::persist(out.path(), &args.out)?;
    Ok(Contents { index, signer: key.public(), manifests })
}

/// A file to write first and then rename to `path`. It has the permissions of any new file, not a secret's.
pub fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path));
    Ok(file.map_err(Error::file("write", path))?)
}

/// Writes a file that anybody may read, whole or not at all.
pub fn replace(path: &Path, mut content: impl std::io::Read) -> Result<()> {
    let mut file = temporary_beside(path)?;
    std::io::copy(&mut content, file.as_file_mut()).map_err(Error::file("write", path))?;
    Ok(hibernal_base::file::persist(file.path(), path)?)
}

/// The objects of all `files`, checked against each other and against the bundle's modules.
pub fn read_manifests(
    files: &[&PathBuf],
    modules: &[(Digest, &Path)],
    namespace: Option<&str>,
    checks_fields: bool,
) -> Result<Vec<Manifest>> {
    let (mut sources, mut read) = (Vec::new(), Vec::new());
    for file in files {
        let manifests = parse_manifests(file)?;
        if manifests.is_empty() {
            terminal::note(&format!("warning: {} holds no objects", file.display()));
        }
        sources.extend(manifests.iter().map(|_| file.as_path()));
        read.extend(manifests);
        ensure!(
            read.len() <= limits::OBJECTS,
            "{}: a bundle holds at most {} objects",
            file.display(),
            limits::OBJECTS
        );
    }
    let mut all: Vec<(&Path, Manifest)> = Vec::new();
    for (file, manifest) in sources.into_iter().zip(&read) {
        if let Some(cause) = left_out(manifest, &read) {
            terminal::note(&format!("warning: {}: {manifest} is left out: {cause}", file.display()));
            continue;
        }
        let manifest = selection::placed(manifest, &read, namespace);
        if namespace.zip(manifest.stated_namespace()).is_some_and(|(given, own)| given != own) {
            terminal::note(&format!("warning: {}: {manifest} keeps its own namespace", file.display()));
        }
        if let Some((first, _)) = all.extract_if(.., |(_, earlier)| earlier.key() == manifest.key()).next() {
            terminal::note(&format!(
                "warning: {}: {manifest} replaces its namesake in {}",
                file.display(),
                first.display()
            ));
        }
        all.push((file, with_bundled_module(manifest, modules)));
    }
    // A failed export leaves an empty file, and devices delete what a new version lacks.
    ensure!(files.is_empty() || !all.is_empty(), "the manifests hold no objects");
    let manifests: Vec<_> = all.iter().map(|(_, manifest)| manifest.clone()).collect();
    let mut named = Vec::new();
    for (file, manifest) in &all {
        let place = format!("{}: {manifest}", file.display());
        if checks_fields && !check_fields(manifest, &manifests).context(place.clone())? {
            terminal::note(&format!("note: {place}: this kind is not known here, so the device will check its fields"));
        }
        let module = manifest.stored_module().with_context(|| file.display().to_string())?;
        if let Some(module) = module.filter(|module| modules.iter().all(|(bundled, _)| bundled != module)) {
            terminal::note(&format!(
                "warning: {place} names {module}, which is not in this bundle; a device must have it"
            ));
        }
        named.extend(module);
    }
    for (digest, path) in modules.iter().filter(|(digest, _)| !named.contains(digest)) {
        terminal::note(&format!("warning: no manifest names {} by its digest, {digest}, alone", path.display()));
    }
    Ok(manifests)
}

/// Gives the bundle's module to a WasmOperator that names none, if there is exactly one to give, and to one that names
/// it by its digest and a file of the workstation's, which no device has.
fn with_bundled_module(manifest: Manifest, modules: &[(Digest, &Path)]) -> Manifest {
    let mut value = manifest.value().clone();
    let (spec, module) = (&value["spec"], &value["spec"]["module"]);
    let unnamed = (module.is_null() || *module == json!({})) && (spec.is_object() || spec.is_null());
    let is_file = module["url"].as_str().is_some_and(|url| url.starts_with("file:"));
    let is_meant =
        |digest: &Digest| if unnamed { modules.len() == 1 } else { is_file && module["digest"] == digest.to_string() };
    match modules.iter().find(|(digest, _)| manifest.is_operator() && is_meant(digest)) {
        Some((digest, _)) => {
            value["spec"]["module"] = json!({"digest": digest.to_string()});
            value.sort_all_objects();
            value.try_into().expect("what names the object is unchanged")
        }
        None => manifest,
    }
}

fn summary(Contents { index, signer, manifests }: &Contents) -> String {
    let mut lines = vec![
        format!("{} version {}, signed by key {}", index.name, index.version, signer.fingerprint()),
        format!("contents  {}", index.content_id()),
    ];
    for module in &index.modules {
        lines.push(format!("module    {} ({} bytes)", module.digest, module.size));
        let code = index.code.iter().filter(|code| code.module == module.digest);
        lines.extend(code.map(|code| format!("  code    {} ({} bytes)", code.engine, code.file.size)));
    }
    for image in &index.images {
        lines.push(format!("image     {} ({} bytes)", image.names.join(", "), image.file.size));
    }
    lines.extend(index.values.iter().map(|key| format!("value     {key}")));
    lines.extend(manifests.iter().map(|manifest| format!("object    {manifest}")));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_dotted_version_is_refused_with_a_way_to_write_it() {
        assert_eq!(super::parse_version("7"), Ok(7));
        assert!(super::parse_version("1.0.0").unwrap_err().contains("for 1.2.3 you could write 1002003"));
        assert!(super::parse_version("9007199254740992").is_err());
    }
}
