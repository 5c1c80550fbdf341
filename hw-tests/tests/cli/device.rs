//! A control plane and a daemon that serves the management API, and the CLI to reach them with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
pub use hibernal_hw_tests::{ADDRESS, OTHER_ADDRESS, isolated};
use hibernal_hw_tests::{ControlPlane, Host, dist, eventually};
use serde_json::Value;

pub const PORT: u16 = 7443;
pub const GROUP: &str = "manage.hibernal.dev";
pub const BASE_PATH: &str = "/apis/manage.hibernal.dev/v1alpha1";

/// Waits until `holds`.
pub async fn until(what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    eventually(what, async || holds().await?.then_some(()).context("not yet")).await
}

pub fn text(path: &Path) -> &str {
    path.to_str().expect("the tests' paths are UTF-8")
}

/// What one run of the CLI gave.
#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Standard output, if it succeeded.
    pub fn ok(self) -> Result<String> {
        ensure!(self.code == Some(0), "expected success: {self:#?}");
        Ok(self.stdout)
    }

    pub fn json(self) -> Result<Value> {
        Ok(serde_json::from_str(&self.ok()?)?)
    }

    /// Checks that it succeeded and printed `text`.
    pub fn says(self, text: &str) -> Result<()> {
        ensure!(self.code == Some(0) && self.stdout.contains(text), "expected {text:?}: {self:#?}");
        Ok(())
    }

    /// Checks that it exited with 1, and named `cause`.
    pub fn fails(self, cause: &str) -> Result<Self> {
        ensure!(self.code == Some(1) && self.stderr.contains(cause), "expected failure with {cause:?}: {self:#?}");
        Ok(self)
    }
}

/// Someone who holds a kubeconfig.
pub struct User(pub PathBuf);

impl User {
    pub fn command(&self, args: &[&str]) -> Result<tokio::process::Command> {
        let mut command = tokio::process::Command::new(dist("hibernal")?);
        command.env_clear().env("KUBECONFIG", &self.0).args(args).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    pub async fn run(&self, args: &[&str]) -> Result<Run> {
        let ended = self.command(args)?.output().await?;
        let (stdout, stderr) = (String::from_utf8(ended.stdout)?, String::from_utf8(ended.stderr)?);
        Ok(Run { code: ended.status.code(), stdout, stderr })
    }

    /// The same user, with a kubeconfig that `edit` has changed.
    pub fn edited(&self, edit: impl FnOnce(&mut Value)) -> Result<Self> {
        let mut kubeconfig = serde_json::from_slice(&fs::read(&self.0)?)?;
        edit(&mut kubeconfig);
        let path = self.0.with_extension(format!("{:08x}", fastrand::u32(..)));
        fs::write(&path, kubeconfig.to_string())?;
        Ok(Self(path))
    }
}

pub struct Device {
    pub host: Host,
    pub cluster: ControlPlane,
    pub admin: User,
}

impl Device {
    /// Starts a device that trusts the key `fleet`, with further daemon `flags`, and waits for its management API.
    pub async fn start(flags: &[&str]) -> Result<Self> {
        let mut device = Self::prepare().await?;
        device.host.args.push(format!("--manage-addr={ADDRESS}:{PORT}").into());
        device.host.args.extend(flags.iter().map(Into::into));
        device.restart().await?;
        Ok(device)
    }

    /// A control plane, and a daemon that is not running yet.
    pub async fn prepare() -> Result<Self> {
        let cluster = ControlPlane::start().await?;
        cluster.namespace("default").await?;
        let mut device = Self { host: Host::new(&cluster)?, admin: User(cluster.kubeconfig().to_owned()), cluster };
        device.admin.run(&["keygen", "--out", &device.path("fleet")]).await?.ok()?;
        device.host.args = vec!["--trust".into(), device.path("fleet.pub").into(), "--manage-resync=1s".into()];
        Ok(device)
    }

    /// Kills the daemon, starts it, and waits for its management API.
    pub async fn restart(&mut self) -> Result<()> {
        self.host.restart(&self.cluster).await?;
        self.managed().await
    }

    pub async fn managed(&self) -> Result<()> {
        eventually("the management API", async || self.admin.run(&["ls", "bundles"]).await?.ok().map(drop)).await
    }

    /// The path of a scratch file.
    pub fn path(&self, name: &str) -> String {
        text(&self.host.dir().join(name)).to_owned()
    }

    /// Writes a scratch file, and returns its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> Result<String> {
        fs::write(self.path(name), content)?;
        Ok(self.path(name))
    }

    /// Makes a bundle with the CLI, signed with the scratch key `key`, and returns its path.
    pub async fn bundle(
        &self,
        key: &str,
        name: &str,
        version: u32,
        module: &[u8],
        manifests: &[Value],
    ) -> Result<String> {
        self.bundle_with(key, (name, version), module, manifests, &[]).await
    }

    /// [`bundle`](Self::bundle), with `more` flags.
    pub async fn bundle_with(
        &self,
        key: &str,
        (name, version): (&str, u32),
        module: &[u8],
        manifests: &[Value],
        more: &[&str],
    ) -> Result<String> {
        let (key, out) = (self.path(&format!("{key}.key")), self.path(&format!("{name}-{version}-{key}.hib")));
        let documents: Vec<_> = manifests.iter().map(Value::to_string).collect();
        let manifests = self.file("manifests.yaml", documents.join("\n---\n"))?;
        let (module, version) = (self.file("bundled.wasm", module)?, version.to_string());
        let flags = ["--key", &key, "--out", &out, "--name", name, "--version", &version, "--module", &module];
        self.admin.run(&[&["bundle", "create"], &flags[..], more, &[&manifests]].concat()).await?.ok()?;
        Ok(out)
    }

    /// The installed version of a bundle, once no change to it is under way.
    pub async fn installed(&self, name: &str) -> Result<Option<u64>> {
        let bundles = self.admin.run(&["ls", "bundles", "-o", "json"]).await?.json()?;
        let bundle = bundles.as_array().context("a list")?.iter().find(|bundle| bundle["name"] == name);
        ensure!(bundle.is_none_or(|bundle| bundle["busy"] != true), "{name} is being changed");
        Ok(bundle.and_then(|bundle| bundle["version"].as_u64()))
    }

    /// The digest that an operator's spec names.
    pub async fn module_of(&self, namespace: &str, name: &str) -> Result<String> {
        let described = self.admin.run(&["describe", "-n", namespace, name, "-o", "json"]).await?.json()?;
        Ok(described["spec"]["module"]["digest"].as_str().context("no digest")?.to_owned())
    }

    /// A user who may push in `namespace`, and write the WasmOperators there.
    pub async fn pusher(&self, name: &str, namespace: &str) -> Result<User> {
        let all = ["create", "get", "list", "patch", "update", "delete"];
        for (group, resource) in [(GROUP, "uploads"), (GROUP, "uploads/finish"), ("hibernal.dev", "wasmoperators")] {
            self.cluster.grant(name, Some(namespace), group, resource, &all).await?;
        }
        self.user(name)
    }

    /// A user without rights.
    pub fn user(&self, name: &str) -> Result<User> {
        Ok(User(self.cluster.kubeconfig_for(name, None)?))
    }
}
