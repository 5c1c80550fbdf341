//! Takes one operator through its [`Phase`]s: starts it, follows its spec, and restarts it when it ends.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::FutureExt;
use hibernal_api::{Failure, Reason};
use hibernal_base::Backoff;
use tokio::sync::watch;

use crate::code::Claim;
use crate::driver::Health;
use crate::instance::{Instance, Starter};
use crate::launch::Launcher;
use crate::operator::{Desired, Operator, Phase};
use crate::reports::Reports;
use crate::saved_logs::SavedLogs;
use crate::status::Readiness;
use crate::tuning::Tuning;

/// The wait before the first restart. It doubles with each further one, up to the last.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LAST_BACKOFF: Duration = Duration::from_secs(300);
/// A guest that has run this long starts its backoff afresh.
const STABLE: Duration = Duration::from_secs(600);
/// A guest is Ready once it has lived this long, or the longer time if it has been crashing.
const PROBATION: Duration = Duration::from_secs(1);
const PROBATION_AFTER_CRASHES: Duration = Duration::from_secs(10);
/// A start that is quicker than this is not worth a status of its own.
const QUIET_START: Duration = Duration::from_secs(5);

/// What the supervisor does next.
enum Next {
    Start,
    Run(Box<Instance>),
    BackOff(Duration),
    /// Nothing, until the spec changes.
    Rest,
    Finish,
}

/// What an operator is started and reported with.
pub struct Services {
    pub launcher: Launcher,
    pub starter: Starter,
    pub reports: Reports,
    pub logs: SavedLogs,
}

struct Supervisor {
    services: Arc<Services>,
    operator: Arc<Operator>,
    updates: watch::Receiver<Option<Arc<Desired>>>,
    desired: Arc<Desired>,
    claim: Option<Arc<Claim>>,
    /// Ends since the guest last ran stably.
    crashes: Backoff,
    /// Since when starting has failed.
    failing_since: Option<Instant>,
    /// How long the last start took to fail.
    failed_after: Duration,
}

/// Returns when the resource is gone. A panic costs only this operator a restart.
pub async fn supervise(services: Arc<Services>, operator: Arc<Operator>) {
    let report = |failure| {
        let desired = operator.desired.borrow().clone();
        desired.inspect(|desired| services.reports.send(&operator, desired, Readiness::Failed(failure)));
        *operator.phase.lock() = Phase::BackingOff;
    };
    services.logs.restore(&operator).await;
    restart_after_panics(|| follow(services.clone(), operator.clone()), report).await;
}

async fn restart_after_panics<F: Future<Output = ()>>(task: impl Fn() -> F, report: impl Fn(Failure)) {
    let mut backoff = Backoff::new(FIRST_BACKOFF, Duration::from_secs(30));
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        report(Failure::internal(
            "hibernald failed while it ran this operator, and tries again; its log has the cause",
        ));
        tokio::time::sleep(backoff.pause()).await;
    }
}

async fn follow(services: Arc<Services>, operator: Arc<Operator>) {
    let mut updates = operator.desired.subscribe();
    let Some(desired) = updates.borrow_and_update().clone() else { return };
    let crashes = Backoff::new(FIRST_BACKOFF, LAST_BACKOFF);
    let (claim, failing_since, failed_after) = Default::default();
    let mut this = Supervisor { services, operator, updates, desired, claim, crashes, failing_since, failed_after };
    let mut next = Next::Start;
    loop {
        next = match next {
            // Boxed, because a running operator should not carry the state of its start.
            Next::Start => Box::pin(this.start()).await,
            Next::Run(instance) => this.run(instance).await,
            Next::BackOff(delay) => {
                *this.operator.phase.lock() = Phase::BackingOff;
                tokio::select! {
                    () = tokio::time::sleep(delay) => Next::Start,
                    _ = this.updates.changed() => this.start_over(),
                }
            }
            Next::Rest => {
                *this.operator.phase.lock() = Phase::Stopped;
                this.claim = None;
                let _ = this.updates.changed().await;
                this.start_over()
            }
            Next::Finish => return this.services.starter.machine.trimmer.after_free(),
        };
    }
}

impl Supervisor {
    fn report(&self, readiness: Readiness) {
        self.services.reports.send(&self.operator, &self.desired, readiness);
    }

    /// Takes up a new spec with a clean record.
    fn start_over(&mut self) -> Next {
        let Some(desired) = self.updates.borrow_and_update().clone() else { return Next::Finish };
        (self.desired, self.failing_since) = (desired, None);
        self.crashes.reset();
        Next::Start
    }

