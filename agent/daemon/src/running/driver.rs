//! Steps a guest, and carries out the scheduler's plan for it while it is blocked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use hibernal_sandbox::{End, Guest, Step, Wake};
use hibernal_scheduler::{Entry, Priority, Request, Time};
use hibernal_swap::{Interrupt, SaveError};
use tokio::sync::watch;

use super::cpu::{self, Throttle};
use super::lanes::{self, Appetite};
use super::probe::Prober;
use super::signal::Flag;
use super::state::Whereabouts;
use super::swapper::{Refusal, Swapper};
use super::{Health, Running, timers};
use crate::failure::Failure;
use crate::governor::Grant;
use crate::host::Host;
use crate::operator::{Operator, Phase};
use crate::trim;

/// A guest that computes for this long without once waiting is reported as spinning. It goes on running.
const SPINNING: Duration = Duration::from_secs(10);
/// A starting guest holds its place in the start-up queue until it first waits, or for this long. One that is
/// paged has seconds of initialising to do, and holds it for as long as the queue allows.
const START_TURN: Duration = Duration::from_millis(250);
/// While memory is full, a guest asks for room again each time that it has grown by this much.
const GROWTH: u64 = 1 << 20;
/// With less memory than this, a guest that left in the middle of its work would only fault the same pages in again.
const WORTH_LEAVING: u64 = 4 << 20;
/// How long a guest is not preempted after the store has failed and given no hint.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);

/// Why a guest is swapped out.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Idle,
    /// Memory is short, and the guest is waiting anyway.
    Evicted,
    /// Memory is full, and the guest leaves although it has work.
    Preempted,
}

/// A guest that is swapped out.
#[derive(Clone, Copy)]
struct Swapped {
    since: Time,
    /// The memory that it took before.
    bytes: u64,
}

/// Why the driver returns.
pub enum Over {
    Stopped,
    /// By the guest's own doing.
    Ended(End),
    /// By the host's.
    Failed(Failure),
}

impl From<Failure> for Over {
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
    host: Arc<Host>,
    operator: Arc<Operator>,
    running: Arc<Running>,
    prober: Option<Box<Prober>>,
    health: watch::Sender<Health>,
    swapped: Option<Swapped>,
    /// The memory that the guest was last given room for.
    admitted: u64,
    /// Until then the store is taken to refuse the guest's pages.
    failed_until: Time,
    /// When the guest began, until its first request has been logged.
    began: Option<Instant>,
}

impl Driver {
    pub fn new(
        host: Arc<Host>,
        operator: Arc<Operator>,
        running: Arc<Running>,
        prober: Option<Box<Prober>>,
        health: watch::Sender<Health>,
    ) -> Self {
        Self {
            host,
            operator,
            running,
            prober,
            health,
            swapped: None,
            admitted: 0,
            failed_until: Time::ZERO,
            began: Some(Instant::now()),
        }
    }

    pub async fn run(mut self, guest: Box<Guest>, grant: Grant) -> Over {
        let swapper = Swapper::new(guest, self.host.store.slot_for(self.operator.account.clone()));
        let Err(over) = self.drive(Box::new(swapper), grant).await;
        self.operator.log.flush();
        self.host.trimmer.after_free();
        over
    }

