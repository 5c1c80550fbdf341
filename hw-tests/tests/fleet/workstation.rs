//! A workstation: a folder with a fleet in it, in which the CLI and other programs run.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use hibernal_hw_tests::{dist, output, tool};
use tempfile::TempDir;

pub struct Workstation(TempDir);

impl Workstation {
    pub async fn new() -> Result<Self> {
        let this = Self(TempDir::with_prefix("hibernal-workstation-")?);
        tool("kubectl").await?;
        this.run("hibernal init").await?;
        Ok(this)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.path(name)).context(name.to_owned())
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.path(name), content)?)
    }

    /// Saves `text` as Notepad's "Unicode" does.
    pub fn write_on_windows(&self, name: &str, text: &str) -> Result<()> {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        self.write(name, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
    }

    /// A shell script that finds the built CLI and the tests' tools.
    pub fn command(&self, script: &str) -> Result<Command> {
        let own = [dist("")?, hibernal_hw_tests::cache_dir().join("bin")];
        let path = format!("{}:{}:{}:/usr/sbin:/sbin", own[0].display(), own[1].display(), env::var("PATH")?);
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.0.path()).env("PATH", path).env("NO_PROXY", "*");
        command.env("KUBECONFIG", self.path("fleet/kubeconfig")).env("KUBECACHEDIR", self.path("kubectl-cache"));
        command.env_remove("HIBERNAL_FLEET");
        Ok(command)
    }

    /// What a script prints, without the last newline.
    pub async fn run(&self, script: &str) -> Result<String> {
        Ok(output(self.command(script)?).await?.trim_end().into())
    }

    /// Checks that a script fails, and says `cause`.
    pub async fn refuses(&self, script: &str, cause: &str) -> Result<()> {
        let error = self.run(script).await.err().with_context(|| format!("`{script}` succeeded"))?.to_string();
        let said = error.split_once("exit status: ").context(error.clone())?.1;
        anyhow::ensure!(said.contains(cause), "`{script}` did not say {cause:?}, but: {said}");
        Ok(())
    }

    /// Makes `NAME.hib`, signed by `key`, which holds the ConfigMap `NAME`.
    pub async fn small_bundle(&self, name: &str, key: &str) -> Result<()> {
        self.write("map.yaml", format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}}}"))?;
        let create = format!("hibernal bundle create --key {key} --name {name} --version 1 --out {name}.hib map.yaml");
        self.run(&create).await.map(drop)
    }

    /// A disk file's boot partition, as mtools names it.
    pub async fn boot_partition(&self, disk: &str) -> Result<String> {
        let table: serde_json::Value = serde_json::from_str(&self.run(&format!("sfdisk --json {disk}")).await?)?;
        let start = table["partitiontable"]["partitions"][0]["start"].as_u64().context("no partition")?;
        Ok(format!("{disk}@@{}", start * 512))
    }
}