    async fn start(&mut self) -> Next {
        if self.desired.spec.suspend {
            self.report(Readiness::Waiting(Failure::new(Reason::Suspended, "the operator is suspended")));
            return Next::Rest;
        }
        *self.operator.phase.lock() = Phase::Starting;
        let began = Instant::now();
        let Self { services, operator, desired, .. } = &*self;
        let (services, operator, desired) = (services.clone(), operator.clone(), desired.clone());
        let is_retry = self.failing_since.is_some() || self.crashes.failures() > 0;
        let compiling = AtomicBool::new(false);
        let say_progress = || {
            let progress = match compiling.load(Relaxed) {
                true => Failure::new(Reason::Compiling, "the module is being compiled"),
                false => Failure::new(Reason::Starting, "the operator is starting"),
            };
            services.reports.send(&operator, &desired, Readiness::Waiting(progress));
        };
        let start = async {
            let on_compile = || {
                compiling.store(true, Relaxed);
                (!is_retry).then(say_progress);
            };
            let prepared = services.launcher.prepare(&operator, &desired, &mut self.claim, on_compile).await?;
            services.starter.start(&operator, prepared).await
        };
        // A retry keeps the last failure's status until it has clearly got further.
        let quiet = QUIET_START + self.failing_since.map_or(Duration::ZERO, |_| self.failed_after * 3 / 2);
        let slow = async {
            tokio::time::sleep(quiet).await;
            say_progress();
            std::future::pending().await
        };
        let started = tokio::select! {
            started = start => Some(started),
            started = slow => started,
            _ = self.updates.changed() => None,
        };
        match started {
            None => self.start_over(),
            Some(Ok(instance)) => Next::Run(Box::new(instance)),
            Some(Err(failure)) => {
                let is_passing = failure.reason == Reason::NodeBusy;
                self.report(if is_passing { Readiness::Waiting(failure) } else { Readiness::Failed(failure) });
                self.failed_after = began.elapsed();
                let failing = self.failing_since.get_or_insert(began).elapsed();
                Next::BackOff(retry_delay(failing, began.elapsed()))
            }
        }
    }

    async fn run(&mut self, mut instance: Box<Instance>) -> Next {
        self.failing_since = None;
        let began = Instant::now();
        let probation = if self.crashes.failures() > 1 { PROBATION_AFTER_CRASHES } else { PROBATION };
        let mut proven = false;
        let failure = loop {
            tokio::select! {
                biased;
                _ = self.updates.changed() => {
                    let update = self.updates.borrow().clone().filter(|update| update.continues(&self.desired));
                    let Some((Ok(tuning), update)) = update.map(|update| (Tuning::of(&update.spec), update)) else {
                        instance.stop().await;
                        return self.start_over();
                    };
                    instance.tune(tuning);
                    self.desired = update;
                }
                ended = instance.changed() => if let Some(failure) = ended {
                    break failure;
                },
                () = tokio::time::sleep_until((began + probation).into()), if !proven => proven = true,
            }
            match instance.health() {
                Health::Troubled(failure) => self.report(Readiness::Failed(failure)),
                Health::Well if proven => self.report(Readiness::Ready(instance.note())),
                Health::Unready(cause) if proven => self.report(Readiness::Waiting(cause)),
                Health::Well | Health::Unready(_) | Health::Starting => {}
            }
        };

        drop(instance);
        self.operator.report.lock().ended(&failure);
        self.services.logs.save_soon(&self.operator);
        self.report(Readiness::Failed(failure));
        (began.elapsed() >= STABLE).then(|| self.crashes.reset());
        Next::BackOff(self.crashes.pause())
    }
}

/// The wait after a failed start. A fresh cause is likely to be fixed soon, and a costly attempt is not repeated soon.
fn retry_delay(failing: Duration, attempt: Duration) -> Duration {
    (failing / 8).clamp(FIRST_BACKOFF, Duration::from_secs(60)).max(LAST_BACKOFF.min(attempt))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_slow_down_with_age_and_with_cost() {
        let delay =
            |failing, attempt| retry_delay(Duration::from_secs(failing), Duration::from_secs(attempt)).as_millis();
        assert_eq!([delay(0, 0), delay(80, 0), delay(86_400, 0), delay(90, 90)], [500, 10_000, 60_000, 90_000]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_is_reported_and_followed_by_a_restart() {
        let reasons = parking_lot::Mutex::new(Vec::new());
        let task = || async { assert!(reasons.lock().len() == 2, "on purpose") };
        restart_after_panics(task, |failure| reasons.lock().push(failure.reason)).await;
        assert_eq!(reasons.into_inner(), [Reason::InternalError; 2]);
    }
}
