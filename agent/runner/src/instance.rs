//! One run of a guest, from its start to its end.

use std::sync::Arc;

use hibernal_api::{Failure, Reason};
use hibernal_gateway::{Gateway, Upstream, Verdict};
use hibernal_net::{Network, Policy};
use hibernal_sandbox::{End, Guest, Launch};
use hibernal_scheduler::{Entry, Request, Schedule};
use ipnet::IpNet;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::DropGuard;

use crate::api_server::ApiServer;
use crate::driver::{Driver, Exit, Health};
use crate::egress::Enforcer;
use crate::launch::Prepared;
use crate::machine::Machine;
use crate::operator::{Operator, Phase};
use crate::probe::Prober;
use crate::running::Running;
use crate::traffic::Traffic;
use crate::tuning::Tuning;

/// How many lines of an ended guest's output its status shows.
const LAST_LINES: u64 = 3;

/// No guest can address more.
const LARGEST_MEMORY: u64 = 4 << 30;

/// The supervisor's hold on a guest. Dropping it stops the guest.
pub struct Instance {
    operator: Arc<Operator>,
    running: Arc<Running>,
    driver: JoinHandle<Exit>,
    health: watch::Receiver<Health>,
    fault: watch::Receiver<Option<hibernal_gateway::Error>>,
    verdict: Verdict,
    /// The number, in the operator's log, of this guest's first line.
    first_line: u64,
    /// Keeps its files up to date.
    mounts: JoinSet<()>,
    /// Ends the tasks that serve the guest.
    _helpers: DropGuard,
}

fn gateway_failure(error: &hibernal_gateway::Error) -> Failure {
    let missing = matches!(error, hibernal_gateway::Error::MissingServiceAccount(_));
    Failure::new(if missing { Reason::ServiceAccountMissing } else { Reason::ApiError }, error)
}

/// What guests are started on.
pub struct Starter {
    pub api: Arc<ApiServer>,
    pub upstream: Upstream,
    pub machine: Arc<Machine>,
    /// `--allow-destination`.
    pub exceptions: Arc<[IpNet]>,
    /// Runs the gateways and everything else that must stay prompt whatever guests do.
    pub control: Handle,
    /// Runs the guests.
    pub guests: Handle,
}

impl Starter {
    /// Opens the guest's gateway, waits for memory, and starts it.
    pub async fn start(&self, operator: &Arc<Operator>, prepared: Prepared) -> Result<Instance, Failure> {
        let Prepared { desired, tuning, digest, program, args, env, files, memory_limit, .. } = prepared;
        let Self { api, machine, control, .. } = self;
        let clock = machine.clock;
        let traffic = Arc::new(Traffic::new(
            clock,
            machine.trimmer.clone(),
            Schedule::new(tuning.settings, machine.disk(), clock.now()),
        ));
        let gateway = {
            let (_turn, traffic) = (api.lookups.acquire().await, traffic.clone());
            let opened = Gateway::open(self.upstream.clone(), operator.identity(&desired), move |it| traffic.api(it));
            opened.await.map_err(|error| gateway_failure(&error))?
        };

        let bytes = prepared.memory_request.min(LARGEST_MEMORY).max(program.start_bytes());
        let grant =
            machine.governor.admit(Request { entry: Entry::Start, priority: tuning.settings.priority, bytes }).await;
        let mut fresh = Schedule::new(tuning.settings, machine.disk(), clock.now());
        machine.store.recall(operator.key()).map(|learned| fresh.recall(&learned));
        *traffic.schedule.lock() = fresh;

        let helpers = tokio_util::sync::CancellationToken::new();
        let (cancel_helpers, mut mounts) = (helpers.clone().drop_guard(), JoinSet::new());
        if let Some(prepared) = prepared.mounts {
            mounts.spawn(prepared.follow(files.clone()));
        }
        let network = Network::new({
            let (gateway, control, helpers) = (gateway.clone(), control.clone(), helpers.clone());
            move |stream| drop(control.spawn(helpers.clone().run_until_cancelled_owned(gateway.serve(stream))))
        });
        if let Some(ports) = prepared.ports {
            ports.lead_to(network.entrance());
        }
        let prober = |check| Box::new(Prober::new(check, network.entrance(), control.clone(), clock.now()));
        let prober = prepared.check.map(prober);
        let authorities = env.iter().find(|(name, path)| name == "SSL_CERT_FILE" && !path.is_empty());
        let enforcer = Enforcer {
            api: api.clone(),
            control: control.clone(),
            operator: operator.clone(),
            helpers: helpers.clone(),
            traffic: traffic.clone(),
            files: files.clone(),
            authorities: authorities.map(|(_, path)| path.as_str().into()),
            rate_limit: Default::default(),
        };
        let network =
            network.with_egress(Policy { rules: prepared.rules, exceptions: self.exceptions.clone() }, enforcer);
        let output = Arc::new({
            let operator = operator.clone();
            move |bytes: &[u8]| operator.log.write(bytes)
        });
        // It may wait for the disk, behind another guest of the same module.
        let new = move || Guest::new(program, Launch { args, env, files, network, output, memory_limit });
        let guest = self.guests.spawn_blocking(new).await.map_err(Failure::internal)?;

        let running = Arc::new(Running::new(traffic, gateway.clone(), guest.meter(), tuning.cpu));
        *operator.running.lock() = Some(running.clone());
        *operator.phase.lock() = Phase::Running;
        operator.report.lock().started(digest.to_string());
        machine.trimmer.after_work();
        let (first_line, fault, (tell, health)) =
            (operator.log.end(), gateway.fault(), watch::channel(Health::Starting));
        let driver = Driver::new(machine.clone(), operator.clone(), running.clone(), prober, tell);
        let driver = self.guests.spawn(driver.run(Box::new(guest), grant));
        Ok(Instance {
            operator: operator.clone(),
            running,
            driver,
            health,
            fault,
            verdict: Verdict::Allowed,
            first_line,
            mounts,
            _helpers: cancel_helpers,
        })
    }
}

