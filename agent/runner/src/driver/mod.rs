//! Steps a guest, and carries out the scheduler's plan for it while it is blocked.

mod cpu;
mod lanes;
mod swapper;
mod swapping;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use hibernal_api::{Failure, Reason};
use hibernal_sandbox::{End, Guest, Step};
use hibernal_scheduler::{Priority, Time};
use swapping::{Cause, Swapped};
use tokio::sync::watch;

use self::cpu::Throttle;
use self::lanes::CpuDebt;
use self::swapper::Swapper;
use crate::governor::Grant;
use crate::machine::Machine;
use crate::operator::Operator;
use crate::probe::Prober;
use crate::running::{Residency, Running};
use crate::signal::Flag;
use crate::timers;

/// A guest that uses this much CPU time without once waiting is reported as spinning. It goes on running.
const SPINNING: Duration = Duration::from_secs(10);
/// A starting guest holds its place in the start-up queue until it first waits, or for this long. One that is
/// paged has seconds of initialising to do, and holds it for as long as the queue allows.
const START_TURN: Duration = Duration::from_millis(250);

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

/// Why the driver returns.
pub enum Exit {
    Stopped,
    /// By the guest's own doing.
    Ended(End),
    /// By the host's.
    Failed(Failure),
}

impl From<Failure> for Exit {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Steps a guest once, and again for as long as it computes within `length`. Gives the CPU time that this took.
fn turn(
    mut swapper: Box<Swapper>,
    Running { signal, gateway, .. }: &Running,
    length: Duration,
) -> (Box<Swapper>, Step, Duration) {
    let (waker, began) = (Waker::from(signal.clone()), Instant::now());
    let (step, used) = cpu::timed(|| {
        loop {
            // A guest may be stopped, or its own or its node's Lease run out, while it queues for a lane.
            if signal.is(Flag::Stop) || gateway.is_fenced() || gateway.lease_has_lapsed() {
                return Step::Yielded;
            }
            signal.take(Flag::Woken);
            let step = swapper.guest.step(&waker);
            if step != Step::Yielded || began.elapsed() >= length {
                return step;
            }
        }
    });
    (swapper, step, used)
}

pub struct Driver {
    machine: Arc<Machine>,
    operator: Arc<Operator>,
    running: Arc<Running>,
    prober: Option<Box<Prober>>,
    health: watch::Sender<Health>,
    swapped: Option<Swapped>,
    /// Held while the guest starts, or takes in a large event.
    grant: Option<Grant>,
    /// The memory that the guest was last given room for.
    admitted: u64,
    /// Until then the store is taken to refuse the guest's pages.
    failed_until: Time,
    /// When the guest began, until its first request has been logged.
    began: Option<Instant>,
}

impl Driver {
    pub fn new(
        machine: Arc<Machine>,
        operator: Arc<Operator>,
        running: Arc<Running>,
        prober: Option<Box<Prober>>,
        health: watch::Sender<Health>,
    ) -> Self {
        Self {
            machine,
            operator,
            running,
            prober,
            health,
            swapped: None,
            grant: None,
            admitted: 0,
            failed_until: Time::ZERO,
            began: Some(Instant::now()),
        }
    }

    pub async fn run(mut self, guest: Box<Guest>, grant: Grant) -> Exit {
        let swapper = Swapper::new(guest, self.machine.store.slot_for(self.operator.account.clone()));
        let Err(exit) = self.drive(Box::new(swapper), grant).await;
        self.operator.log.flush();
        self.machine.trimmer.after_free();
        exit
    }

    async fn drive(&mut self, mut swapper: Box<Swapper>, grant: Grant) -> Result<std::convert::Infallible, Exit> {
        let signal = self.running.signal.clone();
        self.grant = Some(grant);
        let (mut busy_since, mut unbroken_cpu) = (Instant::now(), Duration::ZERO);
        let (mut throttle, mut debt) = (Throttle::new(busy_since), CpuDebt::default());
        while !signal.is(Flag::Stop) {
            // A node that thaws may be past its Lease and not know yet. The controller is about to stop the guest.
            if self.running.gateway.is_fenced() {
                signal.any(&[Flag::Stop]).await;
                break;
            }
            // Another candidate may be leading by now.
            if self.running.gateway.lease_has_lapsed() {
                *self.running.residency.lock() = Residency::Held;
                tokio::select! {
                    () = Box::pin(self.running.gateway.lease_confirmed()) => {}
                    () = signal.any(&[Flag::Stop]) => break,
                }
                *self.running.residency.lock() = Residency::Busy;
                busy_since = Instant::now();
            }
            if !self.machine.governor.check_room(0) {
                swapper = Box::pin(self.make_room(swapper)).await?;
            }
            let (step, used);
            (swapper, step, used) = if debt.is_computing() {
                let running = self.running.clone();
                Box::pin(lanes::run(self.priority(), move || turn(swapper, &running, lanes::TURN))).await?
            } else {
                turn(swapper, &self.running, Duration::ZERO)
            };
            debt.used(used);
            unbroken_cpu += used;
            self.operator.counters.cpu_nanos.fetch_add(used.as_nanos() as u64, Relaxed);
            let rest_until = throttle.charge(used, *self.running.cpu.lock(), Instant::now());
            let blocked = match step {
                Step::Ended(end) => return Err(Exit::Ended(end)),
                Step::Yielded => {
                    self.grant.take_if(|_| busy_since.elapsed() > START_TURN && !swapper.guest.is_paged());
                    self.computing(unbroken_cpu);
                    false
                }
                Step::Blocked(timers) => {
                    unbroken_cpu = Duration::ZERO;
                    self.grant.take_if(|_| self.running.gateway.incoming_bytes() == 0);
                    self.blocked(&timers);
                    true
                }
            };
            match rest_until {
                Some(until) => drop(tokio::time::timeout_at(until.into(), signal.any(&[Flag::Stop])).await),
                None if !blocked => tokio::task::yield_now().await,
                None => {}
            }
            if blocked {
                let began = Instant::now();
                swapper = self.wait(swapper).await?;
                busy_since = Instant::now();
                debt.waited(busy_since - began, self.priority());
            }
        }
        Err(Exit::Stopped)
    }

