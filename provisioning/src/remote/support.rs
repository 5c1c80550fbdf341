//! `hibernal support-bundle`
//!
//! It never reads a Secret or a ConfigMap, and takes every literal value out of what it does read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use hibernal_api::manage::API_SERVICE_PATH;
use hibernal_api::{AnyJson, WasmOperator};
use kube::api::ListParams;
use kube::{Api, Resource};
use serde::Serialize;
use serde_json::{Value, json};

use super::redact::{MASK, Redactor};
use super::{describe, logs};
use crate::cluster::{Cluster, Clusters, Scope};
use crate::output::to_json;
use crate::terminal::{self, explain, inert};

/// Gather a device's state, without secrets, into an archive for a bug report. Without -n, it covers every namespace if you may read them
#[derive(clap::Args)]
pub struct Args {
    /// The archive to write [default: hibernal-support-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Add what operators have printed. They may have printed secrets: read it before you pass it on
    #[arg(long)]
    logs: bool,
    #[command(flatten)]
    scope: Scope,
}

/// One device's files, by name.
type Files = Vec<(String, String)>;

/// Runs the command.
pub async fn run(clusters: &Clusters, args: Args) -> Result<()> {
    let now = jiff::Timestamp::now();
    let default = || format!("hibernal-support-{}.tar.gz", now.strftime("%Y%m%dT%H%M%SZ")).into();
    let out = args.out.clone().unwrap_or_else(default);
    ensure!(!out.exists(), "{} exists; name another file with --out", out.display());

    let results = clusters.each(async |cluster| gather(cluster, &args, clusters.namespace.is_some()).await).await?;
    let mut files = Files::new();
    for (position, (context, gathered)) in results.successes().enumerate() {
        // A context's name is free text; numbering keeps two that look alike apart.
        let plain: String =
            context.chars().take(60).map(|it| if it.is_ascii_alphanumeric() { it } else { '-' }).collect();
        let folder = format!("hibernal-support/{}-{plain}", position + 1);
        files.extend(gathered.iter().map(|(name, text)| (format!("{folder}/{name}"), text.clone())));
    }
    if !files.is_empty() {
        write(&out, &files, now).with_context(|| format!("cannot write {}", out.display()))?;
        terminal::print(&out.display().to_string())?;
    }
    results.conclude()
}

/// Fails if the operators cannot be listed. Any other gap is noted, and the rest is gathered.
async fn gather(cluster: &Cluster, args: &Args, has_namespace: bool) -> Result<Files> {
    let _working = terminal::spinner(&cluster.label("gathering"));
    let may_see_all = async || {
        Api::<WasmOperator>::all(cluster.client.clone()).list_metadata(&ListParams::default().limit(1)).await.is_ok()
    };
    let scope = Scope { all_namespaces: args.scope.all_namespaces || (!has_namespace && may_see_all().await) };
    let namespace = cluster.namespace_in(scope);
    let get = async |path: &str| -> Result<Value> {
        cluster
            .client
            .request(http::Request::get(path).body(Vec::new())?)
            .await
            .map(|AnyJson(value)| value)
            .map_err(|error| cluster.diagnose(error))
    };
    let mut operators: Vec<Value> =
        serde_json::from_value(get(&WasmOperator::url_path(&(), namespace)).await?["items"].take())?;
    let redactor = Redactor::new(&mut operators);

    let mut parts = vec![
        ("operators.json".to_owned(), document(Ok(&operators))),
        (
            "versions.json".into(),
            document(get("/version").await.map(|it| json!({"hibernal": env!("CARGO_PKG_VERSION"), "kubernetes": it}))),
        ),
        ("apiservice.json".into(), document(get(API_SERVICE_PATH).await.map(|mut it| it["status"].take()))),
        ("nodes.json".into(), document(get("/api/v1/nodes").await.map(|nodes| node_summaries(&nodes)))),
    ];
    let mut instances = cluster.instances(scope).await;
    instances.iter_mut().flatten().for_each(|it| it.status.reason = redactor.message(&it.status.reason));
    let mut events = describe::events(cluster, namespace, "involvedObject.kind=WasmOperator").await;
    events.iter_mut().flatten().for_each(|it| it.message = redactor.message(&it.message));
    let mut bundles = cluster.bundles().await;
    // The API server quotes a value that it refuses, and it may have been a Secret's.
    bundles
        .iter_mut()
        .flatten()
        .filter_map(|it| it.last.as_mut().filter(|last| !last.ok))
        .for_each(|last| last.reason = MASK.into());
    parts.extend([
        ("instances.json".into(), document(instances)),
        ("events.json".into(), document(events)),
        ("bundles.json".into(), document(bundles)),
    ]);

    for operator in operators.iter().filter(|_| args.logs) {
        let name = |field: &str| crate::names::parse(operator["metadata"][field].as_str().unwrap_or_default());
        let (Ok(namespace), Ok(name)) = (name("namespace"), name("name")) else { continue };
        // Logs may hold secrets, so those of other namespaces come only when they are asked for.
        if cluster.namespace_in(args.scope).is_some_and(|own| own != namespace) {
            cluster.warn(&format!("the log of {namespace}/{name} needs -A, or its namespace in -n"));
            continue;
        }
        let mut log = String::new();
        let keep = |line: &str| {
            log += &(inert(&redactor.mask(line)) + "\n");
            Ok(())
        };
        let read = logs::read(cluster, &cluster.client, (&namespace, &name), "timestamps=true", keep).await;
        parts.push((format!("logs/{namespace}/{name}.log"), read.map(|()| log)));
    }

    let (mut files, mut gaps) = (Files::new(), String::new());
    for (name, part) in parts {
        match part {
            Ok(text) => files.push((name, text)),
            Err(error) => {
                let gap = format!("{name} is left out: {}", explain(&error));
                cluster.warn(&gap);
                gaps += &(inert(&gap) + "\n");
            }
        }
    }
    files.extend((!gaps.is_empty()).then(|| ("missing.txt".to_owned(), gaps)));
    Ok(files)
}

fn document(value: Result<impl Serialize>) -> Result<String> {
    Ok(to_json(&serde_json::to_value(value?)?) + "\n")
}

/// Leaves out annotations, where k3s records its arguments and environment.
fn node_summaries(nodes: &Value) -> Vec<Value> {
    let summary = |node: &Value| {
        let status = &node["status"];
        json!({
            "name": node["metadata"]["name"],
            "system": status["nodeInfo"],
            "capacity": status["capacity"],
            "conditions": status["conditions"],
        })
    };
    nodes["items"].as_array().into_iter().flatten().map(summary).collect()
}

fn write(out: &Path, files: &Files, time: jiff::Timestamp) -> Result<()> {
    let folder = hibernal_base::file::folder_of(out);
    std::fs::create_dir_all(folder)?;
    let mut archive =
        tar::Builder::new(GzEncoder::new(tempfile::NamedTempFile::new_in(folder)?, Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(time.as_second().try_into().unwrap_or(0));
        archive.append_data(&mut header, name, text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.persist_noclobber(out)?;
    Ok(())
}
