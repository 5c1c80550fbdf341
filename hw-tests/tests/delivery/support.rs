//! A workstation with a signing key, a device that trusts it, and small guests that compile in a moment.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Authority, ControlPlane, Guest, Host, Operator, digest, dist, eventually, output, repository};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The namespace of the operators and ConfigMaps in these tests.
pub const DEMO: &str = "demo";

/// A folder with the key pair `site.key` and `site.pub`, in which the CLI runs.
pub struct Workstation(TempDir);

impl Workstation {
    pub async fn new() -> Result<Self> {
        let this = Self(TempDir::with_prefix("hibernal-workstation-")?);
        this.hibernal("keygen --out site").await?;
        Ok(this)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        fs::write(self.path(name), content)?;
        Ok(self.path(name))
    }

    /// The CLI with these words as its arguments.
    pub fn command(&self, words: &str) -> Result<Command> {
        let mut command = Command::new(dist("hibernal")?);
        command.args(words.split_whitespace()).current_dir(self.0.path());
        command.env("DOCKER_CONFIG", self.0.path()).env("NO_PROXY", "*");
        Ok(command)
    }

    pub async fn hibernal(&self, words: &str) -> Result<String> {
        output(self.command(words)?).await
    }

    /// What the CLI says when it fails, which it must.
    pub async fn refusal(&self, words: &str) -> Result<String> {
        let error = self.hibernal(words).await.err().with_context(|| format!("`{words}` succeeded"))?.to_string();
        Ok(error.split_once("exit status: ").context(error.clone())?.1.to_owned())
    }

    /// A bundle that `site.key` has signed.
    pub async fn bundle(&self, name: &str, version: u64, modules: &[&[u8]], objects: &[Value]) -> Result<Vec<u8>> {
        let mut words = format!("bundle create --key site.key --out out.hib --name {name} --version {version}");
        for (n, module) in modules.iter().enumerate() {
            self.write(&format!("{n}.wasm"), module)?;
            words += &format!(" --module {n}.wasm");
        }
        self.write("objects.yaml", objects.iter().map(|object| format!("---\n{object}\n")).collect::<String>())?;
        self.hibernal(&format!("{words} objects.yaml")).await?;
        Ok(fs::read(self.path("out.hib"))?)
    }

    /// The bundle `case`, of these files in `hw-tests/fixtures/cases`.
    pub async fn case(&self, version: u64, module: Option<&[u8]>, files: &[&str]) -> Result<Vec<u8>> {
        let mut command =
            self.command(&format!("bundle create --key site.key --out out.hib --name case --version {version}"))?;
        command
            .args(module.map(|module| self.write("0.wasm", module)).transpose()?)
            .args(files.iter().map(|it| case(it)));
        output(command).await?;
        Ok(fs::read(self.path("out.hib"))?)
    }

    /// The bundle `demo`: the operator `a` on the [`sleeper`] `v<version>`, and `settings` that name the version.
    pub async fn demo(&self, version: u64) -> Result<Vec<u8>> {
        let module = sleeper(&format!("v{version}"));
        self.bundle("demo", version, &[&module], &[stored("a", &module).manifest(), config("settings", version)]).await
    }
}

/// A cluster with the namespace [`DEMO`], and a daemon that trusts the workstation and watches `stick`.
pub struct Site {
    pub host: Host,
    pub cluster: ControlPlane,
    pub workstation: Workstation,
    pub stick: PathBuf,
}

impl Site {
    pub async fn start() -> Result<Self> {
        let mut this = Self::new().await?;
        this.restart().await?;
        Ok(this)
    }

    /// A site whose daemon has not been started.
    pub async fn new() -> Result<Self> {
        let (cluster, workstation) = (ControlPlane::start().await?, Workstation::new().await?);
        cluster.namespace(DEMO).await?;
        let mut this = Self { host: Host::new(&cluster)?, stick: workstation.path("stick"), cluster, workstation };
        fs::create_dir(&this.stick)?;
        this.flag("--trust", this.workstation.path("site.pub"));
        this.flag("--sideload-dir", this.stick.clone());
        this.host.env.push(("NO_PROXY".into(), "*".into()));
        Ok(this)
    }