    fn priority(&self) -> Priority {
        self.running.schedule().settings().priority
    }

    fn set_health(&self, health: Health) {
        self.health.send_if_modified(|old| std::mem::replace(old, health) != *old);
    }

    /// Its health by its readiness probe alone.
    fn readiness(&self) -> Health {
        self.prober.as_ref().and_then(|prober| prober.objection()).map_or(Health::Well, Health::Unready)
    }

    fn computing(&self, busy: Duration) {
        *self.running.residency.lock() = Residency::Busy;
        // One that is not Ready anyway may be making its keys.
        if busy > SPINNING && !matches!(*self.health.borrow(), Health::Troubled(_) | Health::Unready(_)) {
            let message = format!("the operator is spinning: it has used CPU for {SPINNING:?} without waiting once");
            self.set_health(Health::Troubled(Failure::new(Reason::Spinning, message)));
        }
    }

    fn blocked(&mut self, timers: &hibernal_sandbox::Timers) {
        if let Some((began, asked)) = self.began.zip(self.running.gateway.first_request()) {
            self.began = None;
            let millis = (asked - began).as_secs_f64() * 1e3;
            tracing::debug!("{}: its first API request came after {millis:.1} ms", self.operator.key());
        }
        let alarm = timers::report(timers, self.machine.clock, &mut self.running.schedule());
        *self.running.alarm.lock() = alarm;
        self.running.own_runs.lock().blocked(timers, self.machine.clock, self.machine.clock.now());
        let mut residency = self.running.residency.lock();
        if matches!(*residency, Residency::Busy) {
            *residency = Residency::Blocked;
        }
        self.set_health(self.readiness());
    }

    /// Returns, with the guest resident, when it has something to do.
    async fn wait(&mut self, mut swapper: Box<Swapper>) -> Result<Box<Swapper>, Exit> {
        let (clock, signal) = (self.machine.clock, self.running.signal.clone());
        let mut waited = false;
        loop {
            if signal.is(Flag::Stop) {
                return Err(Exit::Stopped);
            }
            let now = clock.now();
            let mut plan = self.running.schedule().plan(now);
            // Restoring for a prediction would only push out guests that have work, and be undone before it came true.
            if self.swapped.is_some() && self.running.schedule().expects_work(now) && !self.machine.governor.has_spare()
            {
                plan.restore = None;
            }
            let mut probe_at = None;
            if let Some(prober) = self.prober.as_mut().filter(|_| self.swapped.is_none()) {
                let last_work = self.running.schedule().last_work();
                probe_at = prober.tend(now, last_work, &mut plan, &signal);
                self.set_health(self.readiness());
            }
            let due = |at: Option<Time>| at.is_some_and(|at| at <= now);
            let needed = signal.is(Flag::Woken) || due(plan.fire);
            let evicted = signal.take(Flag::Evict);
            // The swaps are boxed to keep a sleeping guest's task small.
            match self.swapped {
                None if needed && waited => return Ok(swapper),
                // A guest whose next event or timer is always there must still take turns.
                None if needed => tokio::task::yield_now().await,
                None if evicted || due(plan.swap_out) => {
                    swapper =
                        Box::pin(self.swap_out(swapper, plan.fire, if evicted { Cause::Evicted } else { Cause::Idle }))
                            .await?;
                }
                Some(Swapped { since, bytes }) if needed || due(plan.restore) => {
                    swapper = Box::pin(self.swap_in(swapper, Some(self.wake(since, now)), bytes)).await?;
                }
                _ => tokio::select! {
                    () = signal.nudged() => {}
                    () = clock.sleep_until([plan.swap_out, plan.restore, plan.fire, probe_at].into_iter().flatten().min()) => {}
                },
            }
            waited = true;
        }
    }
}
