//! Steps a guest, and carries out the scheduler's plan for it while it is blocked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use hibernal_gateway::Gateway;
use hibernal_sandbox::{End, Guest, Step};
use hibernal_scheduler::{Entry, Priority, Request, Ticker, Time, Timers};
use hibernal_swap::Interrupt;
use tokio::sync::watch;

use super::cpu::{self, Throttle};
use super::lanes::{self, Appetite};
use super::signal::{Flag, Signal};
use super::state::Whereabouts;
use super::swapper::{Refusal, Swapper};
use super::{Health, Running};
use crate::failure::Failure;
use crate::governor::Grant;
use crate::host::Host;
use crate::operator::{Operator, Phase};

/// A guest that computes for this long without once waiting is reported as spinning. It goes on running.
const SPINNING: Duration = Duration::from_secs(10);
/// A starting guest holds its place in the start-up queue until it first waits, or for this long.
const START_TURN: Duration = Duration::from_millis(250);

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
    signal: &Arc<Signal>,
    gateway: &Gateway,
    length: Duration,
) -> (Box<Swapper>, Step, Duration) {
    let (waker, began) = (Waker::from(signal.clone()), Instant::now());
    let (step, used) = cpu::timed(|| {
        loop {
            // A guest may be stopped, or its node's Lease run out, while it queues for a lane.
            if signal.is(Flag::Stop) || gateway.is_fenced() {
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
    gateway: Gateway,
    health: watch::Sender<Health>,
    /// While the guest is swapped, the memory that it took before.
    swapped: Option<u64>,
    /// When the guest began, until its first request has been logged.
    began: Option<Instant>,
}

impl Driver {
    pub fn new(
        host: Arc<Host>,
        operator: Arc<Operator>,
        running: Arc<Running>,
        gateway: Gateway,
        health: watch::Sender<Health>,
    ) -> Self {
        Self { host, operator, running, gateway, health, swapped: None, began: Some(Instant::now()) }
    }

    pub async fn run(mut self, guest: Box<Guest>, grant: Grant) -> Over {
        let swapper = Swapper { guest, slot: self.host.store.slot() };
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
            if self.gateway.is_fenced() {
                signal.any(&[Flag::Stop]).await;
                break;
            }
            let (step, used);
            (swapper, step, used) = if appetite.is_computing() {
                let (signal, gateway) = (signal.clone(), self.gateway.clone());
                Box::pin(lanes::run(self.priority(), move || turn(swapper, &signal, &gateway, lanes::TURN))).await?
            } else {
                turn(swapper, &signal, &self.gateway, Duration::ZERO)
            };
            appetite.used(used);
            self.operator.counters.cpu_nanos.fetch_add(used.as_nanos() as u64, Relaxed);
            let rest_until = throttle.charge(used, *self.running.cpu.lock(), Instant::now());
            let blocked = match step {
                Step::Ended(end) => return Err(Over::Ended(end)),
                Step::Yielded => {
                    grant.take_if(|_| busy_since.elapsed() > START_TURN);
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
        self.running.schedule.lock().settings().priority
    }

    fn set_health(&self, health: Health) {
        self.health.send_if_modified(|old| std::mem::replace(old, health) != *old);
    }

    fn computing(&self, busy: Duration) {
        *self.running.whereabouts.lock() = Whereabouts::Busy;
        if busy > SPINNING && !matches!(*self.health.borrow(), Health::Troubled(_)) {
            let message = format!("the operator is spinning: it has used CPU for {SPINNING:?} without waiting once");
            self.set_health(Health::Troubled(Failure::new("Spinning", message)));
        }
    }

    fn blocked(&mut self, timers: &hibernal_sandbox::Timers) {
        if let Some((began, asked)) = self.began.zip(self.gateway.first_request()) {
            self.began = None;
            let millis = (asked - began).as_secs_f64() * 1e3;
            tracing::debug!("{}: its first API request came after {millis:.1} ms", self.operator.key());
        }
        let clock = self.host.clock;
        let tickers: Vec<_> = timers
            .tickers
            .iter()
            .map(|ticker| Ticker { next: clock.time(ticker.next), period: ticker.period })
            .collect();
        let timers = Timers { exact: timers.exact.map(|at| clock.time(at)), tickers: &tickers };
        self.running.schedule.lock().blocked(clock.now(), &timers);
        let mut whereabouts = self.running.whereabouts.lock();
        if matches!(*whereabouts, Whereabouts::Busy) {
            *whereabouts = Whereabouts::Blocked;
        }
        self.set_health(Health::Well);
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
            let plan = self.running.schedule.lock().plan(now);
            let due = |at: Option<Time>| at.is_some_and(|at| at <= now);
            let needed = signal.is(Flag::Woken) || due(plan.fire);
            let evicted = signal.take(Flag::Evict);
            // The swaps are boxed to keep a sleeping guest's task small.
            match self.swapped {
                None if needed && waited => return Ok(swapper),
                // A guest whose next event or timer is always there must still take turns.
                None if needed => tokio::task::yield_now().await,
                None if evicted || due(plan.swap_out) => {
                    swapper = Box::pin(self.swap_out(swapper, plan.fire, evicted)).await?;
                }
                Some(bytes) if needed || due(plan.restore) => swapper = Box::pin(self.swap_in(swapper, bytes)).await?,
                _ => tokio::select! {
                    () = signal.nudged() => {}
                    () = clock.sleep_until([plan.swap_out, plan.restore, plan.fire].into_iter().flatten().min()) => {}
                },
            }
            waited = true;
        }
    }

    /// Gives up, leaving the guest resident, as soon as it is woken or its timer is due at `fire`.
    async fn swap_out(
        &mut self,
        mut swapper: Box<Swapper>,
        fire: Option<Time>,
        evicted: bool,
    ) -> Result<Box<Swapper>, Over> {
        let (host, signal) = (self.host.clone(), self.running.signal.clone());
        let needed = async {
            tokio::select! {
                () = signal.any(&[Flag::Woken, Flag::Stop]) => {}
                () = host.clock.sleep_until(fire) => {}
            }
        };
        let mut needed = std::pin::pin!(needed);
        let _turn = tokio::select! {
            turn = host.saves.acquire() => turn,
            () = &mut needed => return Ok(swapper),
        };

        self.gateway.set_asleep(true);
        let interrupt = Interrupt::new();
        let mut save = tokio::task::spawn_blocking({
            let (interrupt, running) = (interrupt.clone(), self.running.clone());
            move || {
                let resident = running.meter.resident_bytes();
                let mut saved = swapper.save(&interrupt);
                if running.signal.is(Flag::Woken) && saved.is_ok() {
                    saved = Err(Refusal { cause: None, retry_after: None });
                } else if saved.is_ok() {
                    swapper.release()?;
                }
                Ok::<_, Failure>((swapper, resident, saved))
            }
        });
        let done = tokio::select! {
            done = &mut save => done,
            () = needed => {
                interrupt.trigger();
                save.await
            }
        };
        let (swapper, resident, saved) = done.map_err(Failure::internal)??;
        match saved {
            Ok(swap) => {
                self.running.schedule.lock().swapped_out(swap);
                self.running.swapped_bytes.store(swap.bytes, Relaxed);
                self.operator.counters.swap_outs.fetch_add(1, Relaxed);
                self.moved(Some(resident), Whereabouts::Asleep { evicted });
                // A name and what is learned always fit.
                let _ = host.store.remember(self.operator.key(), &self.running.learned());
                host.governor.freed();
                host.trimmer.after_free();
            }
            Err(refusal) => self.refused(refusal),
        }
        Ok(swapper)
    }

    fn refused(&self, Refusal { cause, retry_after }: Refusal) {
        self.gateway.set_asleep(false);
        let Some(cause) = cause else { return };
        self.running.schedule.lock().swap_failed(self.host.clock.now(), retry_after);
        self.operator.counters.swap_failures.fetch_add(1, Relaxed);
        let before =
            std::mem::replace(&mut *self.running.whereabouts.lock(), Whereabouts::Stuck(cause.as_str().into()));
        if !matches!(before, Whereabouts::Stuck(_)) {
            tracing::warn!("{}: it stays in memory: {cause}", self.operator.key());
        }
    }

    async fn swap_in(&mut self, mut swapper: Box<Swapper>, bytes: u64) -> Result<Box<Swapper>, Over> {
        let priority = self.priority();
        let _grant = tokio::select! {
            biased;
            grant = self.host.governor.admit(Request { entry: Entry::Wake, priority, bytes }) => grant,
            () = self.running.signal.any(&[Flag::Stop]) => return Err(Over::Stopped),
        };
        let began = Instant::now();
        let restore = tokio::task::spawn_blocking(move || swapper.restore().map(|()| swapper));
        let swapper = restore.await.map_err(Failure::internal)??;

        self.running.schedule.lock().restored(self.host.clock.now(), began.elapsed());
        self.running.swapped_bytes.store(0, Relaxed);
        self.operator.counters.swap_ins.fetch_add(1, Relaxed);
        self.moved(None, Whereabouts::Blocked);
        self.gateway.set_asleep(false);
        Ok(swapper)
    }

    fn moved(&mut self, swapped: Option<u64>, whereabouts: Whereabouts) {
        self.swapped = swapped;
        *self.running.whereabouts.lock() = whereabouts;
        *self.operator.phase.lock() = if swapped.is_some() { Phase::Swapped } else { Phase::Running };
    }
}
