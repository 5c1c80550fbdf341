//! What most tests begin with.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hibernal_hw_tests::{
    ControlPlane, ControlPlaneOptions, Guest, Host, Operator, Ring, compiled, eventually, files_under, probe_module,
};
use serde_json::{Value, json};

/// The namespace of the probes.
pub const NAMESPACE: &str = "lab";

/// A host and its control plane.
pub struct Lab {
    pub host: Host,
    pub cluster: ControlPlane,
}

impl Lab {
    /// The disk class is stated, so that no result depends on the test machine's disk.
    pub async fn start() -> Result<Self> {
        let mut lab = Self::prepare().await?;
        lab.restart_host().await?;
        Ok(lab)
    }

    /// A lab whose host has not been started.
    pub async fn prepare() -> Result<Self> {
        Self::prepare_with(ControlPlaneOptions::default()).await
    }

    /// The same, with a datastore that can be restored.
    pub async fn prepare_on_etcd() -> Result<Self> {
        Self::prepare_with(ControlPlaneOptions { needs_etcd: true, ..Default::default() }).await
    }

    async fn prepare_with(options: ControlPlaneOptions) -> Result<Self> {
        let cluster = ControlPlane::start_with(options).await?;
        cluster.namespace(NAMESPACE).await?;
        let mut host = Host::new(&cluster)?;
        host.args = vec!["--disk-class=ssd".into()];
        Ok(Self { host, cluster })
    }

    pub async fn restart_host(&mut self) -> Result<()> {
        self.host.restart(&self.cluster).await
    }

    /// A running ring that has carried its first change.
    pub async fn ring(&self, name: &str, guests: &[Guest], spec: Value) -> Result<(Ring, Vec<Operator>)> {
        let mut ring = Ring::create(&self.cluster, name, guests.len()).await?;
        let operators = ring.deploy(&self.cluster, &self.host, guests, spec).await?;
        ring.send().await?;
        Ok((ring, operators))
    }

    /// Creates a probe that performs `steps`; see `operators/rust/probe`.
    pub async fn probe(&self, name: &str, steps: &[&str], spec: Value) -> Result<Operator> {
        let url = self.host.add_module(&format!("{name}.wasm"), &probe_module()?).await?;
        Operator::new(NAMESPACE, name, &url).with(json!({"args": steps})).with(spec).apply(&self.cluster).await
    }

    /// The lines of the host's log that `operator` printed, or that are about it.
    pub fn lines(&self, operator: &Operator) -> Vec<String> {
        let name = format!("{}/{}", operator.namespace, operator.name);
        let names_it = |line: &&str| {
            let mut words = line.split(|c: char| !c.is_alphanumeric() && !"/-".contains(c));
            words.any(|word| word == name)
        };
        self.host.log().lines().filter(names_it).map(str::to_owned).collect()
    }

    /// Waits for a line of `operator` that contains `text`, and returns what follows it.
    pub async fn printed(&self, operator: &Operator, text: &str) -> Result<String> {
        eventually(&format!("{} to print {text:?}", operator.name), async || {
            let lines = self.lines(operator);
            let rest = lines.iter().rev().find_map(|line| Some(line.split_once(text)?.1.to_owned()));
            rest.with_context(|| format!("its last line is {:?}", lines.last()))
        })
        .await
    }

    /// Waits for a probe's step, and returns its text or its error.
    pub async fn step(&self, probe: &Operator, index: usize) -> Result<Result<String, String>> {
        let report = self.printed(probe, &format!("step {index}: ")).await?;
        let (outcome, text) = report.split_once(' ').context("a report has two parts")?;
        let text = serde_json::from_str(text).with_context(|| format!("reading the report {report}"))?;
        Ok(if outcome == "ok" { Ok(text) } else { Err(text) })
    }

    /// The text of a step that must succeed.
    pub async fn answer(&self, probe: &Operator, index: usize) -> Result<String> {
        self.step(probe, index).await?.map_err(|error| anyhow!("step {index} of {} failed: {error}", probe.name))
    }

    /// Runs a probe whose steps must each give the text beside it, or fail where there is none.
    pub async fn check_steps(&self, expected: &[(&str, Option<&str>)], spec: Value) -> Result<()> {
        let steps: Vec<&str> = expected.iter().map(|(step, _)| *step).collect();
        let probe = self.probe("checked", &steps, spec).await?;
        for (index, (step, text)) in expected.iter().enumerate() {
            let outcome = self.step(&probe, index).await?;
            ensure!(outcome.as_deref().ok() == *text, "{step:?} gave {outcome:?}, and should give {text:?}");
        }
        Ok(())
    }

    /// How often a ring operator has begun its `main`.
    pub fn starts(&self, operator: &Operator) -> usize {
        self.lines(operator).iter().filter(|line| line.contains("HIBERNAL-RING-ID-")).count()
    }

    /// Checks that ring operators are ready and still in their first run, by their status and by their own logs.
    pub async fn undisturbed(&self, operators: &[Operator]) -> Result<()> {
        for operator in operators {
            let status = operator.status(&self.cluster).await?;
            ensure!(status.ready == Some(true) && status.restarts == 0, "{} shows {status:?}", operator.name);
            let starts = self.starts(operator);
            ensure!(starts == 1, "{} started {starts} times", operator.name);
        }
        Ok(())
    }

    /// A file of the host process, under `/proc`.
    pub fn proc_file(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{name}", self.host.pid()?))?)
    }

    /// The file in the cache that has a ring operator's code.
    pub async fn code_file(&self, guest: Guest) -> Result<PathBuf> {
        let entry = compiled(&self.host.module_dir().join(guest.file_name())).await?;
        Ok(self.host.data_dir().join("code").join(entry.file_name().context("an entry has a name")?))
    }

    /// The unnamed file beside it, which has wasmtime's tables.
    pub fn tables_file(&self) -> Result<PathBuf> {
        let is_unnamed = |target: &PathBuf| target.to_string_lossy().contains("/code/#");
        Ok(self.host.descriptors()?.into_iter().find(|(_, target)| is_unnamed(target)).context("there is none")?.0)
    }

    /// Changes the installed definition of `WasmOperator`, as another version of the daemon would.
    pub async fn change_schema(&self, change: impl FnOnce(&mut Value)) -> Result<()> {
        let mut crd = self.cluster.get(&operator_crd()).await?;
        change(&mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]);
        let mut changed = operator_crd();
        changed["spec"] = crd["spec"].take();
        self.cluster.apply(&changed).await.map(drop)
    }

    /// The bytes of disk that the swap store takes.
    pub fn swap_size(&self) -> u64 {
        let files = files_under(&self.host.data_dir().join("swap"));
        files.iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.blocks() * 512).sum()
    }
}

/// What names the definition of `WasmOperator`.
pub fn operator_crd() -> Value {
    let metadata = json!({"name": "wasmoperators.hibernal.dev"});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata})
}

/// The spec of the `Fixed` policy.
pub fn fixed(after: Duration) -> Value {
    json!({"idle": {"policy": "Fixed", "after": format!("{}ms", after.as_millis())}})
}

/// `spec`, with one environment variable.
pub fn with_env(mut spec: Value, name: &str, value: impl ToString) -> Value {
    spec["env"] = json!([{"name": name, "value": value.to_string()}]);
    spec
}

/// A ConfigMap in the probes' namespace.
pub fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": NAMESPACE}, "data": data})
}

/// A Secret in the probes' namespace.
pub fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": NAMESPACE}, "stringData": data})
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
