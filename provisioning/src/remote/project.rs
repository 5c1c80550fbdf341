//! `hibernal push` in a project: installs what `hibernal build` made.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_bundle::{Contents, SigningKey};

use super::preview::Preview;
use super::push::{push_bundle, read};
use super::upload::{Source, upload};
use crate::cluster::{Cluster, Clusters};
use crate::output::{Change, Output};
use crate::project::Project;
use crate::terminal;

/// The device compiles the module.
const READY_LIMIT: Duration = Duration::from_secs(600);

/// Pushes the project that the current folder is in.
pub async fn push(clusters: &Clusters, output: Output, preview: Preview) -> Result<()> {
    let project = Project::around(Path::new(".")).context("name a bundle or a module to push")?;
    let file = project.bundle();
    let built = file.metadata().and_then(|metadata| metadata.modified());
    let built = built.with_context(|| format!("run `hibernal build` first: cannot read {}", file.display()))?;
    if let Some((newer, ..)) = project.sources().unwrap_or_default().iter().find(|(_, changed, _)| *changed > built) {
        terminal::note(&format!("warning: {} has changed since `hibernal build`", newer.display()));
    }
    let (bundle, contents) = read(&file).with_context(|| format!("cannot push {}", file.display()))?;
    let contents = contents.with_context(|| format!("{} is not a bundle; run `hibernal build`", file.display()))?;
    let has_operator = contents.manifests.iter().any(|manifest| manifest.is_operator());
    ensure!(has_operator, "the project's manifests have no WasmOperator; `hibernal adopt` writes one");

    let results = if SigningKey::read(&project.own_key()).is_ok_and(|key| key.public() == contents.signer) {
        let (module, _) = read(&project.module()).context("cannot read the module; run `hibernal build`")?;
        let bundled = contents.index.modules.iter().map(|module| module.digest).eq([module.digest]);
        ensure!(bundled, "{} is not the bundle's module; run `hibernal build`", module.path.display());
        terminal::note(
            "note: no device trusts the project's own key, so the module and the manifests go without their bundle. \
             For rollback and precompiled code, build with --key",
        );
        let target = format!("project/{}", project.name);
        let push = async |cluster: &Cluster| match preview.is_on() {
            true => preview.bundle(cluster, &contents, false).await,
            false => Ok(vec![Change::new(&target, loosely(cluster, &module, &contents).await)]),
        };
        clusters.each(push).await?
    } else {
        clusters.each(async |cluster| push_bundle(cluster, &bundle, &contents, preview).await).await?
    };
    results.print_changes(output)
}

/// Does what the caller could do with `push --upload-only` and `kubectl apply`, and waits for the operators.
async fn loosely(cluster: &Cluster, module: &Source, contents: &Contents) -> Result<String> {
    cluster.ask::<serde_json::Value>(http::Method::GET, "", Vec::new()).await?;
    hibernal_apply::check(&cluster.client, contents).await?;
    upload(cluster, module, async || Ok(())).await?;
    hibernal_apply::apply(&cluster.client, contents).await?;

    let _waiting = terminal::spinner(&cluster.label("waiting for the operator"));
    let operators: Vec<_> = contents.manifests.iter().filter(|manifest| manifest.is_operator()).collect();
    hibernal_apply::wait_ready(&cluster.client, &operators, READY_LIMIT).await?;
    Ok(format!("version {} applied", contents.index.version))
}
