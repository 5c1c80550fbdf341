//! A real `hibernald`, whose privileged steps are played by the test: nothing is verified, written or booted.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hibernal_bundle::os::Release;
use hibernal_hw_tests::{ControlPlane, Host, dist, eventually};
use hibernal_privileged::{Failure, Report, Request, Staged, Trial, serve};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub struct Appliance {
    pub host: Host,
    folder: PathBuf,
    report: Arc<Mutex<Report>>,
}

fn publish(folder: &Path, report: &Report) {
    let json = serde_json::to_vec(report).expect("it is plain data");
    hibernal_base::file::write_atomically(&folder.join(Report::FILE), &json).expect("the folder is writable");
}

fn step(report: &mut Report, request: Request) -> Result<(), String> {
    match request {
        Request::InstallOs { file, urgent, .. } => {
            let release = Release::of_update(&file)?;
            release.check_follows(&report.running)?;
            report.staged = Some(Staged { release, urgent });
        }
        Request::StagePreviousOs { .. } => {
            report.staged = report.previous.clone().map(|release| Staged { release, urgent: true });
        }
        Request::CancelOs => report.staged = None,
        Request::SwitchOs => {
            let version = report.staged.as_ref().ok_or("nothing is staged")?.release.version;
            report.trial = Some(Trial { version, waiting_for: String::new() });
        }
        other => return Err(format!("{other:?} is not played")),
    }
    Ok(())
}

impl Appliance {
    /// One that runs version 1.0.0 with Kubernetes 1.34, and has not been started.
    pub fn new(cluster: &ControlPlane, name: &str, server: bool) -> Result<Self> {
        let mut host = Host::new(cluster)?;
        let folder = host.dir().join("appliance");
        host.node_name = name.into();
        host.env.push(("HIBERNAL_APPLIANCE".into(), folder.clone().into()));
        let running = json!({"version": "1.0.0", "board": "x86_64", "kubernetes": "1.34.0"});
        let report: Report = serde_json::from_value(json!({"running": running, "slot": "A", "server": server}))?;
        fs::create_dir_all(folder.join("staged/usr/lib/hibernal"))?;
        publish(&folder, &report);

        let this = Self { host, folder, report: Arc::new(Mutex::new(report)) };
        this.next_hibernald("")?;
        let (listener, folder) = (UnixListener::bind(this.folder.join("errands.sock"))?, this.folder.clone());
        let report = this.report.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = serve(&stream, &stream, |request, _| {
                    let mut report = report.lock();
                    step(&mut report, request).inspect(|()| publish(&folder, &report))
                });
            }
        });
        Ok(this)
    }

    /// Makes the staged system's `hibernald` this one, after these lines of shell. Gives its path.
    pub fn next_hibernald(&self, lines: &str) -> Result<PathBuf> {
        let path = self.folder.join("staged/usr/lib/hibernal/hibernald-in-slot");
        fs::write(&path, format!("#!/bin/sh\n{lines}\nexec '{}' \"$@\"\n", dist("hibernald")?.display()))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        Ok(path)
    }

    /// Whether the daemon has asked for the switch, and there is no verdict yet.
    pub fn is_switching(&self) -> bool {
        self.report.lock().trial.is_some()
    }

    /// Waits for the switch, and ends it as `verdict` says.
    pub async fn comes_back(&self, verdict: Result<(), &str>) -> Result<()> {
        eventually("the switch", async || self.is_switching().then_some(()).context("not yet")).await?;
        let mut report = self.report.lock();
        let new = report.staged.take().context("nothing was staged")?.release;
        report.failure = verdict.err().map(|reason| Failure { version: new.version, reason: reason.into() });
        if verdict.is_ok() {
            report.previous = Some(std::mem::replace(&mut report.running, new));
            report.slot = if report.slot == "A" { "B" } else { "A" }.into();
        }
        report.trial = None;
        publish(&self.folder, &report);
        Ok(())
    }

    /// Waits until the Device is in `phase` with `text` in its message. Gives its `status.os`.
    pub async fn says(&self, cluster: &ControlPlane, phase: &str, text: &str) -> Result<Value> {
        let name = &self.host.node_name;
        let device = json!({"apiVersion": "hibernal.dev/v1alpha1", "kind": "Device", "metadata": {"name": name}});
        eventually(&format!("{name} to be {phase} with {text:?}"), async || {
            let os = cluster.get(&device).await?["status"]["os"].take();
            ensure!(os["phase"] == phase && os["message"].as_str().unwrap_or_default().contains(text), "{os}");
            Ok(os)
        })
        .await
    }
}