    /// Adds a flag for the next start.
    pub fn flag(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.host.args.extend([name.into(), value.as_ref().to_owned()]);
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.host.restart(&self.cluster).await
    }

    /// Puts a bundle on the stick, whole at once.
    pub fn plug(&self, name: &str, bundle: &[u8]) -> Result<()> {
        Ok(fs::rename(self.workstation.write("copying", bundle)?, self.stick.join(name))?)
    }

    /// Waits for a bundle's result file, checks its `ok`, and returns its reason.
    pub async fn result(&self, name: &str, ok: bool) -> Result<String> {
        let path = self.stick.join(format!("{name}.result"));
        let result: Value = serde_json::from_slice(&eventually(name, async || Ok(fs::read(&path)?)).await?)?;
        ensure!(result["ok"] == ok, "{name} has the result {result}");
        Ok(result["reason"].as_str().context("a result has a reason")?.to_owned())
    }

    /// Plugs a bundle in, waits for its [`result`](Self::result), and pulls it out.
    pub async fn sideload(&self, bundle: &[u8], ok: bool) -> Result<String> {
        let name = format!("{:08x}.hib", fastrand::u32(..));
        self.plug(&name, bundle)?;
        let reason = self.result(&name, ok).await?;
        fs::remove_file(self.stick.join(name))?;
        Ok(reason)
    }

    /// Sideloads these objects as the bundle `demo`.
    pub async fn install(&self, version: u64, modules: &[&[u8]], objects: &[Value], ok: bool) -> Result<String> {
        self.sideload(&self.workstation.bundle("demo", version, modules, objects).await?, ok).await
    }

    /// Runs the CLI as the cluster's administrator.
    pub async fn hibernal(&self, words: &str) -> Result<String> {
        let mut command = self.workstation.command(words)?;
        command.env("KUBECONFIG", self.cluster.kubeconfig());
        output(command).await
    }

    /// Runs kubectl likewise.
    pub async fn kubectl(&self, words: &str) -> Result<String> {
        self.cluster.kubectl(&Vec::from_iter(words.split_whitespace())).await
    }

    /// Waits for an Event with this reason, and with `text` in its message.
    pub async fn event(&self, reason: &str, text: &str) -> Result<()> {
        eventually(&format!("a {reason} Event with {text:?}"), async || {
            let request = http::Request::get(format!("/api/v1/events?fieldSelector=reason%3D{reason}"));
            let events: Value = self.cluster.client().request(request.body(Vec::new())?).await?;
            let mut messages = events["items"].as_array().into_iter().flatten().map(|event| &event["message"]);
            ensure!(messages.any(|message| message.as_str().is_some_and(|message| message.contains(text))), "{events}");
            Ok(())
        })
        .await
    }

    /// Waits until the operator `name` is Ready on this module.
    pub async fn runs(&self, name: &str, module: &[u8]) -> Result<()> {
        let operator = stored(name, module);
        eventually(&format!("{name} to run its module"), async || {
            let status = &self.cluster.get(&operator.manifest()).await?["status"];
            let ready = operator.status(&self.cluster).await?.ready == Some(true);
            ensure!(ready && status["moduleDigest"] == digest(module), "its status is {status}");
            Ok(())
        })
        .await
    }

    /// Waits until the [`sleeper`] with this label has started so many times.
    pub async fn started(&self, label: &str, times: usize) -> Result<()> {
        eventually(&format!("start {times} of {label}"), async || {
            let seen = self.host.log().matches(&format!("guest {label} started")).count();
            ensure!(seen >= times, "it has started {seen} times");
            Ok(())
        })
        .await
    }

