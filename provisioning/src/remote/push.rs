//! `hibernal push`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_api::manage::Content;
use hibernal_base::Digest;
use hibernal_bundle::{Contents, limits};
use serde_json::{Map, Value, json};

use super::preview::Preview;
use super::rollout::{Rollout, Wait};
use super::upload::{Source, upload};
use crate::cluster::{Cluster, Clusters};
use crate::names::Target;
use crate::output::{Change, Output};
use crate::{names, terminal};

/// Install a bundle, or run a module, on a device
#[derive(clap::Args)]
pub struct Args {
    /// A bundle (.hib) or a module (.wasm) [default: what `hibernal build` made of this project]
    file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    preview: Preview,
    #[command(flatten)]
    module: ModuleArgs,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "For a module")]
struct ModuleArgs {
    /// The operator to create or update [default: the file's name]
    #[arg(long, value_parser = names::operator)]
    name: Option<String>,
    /// The ServiceAccount that the operator acts as
    #[arg(long, value_name = "NAME", value_parser = names::parse)]
    service_account: Option<String>,
    /// Set an environment variable, keeping the others; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Only store the module, for a manifest of your own to name by digest within the hour
    #[arg(long, conflicts_with_all = ["name", "service_account", "env", "timeout", "no_wait", "dry_run", "diff"])]
    upload_only: bool,
    #[command(flatten)]
    wait: Wait,
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Runs the command.
pub async fn run(clusters: &Clusters, Args { file, output, preview, module }: Args) -> Result<()> {
    let Some(file) = file else {
        ensure!(module == ModuleArgs::default(), "the options given are for a module; name its file");
        return super::project::push(clusters, output, preview).await;
    };
    let reading = terminal::spinner("reading");
    let (source, bundle) = read(&file).with_context(|| format!("cannot push {}", file.display()))?;
    drop(reading);
    let results = if let Some(contents) = bundle {
        ensure!(module == ModuleArgs::default(), "{} is a bundle; the options given are for a module", file.display());
        clusters.each(async |cluster| push_bundle(cluster, &source, &contents, preview).await).await?
    } else if module.upload_only {
        let store = async |cluster: &Cluster| {
            let stored = upload(cluster, &source, async || Ok(())).await;
            Ok(vec![Change::new(
                source.digest,
                stored.map(|new| if new { "stored" } else { "was stored already" }.into()),
            )])
        };
        clusters.each(store).await?
    } else {
        let name = module.name.clone().map_or_else(|| name_after(&file), Ok)?;
        let target = Target::Operator(name.clone());
        let push = async |cluster: &Cluster| {
            if !preview.is_on() {
                return Ok(vec![Change::new(&target, deploy(cluster, &source, &name, &module).await)]);
            }
            let rollout = Rollout::prepare(cluster, &name).await?;
            let (before, after) = rollout.rehearse(|spec| edit(spec, &source, &module)).await?;
            Ok(vec![preview.change(&target, before.as_ref(), Some(&after))])
        };
        clusters.each(push).await?
    };
    results.print_changes(output)
}

/// Tells what the file is by its first bytes, and checks a bundle, before any device is bothered.
pub fn read(path: &Path) -> Result<(Source, Option<Contents>)> {
    let metadata = path.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let mut magic = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut magic)?;
    let (content, limit) = match magic.as_slice() {
        b"\0asm" => (Content::Module, limits::MODULE),
        [0x1f, 0x8b, ..] => (Content::Bundle, limits::BUNDLE),
        b"\x7fELF" => bail!("it is native code, which a device loads only from a signed bundle"),
        _ => bail!("it is neither a WebAssembly module nor a bundle; for manifests alone, use kubectl apply"),
    };
    let size = metadata.len();
    ensure!(size <= limit, "it has {size} bytes; the limit is {} MiB", limit >> 20);
    let contents = match content {
        Content::Bundle => Some(hibernal_bundle::inspect(File::open(path)?)?),
        Content::Module => None,
    };
    Ok((Source { path: path.to_owned(), content, digest: Digest::of_reader(File::open(path)?)?, size }, contents))
}

/// Cargo writes `my_operator.wasm` for the crate `my-operator`.
fn name_after(file: &Path) -> Result<String> {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().replace('_', "-");
    names::parse(&stem).map_err(|cause| anyhow!("{cause}; name the operator with --name"))
}

