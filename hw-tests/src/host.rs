//! `dist/hibernald`, run against a [`ControlPlane`].

use std::ffi::OsString;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::{read_log, tail};
use crate::{ControlPlane, Guest, Metrics, Operator, Port, Process, compiled, dist, eventually};

/// The default of [`Host::node_name`].
pub const NODE_NAME: &str = "test-node";

/// A `hibernald` with folders of its own. The public fields take effect at the next [`launch`](Self::launch).
///
/// When it is dropped in a test that fails, the end of its log is shown.
pub struct Host {
    /// `--kubeconfig`: an administrator's by default.
    pub kubeconfig: PathBuf,
    /// `--node-name`.
    pub node_name: String,
    /// Further flags.
    pub args: Vec<OsString>,
    /// Further environment variables.
    pub env: Vec<(OsString, OsString)>,
    /// A command that is given `hibernald` and its flags as last arguments, and must `exec` them.
    pub wrapper: Vec<OsString>,
    /// Whether to keep the log to itself when dropped. Programs other than tests want this.
    pub quiet: bool,
    process: Option<Process>,
    port: Port,
    dir: TempDir,
}

impl Host {
    /// Starts a host with further flags `args`, and waits until it has installed its CRD.
    pub async fn start(cluster: &ControlPlane, args: &[&str]) -> Result<Self> {
        let mut host = Self::new(cluster)?;
        host.args = args.iter().map(OsString::from).collect();
        host.launch()?;
        host.ready(cluster).await?;
        Ok(host)
    }

    /// Prepares a host without starting it.
    pub fn new(cluster: &ControlPlane) -> Result<Self> {
        let host = Self {
            kubeconfig: cluster.kubeconfig().to_owned(),
            node_name: NODE_NAME.to_owned(),
            args: Vec::new(),
            env: Vec::new(),
            wrapper: Vec::new(),
            quiet: false,
            process: None,
            port: Port::reserve()?,
            dir: TempDir::with_prefix("hibernal-host-")?,
        };
        fs::create_dir(host.data_dir())?;
        fs::create_dir(host.module_dir())?;
        Ok(host)
    }

    /// Starts the process, killing an earlier one, and does not wait for it.
    pub fn launch(&mut self) -> Result<()> {
        self.kill();
        let mut words = self.wrapper.clone();
        words.push(dist("hibernald")?.into());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg("--kubeconfig").arg(&self.kubeconfig).arg("--node-name").arg(&self.node_name);
        command.arg("--data-dir").arg(self.data_dir()).arg("--module-dir").arg(self.module_dir());
        command.arg("--metrics-addr").arg(self.metrics_addr().to_string());
        command.args(&self.args).envs(self.env.iter().cloned());
        self.process = Some(Process::spawn(command, &self.log_file())?);
        Ok(())
    }

    /// Waits until `/healthz` answers and the API server serves `WasmOperator`s.
    pub async fn ready(&mut self, cluster: &ControlPlane) -> Result<()> {
        let address = self.metrics_addr();
        let process = self.process.as_mut().context("the host is not running")?;
        process.serving("hibernald", async || http_get(address, "/healthz").await.map(drop)).await?;
        cluster.serves("/apis/hibernal.dev/v1alpha1/wasmoperators").await
    }

    /// Ends the process with `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Asks the process to stop, as systemd does, and waits for it.
    pub async fn terminate(&mut self) -> Result<ExitStatus> {
        let mut process = self.process.take().context("the host is not running")?;
        process.signal(Signal::TERM)?;
        process.ended().await
    }

    /// `kill -9`, then a start on the same folders.
    pub async fn restart(&mut self, cluster: &ControlPlane) -> Result<()> {
        self.launch()?;
        self.ready(cluster).await
    }

    /// Stops the process with `SIGSTOP`.
    pub fn freeze(&self) -> Result<()> {
        self.process.as_ref().context("the host is not running")?.signal(Signal::STOP)
    }

    /// Lets it go on with `SIGCONT`.
    pub fn thaw(&self) -> Result<()> {
        self.process.as_ref().context("the host is not running")?.signal(Signal::CONT)
    }

    /// The process id.
    pub fn pid(&self) -> Result<u32> {
        Ok(self.process.as_ref().context("the host is not running")?.pid())
    }

