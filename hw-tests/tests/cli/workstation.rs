//! An author's workstation: the installed programs and a folder for projects, both outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{ControlPlane, dist, eventually, repository};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::device::Run;

/// How long a build may take, on a cold cache and a loaded machine.
pub const BUILD: Duration = Duration::from_secs(1800);

pub struct Workstation {
    folder: TempDir,
    /// The kubeconfig that commands get.
    pub kubeconfig: PathBuf,
}

impl Workstation {
    pub fn new() -> Result<Self> {
        let folder = TempDir::with_prefix("hibernal-workstation-")?;
        fs::create_dir(folder.path().join("bin"))?;
        for program in ["hibernal", "hibernald"] {
            // Copied by another process: a file that this one has open for writing while it forks cannot be run.
            ensure!(Command::new("cp").arg(dist(program)?).arg(folder.path().join("bin")).status()?.success());
        }
        Ok(Self { kubeconfig: folder.path().join("no-kubeconfig"), folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The installed CLI, in `folder`, with the build cache of the other guests.
    pub fn command(&self, folder: &str, args: &[&str]) -> Command {
        let mut command = Command::new(repository().join("scripts/cargo-wasm"));
        command.arg("exec").arg(self.path("bin/hibernal")).args(args).current_dir(self.path(folder));
        command.env("KUBECONFIG", &self.kubeconfig).env("CARGO_NET_OFFLINE", "true");
        command.env_remove("HIBERNAL_KEY").env_remove("HIBERNAL_FLEET").env_remove("HIBERNALD");
        command
    }

    pub async fn run(&self, folder: &str, args: &[&str]) -> Result<Run> {
        run(self.command(folder, args)).await
    }

    /// Replaces text in a file.
    pub fn edit(&self, file: &str, old: &str, new: &str) -> Result<()> {
        let text = fs::read_to_string(self.path(file))?;
        ensure!(text.contains(old), "{file} lacks {old:?}");
        Ok(fs::write(self.path(file), text.replace(old, new))?)
    }
}

pub async fn run(command: Command) -> Result<Run> {
    let ended = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    let (stdout, stderr) = (String::from_utf8(ended.stdout)?, String::from_utf8(ended.stderr)?);
    Ok(Run { code: ended.status.code(), stdout, stderr })
}

/// The example object of the project `name`, changed to greet `whom`.
pub fn greeting(name: &str, whom: &str) -> Value {
    json!({
        "apiVersion": format!("{name}.example.com/v1"),
        "kind": "Greeting",
        "metadata": {"name": "world", "namespace": name},
        "spec": {"name": whom},
    })
}

/// Waits until the example object of the project `name` is reconciled to `message`, and returns its ConfigMap.
pub async fn greeted(cluster: &ControlPlane, name: &str, message: &str) -> Result<Value> {
    let config_map =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "greeting-world", "namespace": name}});
    eventually(message, async || {
        let (greeting, made) = (cluster.get(&greeting(name, "")).await?, cluster.get(&config_map).await?);
        let status = json!({"message": message, "observedGeneration": greeting["metadata"]["generation"]});
        ensure!(greeting["status"] == status && made["data"]["message"] == message, "{greeting}, {made}");
        ensure!(made["metadata"]["ownerReferences"][0]["uid"] == greeting["metadata"]["uid"], "{made}");
        Ok(config_map.clone())
    })
    .await
}

/// Applies a project's example, and checks that its operator follows the object and mends the ConfigMap.
pub async fn reconciles(cluster: &ControlPlane, project: &Path) -> Result<()> {
    let name = project.file_name().and_then(|name| name.to_str()).context("a project has a name")?;
    let example = project.join("example.yaml");
    cluster.serves(&format!("/apis/{name}.example.com/v1/greetings")).await?;
    cluster.kubectl(&["apply", "--validate=false", "-f", crate::device::text(&example)]).await?;
    let config_map = greeted(cluster, name, "Hello, world!").await?;
    cluster.delete(&config_map).await?;
    greeted(cluster, name, "Hello, world!").await?;
    cluster.apply(&greeting(name, "again")).await?;
    greeted(cluster, name, "Hello, again!").await.map(drop)
}
