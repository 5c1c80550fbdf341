//! `hibernal dev`: a `hibernald` on this machine, which runs the project's operators and no others.
//!
//! The operators are ordinary WasmOperators that are pinned to this machine. So a cluster's own nodes let go of one
//! that they were running, and take it back afterwards.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_api::WasmOperator;
use hibernal_base::Digest;
use hibernal_base::file::write_atomically;
use hibernal_bundle::Manifest;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, ResourceExt};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::json;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::build;
use super::settings::Project;
use crate::bundle;
use crate::cluster::{Cluster, Clusters};
use crate::terminal::{self, explain};

/// Holds the spec that an operator had before, or `null`. It is on the object, so that it outlives a killed session.
const BEFORE: &str = "hibernal.dev/before-dev";
const POLL: Duration = Duration::from_millis(300);
/// How long a new daemon may take to install its CRD.
const START_UP: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

/// Run a project on this machine against a cluster, and reload it when a file changes
#[derive(clap::Args)]
pub struct Args {
    /// The hibernald to run [default: beside this program, or on the PATH]
    #[arg(long, value_name = "FILE", env = "HIBERNALD")]
    hibernald: Option<PathBuf>,
    /// A folder in the project
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Further flags for hibernald
    #[arg(last = true, value_name = "HIBERNALD_FLAGS")]
    flags: Vec<OsString>,
}

struct Session {
    root: PathBuf,
    cluster: Cluster,
    node: String,
    /// The daemon's only module folder.
    modules: PathBuf,
    /// The namespace and name of each operator that may have been changed.
    taken: BTreeSet<(String, String)>,
    applied: Vec<Manifest>,
}