/// Pushes a bundle, and says what came of it, or would.
pub async fn push_bundle(
    cluster: &Cluster,
    source: &Source,
    contents: &Contents,
    preview: Preview,
) -> Result<Vec<Change>> {
    if preview.is_on() {
        return preview.bundle(cluster, contents, true).await;
    }
    Ok(vec![Change::new(Target::Bundle(contents.index.name.clone()), install(cluster, source, contents).await)])
}

/// Installs a bundle, and says what was done.
pub async fn install(cluster: &Cluster, source: &Source, contents: &Contents) -> Result<String> {
    // An unreachable cluster, or one without hibernald, should say so and not fail on its first manifest.
    cluster.ask::<Value>(http::Method::GET, "", Vec::new()).await?;
    // Only the device has its values, so it checks and applies such a bundle itself, as the caller.
    let is_whole = contents.index.values.is_empty();
    if is_whole {
        let _checking = terminal::spinner(&cluster.label("checking manifests"));
        hibernal_apply::check(&cluster.client, contents).await?;
    }
    let apply = async || if is_whole { Ok(hibernal_apply::apply(&cluster.client, contents).await?) } else { Ok(()) };
    let changed = upload(cluster, source, apply).await?;
    Ok(format!("version {} {}", contents.index.version, if changed { "installed" } else { "was installed already" }))
}

/// The fields of an operator's `spec` that a push of a module replaces.
fn edit(spec: &Value, source: &Source, args: &ModuleArgs) -> Map<String, Value> {
    let mut fields = Map::new();
    fields.insert("module".into(), json!({"digest": source.digest}));
    fields.extend(args.service_account.as_ref().map(|account| ("serviceAccountName".into(), json!(account))));
    if !args.env.is_empty() {
        fields.insert("env".into(), with_variables(&spec["env"], &args.env));
    }
    fields
}

async fn deploy(cluster: &Cluster, source: &Source, name: &str, args: &ModuleArgs) -> Result<String> {
    let edit = |spec: &Value| edit(spec, source, args);
    // Tried first, so that a user who may not change the operator does not upload in vain.
    Rollout::prepare(cluster, name).await?.rehearse(edit).await?;
    upload(cluster, source, async || Ok(())).await?;
    Rollout::prepare(cluster, name).await?.perform(edit, &args.wait).await
}

/// A variable keeps its place, because later ones may refer to it.
fn with_variables(env: &Value, variables: &[(String, String)]) -> Value {
    let mut env = env.as_array().cloned().unwrap_or_default();
    for (name, value) in variables {
        let variable = json!({"name": name, "value": value});
        match env.iter_mut().rfind(|existing| existing["name"] == **name) {
            Some(existing) => *existing = variable,
            None => env.push(variable),
        }
    }
    env.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_replace_in_place_or_come_last() {
        let env = json!([{"name": "A", "valueFrom": {}}, {"name": "B", "value": "$(A)"}]);
        let set = ["C=", "A=x=y"].map(|text| parse_variable(text).unwrap());
        let expected =
            json!([{"name": "A", "value": "x=y"}, {"name": "B", "value": "$(A)"}, {"name": "C", "value": ""}]);
        assert_eq!(with_variables(&env, &set), expected);
    }

    #[test]
    fn an_operator_is_named_after_its_file() {
        assert_eq!(name_after(Path::new("target/My_Operator.wasm")).unwrap(), "my-operator");
        assert!(name_after(Path::new("ring (1).wasm")).unwrap_err().to_string().contains("--name"));
    }

    #[test]
    fn files_that_cannot_be_pushed_are_refused_on_the_workstation() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let refusal = |path: &Path| read(path).err().unwrap().to_string();
        for (bytes, cause) in
            [(&b""[..], "neither"), (b"kind: WasmOperator", "kubectl apply"), (b"\x7fELF\x02", "native code")]
        {
            std::fs::write(&file, bytes).unwrap();
            assert!(refusal(file.path()).contains(cause), "{cause}");
        }
        std::fs::write(&file, b"\0asm").unwrap();
        file.as_file().set_len(limits::MODULE + 1).unwrap();
        assert!(refusal(file.path()).contains("the limit is 512 MiB"));
        assert!(refusal(file.path().parent().unwrap()).contains("not a regular file"));
    }
}
