//! One node's loop: look, report, and take the step that the rollout allows.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use hibernal_api::{Device, OsStatus, os_phase};
use hibernal_base::Backoff;
use hibernal_bundle::Store;
use hibernal_installer::{Events, Intake, OsUpdates};
use hibernal_privileged::{Client as Privileged, Report, Request, Staged};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::{self, Cluster};
use crate::code::{Compiler, Need};
use crate::rollout::{Node, Obstacle, Stage, Step, decide};
use crate::status;

/// While nothing changes, the pause between two rounds doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LAST_PAUSE: Duration = Duration::from_secs(30);
/// With no update in sight, a round only repairs a Device that was deleted or restored from a backup.
const IDLE_PAUSE: Duration = Duration::from_secs(600);
/// How long to wait after a switch has failed, as it does on a full disk.
const RETRY_AFTER: Duration = Duration::from_secs(300);

/// What the daemon knows and the updater needs.
pub struct Settings {
    /// The node's name.
    pub node: String,
    /// The modules and their code.
    pub store: Store,
    /// The running engine's id.
    pub engine: String,
    /// How many bytes of memory a compiler may use just now.
    pub compile_memory: Box<dyn Fn() -> u64 + Send + Sync>,
}

/// Takes an appliance through its OS updates.
pub struct Updater {
    settings: Settings,
    cluster: Cluster,
    os: Arc<OsUpdates>,
    events: Events,
    privileged: Privileged,
    intake: watch::Receiver<Intake>,
    /// That of the staged system.
    compiler: Option<(Staged, Compiler)>,
    /// Why the last switch did not begin, and when.
    setback: Option<(String, Instant)>,
    /// Whether this round has changed anything.
    moved: bool,
}

impl Updater {
    /// `client` is the daemon's own.
    pub fn new(
        settings: Settings,
        client: kube::Client,
        os: Arc<OsUpdates>,
        events: Events,
        privileged: Privileged,
    ) -> Self {
        let (cluster, intake) = (Cluster { client, node: settings.node.clone() }, os.intake());
        Self { settings, cluster, os, events, privileged, intake, compiler: None, setback: None, moved: false }
    }

    /// Never returns.
    pub async fn run(mut self) {
        let (mut backoff, mut defined, mut complaint) = (Backoff::new(FIRST_PAUSE, LAST_PAUSE), false, String::new());
        loop {
            let (seen, mut intake) = (self.privileged.os_report().ok(), self.intake.clone());
            intake.mark_unchanged();
            let outcome = Box::pin(async {
                if !defined {
                    self.cluster.install_definition().await?;
                }
                self.round().await
            });
            let outcome = outcome.await;
            defined = outcome.is_ok();
            std::mem::take(&mut self.moved).then(|| backoff.reset());
            let pause = backoff.pause();
            let idle = outcome.as_ref().is_ok_and(|idle| *idle);
            if let Err(error) = outcome.map_err(|error| hibernal_api::explain(&*error))
                && pause == LAST_PAUSE
                && error != complaint
            {
                tracing::warn!("OS updates: {error}");
                complaint = error;
            }
            self.rest(seen, intake, if idle { IDLE_PAUSE } else { pause }).await;
        }
    }

    /// Sleeps, but not past news from the intake or from the privileged steps.
    async fn rest(&mut self, seen: Option<Report>, mut intake: watch::Receiver<Intake>, pause: Duration) {
        let glance = if seen.as_ref().is_some_and(|report| report.trial.is_some()) { FIRST_PAUSE } else { LAST_PAUSE };
        sleep(FIRST_PAUSE).await;
        let news = async {
            while self.privileged.os_report().ok() == seen && timeout(glance, intake.changed()).await.is_err() {}
        };
        self.moved = timeout(pause.saturating_sub(FIRST_PAUSE), news).await.is_ok();
    }