/// Runs until it is interrupted, and then puts the operators back as they were.
pub async fn run(clusters: &Clusters, args: Args) -> Result<()> {
    let project = Project::around(&args.folder)?;
    let (cluster, kubeconfig) = clusters.only()?;
    cluster.client.apiserver_version().await.map_err(|error| cluster.diagnose(error))?;
    let scratch = project.scratch()?;
    let lock = fs::File::create(scratch.join("dev.lock"))?;
    ensure!(lock.try_lock().is_ok(), "`hibernal dev` is running in {} already", project.root.display());

    let place = format!("{:?} {:?}", rustix::system::uname().nodename(), project.root);
    let node = format!("dev-{}", &Digest::of(place.as_bytes()).hex()[..8]);
    let (modules, credentials) = (scratch.join("modules"), tempfile::tempdir()?);
    fs::create_dir_all(&modules)?;
    let kubeconfig_file = credentials.path().join("kubeconfig");
    write_atomically(&kubeconfig_file, &serde_json::to_vec(&kubeconfig)?)?;

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let mut daemon = start_daemon(args, &kubeconfig_file, &scratch.join("daemon"), &modules, &node)?;
    terminal::note(&format!("running as node {node} in context {}; Ctrl-C ends it", cluster.context));
    let mut session =
        Session { root: project.root, cluster, node, modules, taken: BTreeSet::new(), applied: Vec::new() };
    let outcome = tokio::select! {
        failed = session.follow() => failed,
        status = daemon.wait() => Err(anyhow!("hibernald ended with {}", status?)),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    let restored =
        timeout(STOP_TIMEOUT, session.give_back(&BTreeSet::new())).await.unwrap_or_else(|late| Err(late.into()));
    if let Some(pid) = daemon.id().and_then(|id| Pid::from_raw(id as i32)) {
        kill_process(pid, Signal::TERM)?;
        // Dropping it kills it.
        let _ = timeout(STOP_TIMEOUT, daemon.wait()).await;
    }
    outcome?;
    restored.context("an operator is still pinned to this machine; run `hibernal dev` again and end it")
}

fn start_daemon(args: Args, kubeconfig: &Path, data: &Path, modules: &Path, node: &str) -> Result<Child> {
    let program = bundle::hibernald(args.hibernald);
    let mut command = Command::new(&program);
    command.arg("--kubeconfig").arg(kubeconfig).arg("--data-dir").arg(data).arg("--module-dir").arg(modules);
    command.args(["--visitor", "--node-name", node]);
    if !args.flags.iter().any(|flag| flag.to_string_lossy().starts_with("--metrics-addr")) {
        command.arg("--metrics-addr=127.0.0.1:0");
    }
    // In a group of its own it does not get the terminal's Ctrl-C, and so can hand its operators over.
    command.args(&args.flags).stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    // SAFETY: the closure makes one system call and allocates nothing, so it is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
    command.spawn().with_context(|| format!("cannot run {}; install it, or set --hibernald", program.display()))
}

impl Session {
    /// Reloads after each change. Only a project that can no longer be read ends this.
    async fn follow(&mut self) -> Result<()> {
        let project = Project::at(&self.root, None)?;
        let mut seen = project.sources()?;
        loop {
            if let Err(error) = self.reload().await {
                terminal::note(&format!("error: {}\nwaiting for a change", explain(&error)));
            }
            // A change, and then a quiet moment: a checkout or a formatter writes many files.
            let built = seen.clone();
            loop {
                sleep(POLL).await;
                let before = std::mem::replace(&mut seen, project.sources()?);
                if seen != built && seen == before {
                    break;
                }
            }
        }
    }

    async fn reload(&mut self) -> Result<()> {
        let project = Project::at(&self.root, None)?;
        // Not a blocking task, which the runtime would wait for after a signal.
        let (done, built) = tokio::sync::oneshot::channel();
        let copy = project.clone();
        std::thread::spawn(move || done.send(build::compile(&copy)));
        let built = built.await??;
        let digest = Digest::of_file(&built)?;
        let module = self.modules.join(format!("{}.wasm", digest.hex()));
        let manifests =
            bundle::read_manifests(&Vec::from_iter(&project.manifests()?), &[(digest, &built)], None, false)?;
        if manifests == self.applied {
            terminal::note("nothing has changed");
            return Ok(());
        }
        if !module.exists() {
            let partial = bundle::temporary_beside(&module)?;
            fs::copy(&built, &partial)?;
            hibernal_base::file::persist(partial.path(), &module)?;
        }

        let (mut pinned, mut own) = (Vec::new(), BTreeSet::new());
        for manifest in &manifests {
            if manifest.stored_module()? == Some(digest) {
                own.insert((manifest.namespace().to_owned(), manifest.name().to_owned()));
                pinned.push(self.pin(manifest, &module).await?);
            } else {
                pinned.push(manifest.clone());
            }
        }
        ensure!(!own.is_empty(), "the project's manifests have no WasmOperator without a spec.module");
        self.taken.extend(own.iter().cloned());
        self.applied.clear();
        hibernal_apply::apply_objects(&self.cluster.client, &project.name, &pinned).await?;
        self.give_back(&own).await?;
        self.applied = manifests;
        for old in self.modules.read_dir()?.flatten().map(|entry| entry.path()).filter(|path| *path != module) {
            fs::remove_file(old)?;
        }
        terminal::note(&format!("loaded module {}", &digest.hex()[..12]));
        Ok(())
    }

    /// `operator`, changed to run `module` on this machine and to remember what it replaces.
    async fn pin(&self, operator: &Manifest, module: &Path) -> Result<Manifest> {
        let before = match self.read(operator.namespace(), operator.name()).await? {
            Some(live) => live.annotations().get(BEFORE).cloned().unwrap_or_else(|| live.data["spec"].to_string()),
            None => "null".into(),
        };
        let url = url::Url::from_file_path(module).map_err(|()| anyhow!("{} has no URL", module.display()))?;
        let mut value = operator.value().clone();
        value["metadata"]["annotations"][BEFORE] = before.into();
        value["spec"]["module"]["url"] = url.as_str().into();
        value["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": self.node});
        value["spec"]["suspend"] = false.into();
        value.try_into().map_err(anyhow::Error::msg)
    }

    fn operators(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.cluster.client.clone(), namespace, &ApiResource::erase::<WasmOperator>(&()))
    }

    /// An operator as it is now. In a cluster that is new to Hibernal, this waits for the daemon to define the kind.
    async fn read(&self, namespace: &str, name: &str) -> Result<Option<DynamicObject>> {
        let deadline = Instant::now() + START_UP;
        loop {
            match self.operators(namespace).get(name).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {
                    if status.details.as_ref().is_some_and(|details| details.name == name) {
                        return Ok(None);
                    } else if Instant::now() > deadline {
                        bail!("the cluster has no WasmOperator resource; may you create CustomResourceDefinitions?");
                    }
                    sleep(POLL).await;
                }
                answer => return answer.map(Some).map_err(|error| self.cluster.diagnose(error)),
            }
        }
    }

    /// Restores or deletes each taken operator but those to `keep`.
    async fn give_back(&mut self, keep: &BTreeSet<(String, String)>) -> Result<()> {
        for operator @ (namespace, name) in &(&self.taken - keep) {
            let api = self.operators(namespace);
            while let Some(mut live) = self.read(namespace, name).await? {
                // Without the annotation, someone has pushed over it since.
                let Some(before) = live.annotations_mut().remove(BEFORE) else { break };
                live.data["spec"] = serde_json::from_str(&before).with_context(|| format!("{BEFORE} is damaged"))?;
                let (done, written) = if live.data["spec"].is_null() {
                    ("deleted", api.delete(name, &Default::default()).await.map(drop))
                } else {
                    ("restored", api.replace(name, &Default::default(), &live).await.map(drop))
                };
                if !matches!(&written, Err(kube::Error::Api(status)) if status.code == 409) {
                    written?;
                    terminal::note(&format!("{done} WasmOperator {namespace}/{name}"));
                    break;
                }
            }
            self.taken.remove(operator);
        }
        Ok(())
    }
}
