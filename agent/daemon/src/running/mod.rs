//! One run of a guest, from its start to its end.

mod cpu;
mod driver;
mod lanes;
mod probe;
mod signal;
mod state;
mod swapper;
mod timers;

use std::sync::Arc;

use hibernal_gateway::Gateway;
use hibernal_net::Network;
use hibernal_sandbox::{End, Guest, Launch};
use hibernal_scheduler::{Entry, Request, Schedule};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;

use crate::failure::Failure;
use crate::host::Host;
use crate::launch::{Prepared, Tuning};
use crate::network::Warden;
use crate::operator::{Operator, Phase};
use crate::traffic::Traffic;
use driver::{Driver, Over};
pub use probe::Check;
use probe::Prober;
pub use state::Running;

/// How many lines of an ended guest's output its status shows.
const LAST_WORDS: u64 = 3;

/// How a guest that has not ended is doing.
#[derive(Clone, PartialEq)]
pub enum Health {
    /// It has not yet waited for anything.
    Starting,
    Well,
    /// Its readiness probe does not pass.
    Unready(Failure),
    Troubled(Failure),
}

/// The supervisor's hold on a guest. Dropping it stops the guest.
pub struct Instance {
    operator: Arc<Operator>,
    running: Arc<Running>,
    driver: JoinHandle<Over>,
    health: watch::Receiver<Health>,
    fault: watch::Receiver<Option<hibernal_gateway::Error>>,
    /// The number, in the operator's log, of this guest's first line.
    first_line: u64,
    /// Ends the tasks that serve the guest.
    _helpers: DropGuard,
}

fn gateway_failure(error: &hibernal_gateway::Error) -> Failure {
    let missing = matches!(error, hibernal_gateway::Error::MissingServiceAccount(_));
    Failure::new(if missing { "ServiceAccountMissing" } else { "ApiError" }, error)
}

/// Opens the guest's gateway, waits for memory, and starts it.
pub async fn start(host: &Arc<Host>, operator: &Arc<Operator>, prepared: Prepared) -> Result<Instance, Failure> {
    let Prepared { desired, tuning, digest, program, args, env, files, memory_limit, .. } = prepared;
    let clock = host.clock;
    let traffic = Arc::new(Traffic::new(host.clone(), Schedule::new(tuning.settings, host.disk(), clock.now())));
    let gateway = {
        let (_turn, traffic) = (host.lookups.acquire().await, traffic.clone());
        let opened = Gateway::open(host.upstream.clone(), operator.identity(&desired), move |it| traffic.api(it));
        opened.await.map_err(|error| gateway_failure(&error))?
    };

    let bytes = prepared.memory_request.max(program.start_bytes());
    let grant = host.governor.admit(Request { entry: Entry::Start, priority: tuning.settings.priority, bytes }).await;
    let mut fresh = Schedule::new(tuning.settings, host.disk(), clock.now());
    host.store.recall(operator.key()).map(|learned| fresh.recall(&learned));
    *traffic.schedule.lock() = fresh;

    let helpers = tokio_util::sync::CancellationToken::new();
    if let Some(mounts) = prepared.mounts {
        tokio::spawn(helpers.clone().run_until_cancelled_owned(mounts.follow(files.clone())));
    }
    let network = Network::new({
        let (gateway, control, helpers) = (gateway.clone(), host.control.clone(), helpers.clone());
        move |stream| drop(control.spawn(helpers.clone().run_until_cancelled_owned(gateway.serve(stream))))
    });
    if let Some(door) = prepared.door {
        door.inlet.lead_to(network.entrance(), traffic.clone());
    }
    let prober = |check| Box::new(Prober::new(check, network.entrance(), host.control.clone(), clock.now()));
    let prober = prepared.check.map(prober);
    let warden = Warden::new(host.clone(), operator.clone(), helpers.clone(), traffic.clone(), files.clone(), &env);
    let network = warden.guard(network, prepared.rules);
    let output = Arc::new({
        let operator = operator.clone();
        move |bytes: &[u8]| operator.log.write(bytes)
    });
    let guest = Guest::new(program, Launch { args, env, files, network, output, memory_limit });

    let running = Arc::new(Running::new(traffic, gateway.clone(), guest.meter(), tuning.cpu));
    *operator.running.lock() = Some(running.clone());
    *operator.phase.lock() = Phase::Running;
    operator.report.lock().started(digest.to_string());
    host.trimmer.after_work();
    let (first_line, fault, (tell, health)) = (operator.log.end(), gateway.fault(), watch::channel(Health::Starting));
    let driver = Driver::new(host.clone(), operator.clone(), running.clone(), prober, tell);
    let driver = host.guests.spawn(driver.run(Box::new(guest), grant));
    Ok(Instance {
        operator: operator.clone(),
        running,
        driver,
        health,
        fault,
        first_line,
        _helpers: helpers.drop_guard(),
    })
}

impl Instance {
    /// Waits until the guest's health changes, or it ends with this failure.
    pub async fn changed(&mut self) -> Option<Failure> {
        tokio::select! {
            biased;
            ended = &mut self.driver => Some(match ended {
                Ok(Over::Stopped) => Failure::new("Stopped", "the operator was stopped"),
                Ok(Over::Ended(end)) => self.explain(&end),
                Ok(Over::Failed(failure)) => failure,
                Err(panic) => Failure::internal(panic),
            }),
            lost = self.running.gateway.keep_leases() => Some(Failure::new("LeaseLost", format!("the operator was stopped: {lost}"))),
            Ok(()) = self.health.changed() => None,
            Ok(()) = self.fault.changed() => None,
        }
    }

    pub fn health(&self) -> Health {
        let fault = self.fault.borrow().as_ref().map(gateway_failure);
        fault.map_or_else(|| self.health.borrow().clone(), Health::Troubled)
    }

    /// The cause of the guest's end and its last output. A backtrace goes to its log.
    fn explain(&self, end: &End) -> Failure {
        let log = &self.operator.log;
        let (lines, _) = log.since(self.first_line.max(log.end().saturating_sub(LAST_WORDS)));
        let words: Vec<_> = lines.iter().map(|line| &line.text[..line.text.floor_char_boundary(250)]).collect();
        let reason = match end {
            End::Exited(_) => "Exited",
            End::OutOfMemory(_) => "OutOfMemory",
            End::CodeDamaged => "CodeDamaged",
            End::MemoryLost(_) => "SwapLost",
            End::Trapped { backtrace, .. } => {
                log.write(backtrace.as_bytes());
                log.flush();
                "Trapped"
            }
        };
        let words = if words.is_empty() { String::new() } else { format!(". Its last output: {}", words.join(" | ")) };
        Failure::new(reason, format!("the operator {end}{words}"))
    }

    pub fn tune(&self, tuning: Tuning) {
        self.running.tune(tuning);
    }

    /// Returns once the guest is gone.
    pub async fn stop(mut self: Box<Self>) {
        self.running.stop();
        let _ = (&mut self.driver).await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.running.stop();
        *self.operator.running.lock() = None;
    }
}