    /// Returns whether there is nothing to wait for.
    async fn round(&mut self) -> Result<bool> {
        // An update that is sent again may be another build, and is in any case a request to try again.
        if self.intake.has_changed().unwrap_or(false) {
            (self.compiler, self.setback) = (None, None);
        }
        let intake = self.intake.borrow_and_update().clone();
        let report = self.os.report().map_err(anyhow::Error::msg)?;
        let mut device = self.cluster.own_device().await?;
        let mut status = status::of(&report, &intake);
        let arriving = matches!(intake, Intake::Receiving(_) | Intake::Installing(..));
        let stage = match &report.staged {
            _ if report.trial.is_some() => Stage::Switching,
            Some(staged) if !arriving => self.prepare(staged, &mut device, &mut status).await?,
            _ => Stage::Unready,
        };

        let lease = self.cluster.lease().await?;
        let nodes = if matches!(stage, Stage::Ready { .. }) { self.cluster.nodes().await? } else { Vec::new() };
        let me = Node { server: report.server, ..cluster::node(&device) };
        let step = decide(&me, stage, cluster::holder(&lease), &nodes);
        if let Stage::Ready { version, .. } = stage {
            let (phase, why) = match (&step, &device.spec.maintenance_window) {
                (Step::Wait(obstacle @ Obstacle::FailedOn(_)), _) => (os_phase::HALTED, obstacle.to_string()),
                (Step::Wait(Obstacle::Window), Some(hours)) => {
                    (os_phase::WAITING, format!("{}, {hours}", Obstacle::Window))
                }
                (Step::Wait(obstacle), _) => (os_phase::WAITING, obstacle.to_string()),
                (Step::Switch, _) => (os_phase::RESTARTING, "backing up, and then restarting into it".into()),
                _ => (os_phase::WAITING, "asking for its turn".into()),
            };
            (status.phase, status.message) = (phase.into(), format!("version {version} is staged: {why}"));
            let cause = match step {
                Step::Wait(Obstacle::Window) => "Window",
                Step::Wait(Obstacle::Server(_)) => "Server",
                _ => "Turn",
            };
            status.waiting_for = (phase == os_phase::WAITING).then(|| cause.into());
        }
        self.publish(&mut device, &status).await?;

        match step {
            Step::Rest => return Ok(report.staged.is_none() && report.trial.is_none()),
            Step::Wait(_) => return Ok(false),
            Step::Acquire | Step::Release => self.cluster.hold(lease, step == Step::Acquire).await?,
            // What was decided for one system must not start another that was staged meanwhile.
            Step::Switch if self.privileged.os_report()? != report => {}
            Step::Switch => {
                if let Err(cause) = self.os.change(&Request::SwitchOs).await {
                    self.setback = Some((format!("cannot switch: {cause}"), Instant::now()));
                }
            }
        }
        self.moved = true;
        Ok(false)
    }

    /// Gets code for the staged system, one module a round. Unless it is ready, `status` says why not.
    async fn prepare(&mut self, staged: &Staged, device: &mut Device, status: &mut OsStatus) -> Result<Stage> {
        let version = staged.release.version;
        let mut unready = |phase: &str, why: &str| {
            (status.phase, status.message) = (phase.into(), format!("version {version} is staged: {why}"));
            status.clone()
        };
        self.setback.take_if(|(_, at)| at.elapsed() > RETRY_AFTER);
        self.compiler.take_if(|(known, _)| known != staged);
        if self.compiler.is_none() && self.setback.is_none() {
            let Settings { store, engine, .. } = &self.settings;
            match Compiler::of(self.privileged.staged_root(), store.clone(), engine.clone()).await {
                Ok(compiler) => self.compiler = Some((staged.clone(), compiler)),
                Err(cause) => self.setback = Some((cause, Instant::now())),
            }
        }
        let need = match (&self.setback, &self.compiler) {
            (Some((cause, _)), _) => Need::Help(cause.clone()),
            (_, Some((_, compiler))) if !compiler.is_the_running_engine() => {
                compiler.need(&self.cluster.operators().await?)
            }
            _ => Need::Nothing,
        };
        match need {
            Need::Nothing => {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
                let open = device.spec.maintenance_window.as_ref().is_none_or(|window| window.is_open(now));
                let kubernetes = staged.release.kubernetes;
                return Ok(Stage::Ready { version, kubernetes, in_window: open || staged.urgent });
            }
            Need::Help(why) => drop(unready(os_phase::BLOCKED, &why)),
            Need::Compile(module, operators) => {
                self.publish(device, &unready(os_phase::PREPARING, &format!("compiling {operators} for it"))).await?;
                let (memory, mut intake) = ((self.settings.compile_memory)(), self.intake.clone());
                if let Some((_, compiler)) = &mut self.compiler {
                    tokio::select! {
                        () = compiler.compile(module, memory) => {}
                        // The slot is about to be written again.
                        _ = intake.changed() => {}
                    }
                }
                self.moved = true;
            }
        }
        Ok(Stage::Unready)
    }

    /// Writes the status, and makes an Event of a turn that an administrator should hear of.
    async fn publish(&mut self, device: &mut Device, status: &OsStatus) -> Result<()> {
        let old = device.status.clone().unwrap_or_default().os;
        self.cluster.publish(device, status).await?;
        if old.phase == status.phase {
            return Ok(());
        }
        self.moved = true;
        let switched = [os_phase::RESTARTING, os_phase::TRIAL].contains(&old.phase.as_str());
        match status.phase.as_str() {
            os_phase::BLOCKED => self.events.record("OsUpdateBlocked", false, &status.message),
            os_phase::HALTED => self.events.record("OsUpdateHalted", false, &status.message),
            os_phase::ROLLED_BACK if switched || old.failure != status.failure => {
                self.events.record("OsRolledBack", false, &status.message);
            }
            os_phase::IDLE if switched => {
                let text = format!("version {} runs in slot {}", status.version, status.slot);
                self.events.record("OsUpdated", true, &text);
            }
            _ => {}
        }
        Ok(())
    }
}