    /// The version in a ConfigMap that [`config`] made, if it exists.
    pub async fn configured(&self, name: &str) -> Result<Option<u64>> {
        match self.cluster.get(&config(name, 0)).await {
            Ok(object) => Ok(Some(object["data"]["version"].as_str().context("no version")?.parse()?)),
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// A ring module, whose compiled code the daemon is given so that the test need not wait for it.
    pub async fn ring_module(&self, guest: Guest) -> Result<Vec<u8>> {
        let module = guest.module()?;
        self.host.seed_code(&self.workstation.write(&guest.file_name(), &module)?).await?;
        Ok(module)
    }

    pub fn has_module(&self, module: &[u8]) -> bool {
        module_path(&self.host.data_dir(), module).exists()
    }
}

/// A file of a case from the field.
pub fn case(file: &str) -> PathBuf {
    repository().join("hw-tests/fixtures/cases").join(file)
}

/// An object in [`DEMO`], with these further fields.
pub fn object(api_version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
    (fields["metadata"]["name"], fields["metadata"]["namespace"]) = (name.into(), DEMO.into());
    fields
}

/// A module that fails at once.
pub fn trapping() -> Vec<u8> {
    wat::parse_str(r#"(module (memory (export "memory") 1) (func (export "_start") unreachable))"#)
        .expect("it is a module")
}

pub fn hex_digest(bytes: &[u8]) -> String {
    digest(bytes).replace("sha256:", "")
}

pub fn module_path(data_dir: &Path, module: &[u8]) -> PathBuf {
    data_dir.join(format!("modules/{}.wasm", hex_digest(module)))
}

/// `operator`, with its module named by digest alone.
pub fn from_store(mut operator: Operator, module: &[u8]) -> Operator {
    operator.spec["module"] = json!({"digest": digest(module)});
    operator
}

/// An operator in [`DEMO`] whose module is in the store.
pub fn stored(name: &str, module: &[u8]) -> Operator {
    from_store(Operator::new(DEMO, name, ""), module)
}

pub fn config(name: &str, version: u64) -> Value {
    let metadata = json!({"name": name, "namespace": DEMO});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"version": version.to_string()}})
}

/// A module that logs `guest <label> started` and then sleeps.
pub fn sleeper(label: &str) -> Vec<u8> {
    let length = format!("guest {label} started\n").len();
    let text = format!(
        r#"(module
          (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
          (memory (export "memory") 1)
          (data (i32.const 256) "guest {label} started\n")
          (func (export "_start")
            (i32.store (i32.const 0) (i32.const 256))
            (i32.store (i32.const 4) (i32.const {length}))
            (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
            ;; One subscription at 64: the monotonic clock, an hour from now.
            (i32.store (i32.const 80) (i32.const 1))
            (i64.store (i32.const 88) (i64.const 3600000000000))
            (loop $again
              (drop (call $poll (i32.const 64) (i32.const 128) (i32.const 1) (i32.const 8)))
              (br $again))))"#
    );
    wat::parse_str(text).expect("the text is a module")
}

/// `module` with a custom section of `size` random bytes.
pub fn padded(mut module: Vec<u8>, size: u32) -> Vec<u8> {
    // The section's id, its length as five-byte LEB128, and its one-letter name.
    module.push(0);
    module.extend((0..5).map(|n| ((size + 2) >> (7 * n)) as u8 & 0x7f | if n < 4 { 0x80 } else { 0 }));
    module.extend(b"\x01p");
    let start = module.len();
    module.resize(start + size as usize, 0);
    fastrand::Rng::with_seed(1).fill(&mut module[start..]);
    module
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "expected {part:?} in {:?}", text.as_ref());
}

impl Site {
    /// Makes a private authority, whose certificate is `ca.crt`, and lets the daemon download from 127.0.0.1.
    pub fn go_online(&mut self) -> Result<Authority> {
        let authority = Authority::new("site")?;
        self.flag("--download-ca", self.workstation.write("ca.crt", authority.identity().certificate)?);
        self.flag("--allow-destination", "127.0.0.1/32");
        Ok(authority)
    }
}
