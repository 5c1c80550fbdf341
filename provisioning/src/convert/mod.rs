//! `hibernal convert`: an operator's own manifests, with WasmOperators in place of its Deployments.

mod certificates;
mod container;
mod egress;
mod operator;
mod pod;
mod services;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use hibernal_api::items;
use hibernal_bundle::{Builder, Manifest, parse_manifests, parse_manifests_from};
use operator::Operator;
use serde_json::{Value, json};
use url::Url;

use crate::bundle::left_out;
use crate::output::to_yaml;
use crate::terminal;

/// Turn an operator's own manifests into Hibernal's, and print them
#[derive(clap::Args)]
pub struct Args {
    /// The module to run in place of a Deployment, which is NAME or NAMESPACE/NAME; repeat it for more. The name may
    /// be left out if there is only one Deployment
    #[arg(long, value_name = "[DEPLOYMENT=]FILE.wasm", required = true)]
    module: Vec<String>,
    #[command(flatten)]
    choices: Choices,
    /// Manifests in YAML or JSON, or - for standard input
    #[arg(value_name = "MANIFEST", required = true)]
    files: Vec<PathBuf>,
}

/// What the user decides.
#[derive(Default, clap::Args)]
struct Choices {
    /// A sidecar or init container that the operator can do without; repeat it for more
    #[arg(long, value_name = "NAME")]
    drop_container: Vec<String>,
    /// Let cert-manager go on making webhooks' self-signed certificates, which Hibernal otherwise makes itself
    #[arg(long)]
    keep_cert_manager: bool,
}

/// A `--module`.
struct Module {
    deployment: Option<String>,
    /// Its `spec.module`.
    source: Value,
}

impl Module {
    fn read(argument: &str) -> Result<Self> {
        // A path may have an `=` of its own.
        let (deployment, file) = match argument.split_once('=').filter(|_| !Path::new(argument).is_file()) {
            Some((deployment, file)) => (Some(deployment.to_owned()), Path::new(file)),
            None => (None, Path::new(argument)),
        };
        let digest = Builder::default().module(file)?;
        let url = Url::from_file_path(file.canonicalize()?).map_err(|()| anyhow!("{} has no URL", file.display()))?;
        Ok(Self { deployment, source: json!({"url": url.as_str(), "digest": digest.to_string()}) })
    }

    /// The place of its Deployment among `objects`.
    fn place(&self, objects: &[Manifest]) -> Result<usize> {
        let full_name = |object: &Manifest| format!("{}/{}", object.namespace(), object.name());
        let all: Vec<_> = objects.iter().enumerate().filter(|(_, object)| object.is("apps", "Deployment")).collect();
        ensure!(!all.is_empty(), "the manifests hold no Deployment");
        let is_meant = |object: &Manifest| {
            self.deployment.as_ref().is_none_or(|it| it == object.name() || *it == full_name(object))
        };
        let names = all.iter().map(|(_, object)| full_name(object)).collect::<Vec<_>>().join(", ");
        match (&all.iter().filter(|(_, object)| is_meant(object)).collect::<Vec<_>>()[..], &self.deployment) {
            ([(place, _)], _) => Ok(*place),
            ([], Some(name)) => bail!("there is no Deployment {name:?}; the manifests hold {names}"),
            _ => bail!("say which Deployment each module is for, as --module DEPLOYMENT=FILE.wasm; there are {names}"),
        }
    }
}

/// Runs the command. It prints no manifest unless it can print them all.
pub fn run(args: Args) -> Result<()> {
    let modules = args.module.iter().map(|argument| Module::read(argument)).collect::<Result<Vec<_>>>()?;
    let mut objects = Vec::new();
    for file in &args.files {
        let is_input = file == Path::new("-");
        let name = if is_input { Path::new("standard input") } else { file };
        let read = if is_input { parse_manifests_from(io::stdin().lock(), name) } else { parse_manifests(file) }?;
        if read.is_empty() {
            terminal::note(&format!("warning: {} holds no objects", name.display()));
        }
        objects.extend(read);
    }
    let stays = |object: &&Manifest| {
        left_out(object, &objects)
            .inspect(|cause| terminal::note(&format!("warning: {object} is left out: {cause}")))
            .is_none()
    };
    let (objects, notes) = convert(objects.iter().filter(stays).cloned().collect(), &modules, &args.choices)?;
    notes.iter().for_each(|note| terminal::note(note));
    terminal::print(&objects.iter().map(|object| format!("---\n{}", to_yaml(object))).collect::<Vec<_>>().join("\n"))
}

/// The objects in their order, and the lines that say what became of them.
fn convert(objects: Vec<Manifest>, modules: &[Module], choices: &Choices) -> Result<(Vec<Value>, Vec<String>)> {
    let mut seen = BTreeSet::new();
    if let Some(twin) = objects.iter().find(|object| pod::of(object).is_some() && !seen.insert(object.key())) {
        bail!("{twin} is defined twice; keep one");
    }
    let mut operators = Vec::<Operator>::new();
    for module in modules {
        let place = module.place(&objects)?;
        ensure!(operators.iter().all(|other| other.place != place), "{} is given two modules", objects[place]);
        operators.push(Operator::new(place, &objects[place], module.source.clone(), &choices.drop_container));
    }
    for name in &choices.drop_container {
        let is_known =
            operators.iter().flat_map(|operator| &operator.dropped).any(|container| container["name"] == **name);
        ensure!(is_known, "--drop-container {name}: no converted Deployment has such a container");
    }

    let mut output: Vec<_> = objects.iter().map(|object| object.value().clone()).collect();
    for operator in &mut operators {
        services::connect(operator, &objects, &mut output);
        certificates::replace(operator, &objects, &mut output, choices.keep_cert_manager);
        egress::advise(operator);
        output[operator.place] = operator.finish();
    }

    let section = |operator: &Operator, lines: &[String]| {
        lines.iter().fold(format!("{}:", objects[operator.place]), |text, line| {
            format!("{text}\n  - {}", terminal::inert(line))
        })
    };
    let failed = operators.iter().filter(|operator| !operator.errors.is_empty());
    if let Some(report) = failed.map(|operator| section(operator, &operator.errors)).reduce(|a, b| format!("{a}\n{b}"))
    {
        bail!(
            "some settings cannot be honoured; change the manifests, or the values that they are made from\n{report}"
        );
    }
    let mut notes: Vec<_> = operators.iter().map(|operator| section(operator, &operator.notes)).collect();
    let is_converted = |place: usize| operators.iter().any(|operator| operator.place == place);
    let others =
        objects.iter().enumerate().filter(|(place, object)| !is_converted(*place) && pod::of(object).is_some());
    notes.extend(others.map(|(_, object)| format!("{object} has no module, so it still runs as Pods")));
    output.retain(|object| !object.is_null());
    Ok((output, notes))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The fields of a mapping that say something. Charts leave many empty.
fn fields(mapping: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let is_blank = |value: &Value| [json!(null), json!(""), json!([]), json!({})].contains(value);
    mapping
        .as_object()
        .into_iter()
        .flatten()
        .filter(move |(_, value)| !is_blank(value))
        .map(|(key, value)| (&**key, value))
}

/// Adds to a list, which is made if need be.
fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}