impl Instance {
    /// Waits until the guest's health changes, or it ends with this failure.
    pub async fn changed(&mut self) -> Option<Failure> {
        tokio::select! {
            biased;
            ended = &mut self.driver => Some(match ended {
                Ok(Exit::Stopped) => Failure::new(Reason::Stopped, "the operator was stopped"),
                Ok(Exit::Ended(end)) => self.explain(&end),
                Ok(Exit::Failed(failure)) => failure,
                Err(panic) => Failure::internal(panic),
            }),
            Some(Err(panic)) = self.mounts.join_next() => Some(Failure::internal(panic)),
            lost = self.running.gateway.keep_leases() => Some(Failure::new(Reason::LeaseLost, format!("the operator was stopped: {lost}"))),
            Ok(()) = self.health.changed() => None,
            Ok(()) = self.fault.changed() => None,
            () = self.running.gateway.verdict_changed(&self.verdict) => {
                self.verdict = self.running.gateway.verdict();
                None
            }
        }
    }

    pub fn health(&self) -> Health {
        let fault = self.fault.borrow().as_ref().map(gateway_failure);
        let blocked = if let Verdict::Blocked(right) = &self.verdict { Some(right) } else { None };
        let trouble = fault.or(blocked.map(|right| Failure::new(Reason::Forbidden, right)));
        trouble.map_or_else(|| self.health.borrow().clone(), Health::Troubled)
    }

    /// A right that it has been refused, and seems to do without.
    pub fn note(&self) -> Option<String> {
        if let Verdict::Note(right) = &self.verdict { Some(right.clone()) } else { None }
    }

    /// The cause of the guest's end and its last output. A backtrace goes to its log.
    fn explain(&self, end: &End) -> Failure {
        let log = &self.operator.log;
        let (lines, _) = log.since(self.first_line.max(log.end().saturating_sub(LAST_LINES)));
        let words: Vec<_> = lines.iter().map(|line| &line.text[..line.text.floor_char_boundary(250)]).collect();
        let reason = match end {
            End::Exited(_) => Reason::Exited,
            End::OutOfMemory(_) => Reason::OutOfMemory,
            End::CodeDamaged(_) => Reason::CodeDamaged,
            End::MemoryLost(_) => Reason::SwapLost,
            End::Trapped { backtrace, .. } => {
                log.write(backtrace.as_bytes());
                log.flush();
                Reason::Trapped
            }
        };
        let words = if words.is_empty() { String::new() } else { format!(". Its last output: {}", words.join(" | ")) };
        let refusal = self.running.gateway.latest_refusal().map(|right| format!(". Before that, {right}"));
        Failure::new(reason, format!("the operator {end}{}{words}", refusal.unwrap_or_default()))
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