    /// The number after `label` in one of the process's files under `/proc`, such as `wchar:` in `io`.
    pub fn proc_number(&self, file: &str, label: &str) -> Result<u64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.pid()?))?;
        let number = text.split_whitespace().skip_while(|word| *word != label).nth(1);
        Ok(number.with_context(|| format!("{file} has no {label}"))?.parse()?)
    }

    /// The descriptors that the process has open, each as its path under `/proc` and where that leads.
    pub fn descriptors(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let paths = fs::read_dir(format!("/proc/{}/fd", self.pid()?))?.flatten().map(|entry| entry.path());
        Ok(paths.filter_map(|path| Some((path.clone(), path.read_link().ok()?))).collect())
    }

    /// The bytes of the process's memory that no file on disk backs.
    pub fn private_bytes(&self) -> Result<u64> {
        Ok((self.proc_number("status", "RssAnon:")? + self.proc_number("status", "RssShmem:")?) << 10)
    }

    /// The process's proportional set size in bytes, file-backed pages included.
    pub fn pss(&self) -> Result<u64> {
        Ok(self.proc_number("smaps_rollup", "Pss:")? << 10)
    }

    /// A scratch folder that holds the two below, and is deleted with the host.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// `--data-dir`.
    pub fn data_dir(&self) -> PathBuf {
        self.dir().join("data")
    }

    /// `--module-dir`.
    pub fn module_dir(&self) -> PathBuf {
        self.dir().join("modules")
    }

    /// `--metrics-addr`.
    pub fn metrics_addr(&self) -> SocketAddr {
        self.port.address()
    }

    /// Puts a file into the module folder and returns its `file://` URL. The host will compile it itself.
    pub fn add_file(&self, name: &str, content: &[u8]) -> Result<String> {
        fs::write(self.module_dir().join(name), content)?;
        Ok(self.url_of(name))
    }

    /// [`add_file`](Self::add_file), and [`seed_code`](Self::seed_code) for it.
    pub async fn add_module(&self, name: &str, module: &[u8]) -> Result<String> {
        let url = self.add_file(name, module)?;
        self.seed_code(&self.module_dir().join(name)).await?;
        Ok(url)
    }

    /// [`add_module`](Self::add_module) for a ring operator, unless it is there already.
    pub async fn add_guest(&self, guest: Guest) -> Result<String> {
        let name = guest.file_name();
        if self.module_dir().join(&name).exists() {
            return Ok(self.url_of(&name));
        }
        self.add_module(&name, &guest.module()?).await
    }

    /// Copies the compiled code of the file `module` from the cache that all tests share into the host's own.
    pub async fn seed_code(&self, module: &Path) -> Result<()> {
        let entry = compiled(module).await?;
        let code = self.data_dir().join("code");
        fs::create_dir_all(&code)?;
        let partial = tempfile::NamedTempFile::new_in(&code)?.into_temp_path();
        fs::copy(&entry, &partial)?;
        Ok(partial.persist(code.join(entry.file_name().context("a cache entry has a name")?))?)
    }

    /// Reads `/metrics`.
    pub async fn metrics(&self) -> Result<Metrics> {
        Ok(Metrics(http_get(self.metrics_addr(), "/metrics").await?))
    }

    /// Waits until all of `operators` are swapped out at once.
    pub async fn swapped(&self, operators: &[Operator]) -> Result<Metrics> {
        eventually("operators to swap out", async || {
            let metrics = self.metrics().await?;
            for operator in operators {
                ensure!(!metrics.resident(operator)?, "{} is resident", operator.name);
                ensure!(metrics.swap_outs(operator)? > 0, "{} has never swapped out", operator.name);
            }
            Ok(metrics)
        })
        .await
    }

    /// All that the host has printed, across restarts. Guests' output is part of it.
    pub fn log(&self) -> String {
        read_log(&self.log_file())
    }

    /// Waits for a line of the log that contains `text`, and returns it.
    pub async fn logged(&self, text: &str) -> Result<String> {
        eventually(&format!("{text:?} in the host's log"), async || {
            self.log().lines().find(|line| line.contains(text)).map(str::to_owned).context("no line has it")
        })
        .await
    }

    fn log_file(&self) -> PathBuf {
        self.dir().join("hibernald.log")
    }

    fn url_of(&self, name: &str) -> String {
        format!("file://{}", self.module_dir().join(name).display())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
        if !self.quiet {
            // The test runner captures this, and shows it only for a failure.
            eprintln!("The end of hibernald's log:\n{}", tail(&self.log_file()));
        }
    }
}

/// The body of a successful answer.
pub async fn http_get(address: SocketAddr, path: &str) -> Result<String> {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = client.get(format!("http://{address}{path}").parse()?).await?;
    ensure!(response.status().is_success(), "{path} answered {}", response.status());
    Ok(String::from_utf8(response.into_body().collect().await?.to_bytes().into())?)
}