    async fn drive(&mut self, mut swapper: Box<Swapper>, grant: Grant) -> Result<std::convert::Infallible, Over> {
        let signal = self.running.signal.clone();
        let mut grant = Some(grant);
        let mut busy_since = Instant::now();
        let (mut throttle, mut appetite) = (Throttle::new(busy_since), Appetite::default());
        while !signal.is(Flag::Stop) {
            // A node that thaws may be past its Lease and not know yet. The controller is about to stop the guest.
            if self.running.gateway.is_fenced() {
                signal.any(&[Flag::Stop]).await;
                break;
            }
            // Another candidate may be leading by now.
            if self.running.gateway.lease_has_lapsed() {
                *self.running.whereabouts.lock() = Whereabouts::Held;
                tokio::select! {
                    () = Box::pin(self.running.gateway.lease_confirmed()) => {}
                    () = signal.any(&[Flag::Stop]) => break,
                }
                *self.running.whereabouts.lock() = Whereabouts::Busy;
                busy_since = Instant::now();
            }
            if !self.host.governor.has_room(0) {
                swapper = Box::pin(self.make_room(swapper)).await?;
            }
            let (step, used);
            (swapper, step, used) = if appetite.is_computing() {
                let running = self.running.clone();
                Box::pin(lanes::run(self.priority(), move || turn(swapper, &running, lanes::TURN))).await?
            } else {
                turn(swapper, &self.running, Duration::ZERO)
            };
            appetite.used(used);
            self.operator.counters.cpu_nanos.fetch_add(used.as_nanos() as u64, Relaxed);
            let rest_until = throttle.charge(used, *self.running.cpu.lock(), Instant::now());
            let blocked = match step {
                Step::Ended(end) => return Err(Over::Ended(end)),
                Step::Yielded => {
                    grant.take_if(|_| busy_since.elapsed() > START_TURN && !swapper.guest.is_paged());
                    self.computing(busy_since.elapsed());
                    false
                }
                Step::Blocked(timers) => {
                    grant = None;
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
                appetite.waited(busy_since - began, self.priority());
            }
        }
        Err(Over::Stopped)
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
        *self.running.whereabouts.lock() = Whereabouts::Busy;
        // One that is not Ready anyway may be making its keys.
        if busy > SPINNING && !matches!(*self.health.borrow(), Health::Troubled(_) | Health::Unready(_)) {
            let message = format!("the operator is spinning: it has used CPU for {SPINNING:?} without waiting once");
            self.set_health(Health::Troubled(Failure::new("Spinning", message)));
        }
    }

    fn blocked(&mut self, timers: &hibernal_sandbox::Timers) {
        if let Some((began, asked)) = self.began.zip(self.running.gateway.first_request()) {
            self.began = None;
            let millis = (asked - began).as_secs_f64() * 1e3;
            tracing::debug!("{}: its first API request came after {millis:.1} ms", self.operator.key());
        }
        let alarm = timers::report(timers, self.host.clock, &mut self.running.schedule());
        *self.running.alarm.lock() = alarm;
        self.running.own_runs.lock().blocked(timers, self.host.clock, self.host.clock.now());
        let mut whereabouts = self.running.whereabouts.lock();
        if matches!(*whereabouts, Whereabouts::Busy) {
            *whereabouts = Whereabouts::Blocked;
        }
        self.set_health(self.readiness());
    }

    /// Keeps a guest that has grown from running on until there is room. One that is paged may make that room itself,
    /// by leaving memory and coming back with only the pages that it goes on to reach.
    async fn make_room(&mut self, mut swapper: Box<Swapper>) -> Result<Box<Swapper>, Over> {
        let held = self.running.meter.memory_bytes();
        if held < self.admitted + GROWTH {
            return Ok(swapper);
        }
        self.admitted = held;
        let can_leave = swapper.guest.is_paged() && held >= WORTH_LEAVING && self.failed_until <= self.host.clock.now();
        *self.running.whereabouts.lock() = Whereabouts::Crowded { can_leave };
        let request = Request { entry: Entry::Wake, priority: self.priority(), bytes: GROWTH };
        let evicted = tokio::select! {
            _ = self.host.governor.admit(request) => false,
            () = self.running.signal.any(if can_leave { &[Flag::Evict, Flag::Stop] } else { &[Flag::Stop] }) => true,
        };
        if evicted && !self.running.signal.is(Flag::Stop) {
            swapper = self.swap_out(swapper, None, Cause::Preempted).await?;
            if self.swapped.is_some() {
                swapper = self.swap_in(swapper, None, GROWTH).await?;
            }
        }
        self.running.signal.take(Flag::Evict);
        *self.running.whereabouts.lock() = Whereabouts::Busy;
        Ok(swapper)
    }

    /// Returns, with the guest resident, when it has something to do.
    async fn wait(&mut self, mut swapper: Box<Swapper>) -> Result<Box<Swapper>, Over> {
        let (clock, signal) = (self.host.clock, self.running.signal.clone());
        let mut waited = false;
        loop {
            if signal.is(Flag::Stop) {
                return Err(Over::Stopped);
            }
            let now = clock.now();
            let mut plan = self.running.schedule().plan(now);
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

    /// Why a guest that has slept `since` then is restored.
    fn wake(&self, since: Time, now: Time) -> Wake {
        let schedule = self.running.schedule();
        if schedule.last_work() >= since || schedule.expects_work(now) { Wake::Work } else { Wake::Upkeep }
    }

    /// Unless the guest is preempted, gives up, leaving it resident, as soon as it is woken or its timer is due at `fire`.
    async fn swap_out(
        &mut self,
        mut swapper: Box<Swapper>,
        fire: Option<Time>,
        cause: Cause,
    ) -> Result<Box<Swapper>, Over> {
        let (host, signal) = (self.host.clone(), self.running.signal.clone());
        let (evicted, preempted) = (cause != Cause::Idle, cause == Cause::Preempted);
        let needed = async {
            tokio::select! {
                () = signal.any(if preempted { &[Flag::Stop] } else { &[Flag::Woken, Flag::Stop] }) => {}
                () = host.clock.sleep_until(fire) => {}
            }
        };
        let mut needed = std::pin::pin!(needed);
        let _turn = tokio::select! {
            turn = host.saves.acquire() => turn,
            () = &mut needed => return Ok(swapper),
        };

        self.tell_gateway(true);
        let (began, may_rewrite) = (Instant::now(), self.running.schedule().may_rewrite(host.clock.now()));
        let interrupt = Interrupt::new();
        let mut save = tokio::task::spawn_blocking({
            let (interrupt, running) = (interrupt.clone(), self.running.clone());
            move || {
                let resident = running.meter.resident_bytes();
                let (mut saved, rewritten) = swapper.save(&interrupt, may_rewrite.filter(|_| !evicted));
                if running.signal.is(Flag::Woken) && !preempted && saved.is_ok() {
                    saved = Err(Refusal::Interrupted);
                } else if saved.is_ok() {
                    swapper.release()?;
                    evicted.then(trim::trim_heap);
                }
                Ok::<_, Failure>((swapper, resident, saved, rewritten))
            }
        });
        let done = tokio::select! {
            done = &mut save => done,
            () = needed => {
                interrupt.trigger();
                save.await
            }
        };
        let (swapper, resident, saved, rewritten) = done.map_err(Failure::internal)??;
        self.running.schedule().rewrote(host.clock.now(), rewritten);
        match saved {
            Ok(swap) => {
                self.running.schedule().swapped_out(swap);
                self.running.swapped_bytes.store(swap.bytes, Relaxed);
                self.operator.counters.swap_outs.fetch_add(1, Relaxed);
                self.moved(Some(Swapped { since: host.clock.now(), bytes: resident }), Whereabouts::Asleep { evicted });
                // A name and what is learned always fit.
                let _ = host.store.remember(self.operator.key(), &self.running.learned());
                host.governor.freed();
                host.trimmer.after_free();
            }
            Err(refusal) => self.refused(refusal, began.elapsed()),
        }
        Ok(swapper)
    }

    /// A swap-out that `took` so long has left the guest in memory.
    fn refused(&mut self, refusal: Refusal, took: Duration) {
        self.tell_gateway(false);
        let now = self.host.clock.now();
        let (cause, retry_after) = match refusal {
            Refusal::Interrupted => return self.running.schedule().swap_interrupted(now, took),
            Refusal::Wear => {
                let timer = self.running.alarm.lock().as_ref().map(|alarm| format!(", until {alarm}"));
                (format!("{}{}", SaveError::Wear, timer.unwrap_or_default()), None)
            }
            Refusal::Failed { cause, retry_after } => {
                self.operator.counters.swap_failures.fetch_add(1, Relaxed);
                if !matches!(*self.running.whereabouts.lock(), Whereabouts::Stuck(_)) {
                    tracing::warn!("{}: it stays in memory: {cause}", self.operator.key());
                }
                self.failed_until = now + retry_after.unwrap_or(FAILURE_PAUSE);
                (cause, retry_after)
            }
        };
        self.running.schedule().swap_failed(now, retry_after);
        *self.running.whereabouts.lock() = Whereabouts::Stuck(cause.into());
    }

    /// The end of a watch can wait for a guest that will wake for its housekeeping anyway.
    fn tell_gateway(&self, asleep: bool) {
        let wakes_anyway = self.running.schedule().has_housekeeping(self.host.clock.now());
        self.running.gateway.hold_timeouts(asleep && wakes_anyway);
        self.running.gateway.set_asleep(asleep);
    }

    async fn swap_in(
        &mut self,
        mut swapper: Box<Swapper>,
        wake: Option<Wake>,
        bytes: u64,
    ) -> Result<Box<Swapper>, Over> {
        // A restore cannot be stopped halfway, so a paged guest is given only a modest part in advance.
        let likely = wake.and_then(|wake| swapper.guest.likely_bytes(wake));
        let advance = likely.filter(|&likely| self.host.governor.is_modest(likely));
        let bytes = if swapper.guest.is_paged() { advance.unwrap_or(0) + GROWTH } else { bytes };
        let priority = self.priority();
        let _grant = tokio::select! {
            biased;
            grant = self.host.governor.admit(Request { entry: Entry::Wake, priority, bytes }) => grant,
            () = self.running.signal.any(&[Flag::Stop]) => return Err(Over::Stopped),
        };
        // A grant is given in the end even if nothing could be freed.
        let (began, has_room) = (Instant::now(), advance.is_some() && self.host.governor.has_room(bytes));
        let restore = tokio::task::spawn_blocking(move || swapper.restore(wake, has_room).map(|()| swapper));
        let swapper = restore.await.map_err(Failure::internal)??;

        self.running.schedule().restored(self.host.clock.now(), began.elapsed());
        self.admitted = self.running.meter.memory_bytes();
        self.running.swapped_bytes.store(0, Relaxed);
        self.operator.counters.swap_ins.fetch_add(1, Relaxed);
        self.moved(None, Whereabouts::Blocked);
        self.tell_gateway(false);
        Ok(swapper)
    }

    fn moved(&mut self, swapped: Option<Swapped>, whereabouts: Whereabouts) {
        self.swapped = swapped;
        *self.running.whereabouts.lock() = whereabouts;
        *self.operator.phase.lock() = if swapped.is_some() { Phase::Swapped } else { Phase::Running };
    }
}
