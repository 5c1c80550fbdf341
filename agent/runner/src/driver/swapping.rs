//! Takes a guest out of memory and back, for the driver.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hibernal_api::Failure;
use hibernal_sandbox::Wake;
use hibernal_scheduler::{Entry, Request, Time};
use hibernal_swap::{Interrupt, SaveError};

use super::swapper::{Refusal, Swapper};
use super::{Driver, Exit};
use crate::operator::Phase;
use crate::running::Residency;
use crate::signal::Flag;
use crate::trim;

/// While memory is full, a guest asks for room again each time that it has grown by this much.
const GROWTH: u64 = 1 << 20;
/// With less memory than this, a guest that left in the middle of its work would only fault the same pages in again.
const WORTH_LEAVING: u64 = 4 << 20;
/// A guest is taken to grow by this many times the size of the events that wake it, which count up to a limit.
const EVENT_COPIES: u64 = 8;
const MOST_EVENT_BYTES: u64 = 2 << 20;
/// How long a guest is not preempted after the store has failed and given no hint.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);

/// Why a guest is swapped out.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Idle,
    /// Memory is short, and the guest is waiting anyway.
    Evicted,
    /// Memory is full, and the guest leaves although it has work.
    Preempted,
}

/// A guest that is swapped out.
#[derive(Clone, Copy)]
pub struct Swapped {
    pub since: Time,
    /// The memory that it took before.
    pub bytes: u64,
}

impl Driver {
    /// Keeps a guest that has grown from running on until there is room. One that is paged may make that room itself,
    /// by leaving memory and coming back with only the pages that it goes on to reach.
    pub(super) async fn make_room(&mut self, mut swapper: Box<Swapper>) -> Result<Box<Swapper>, Exit> {
        let held = self.running.meter.memory_bytes();
        if held < self.admitted + GROWTH {
            return Ok(swapper);
        }
        self.admitted = held;
        let can_leave =
            swapper.guest.is_paged() && held >= WORTH_LEAVING && self.failed_until <= self.machine.clock.now();
        *self.running.residency.lock() = Residency::AwaitingMemory { can_leave };
        let request = Request { entry: Entry::Wake, priority: self.priority(), bytes: GROWTH };
        let evicted = tokio::select! {
            _ = self.machine.governor.admit(request) => false,
            () = self.running.signal.any(if can_leave { &[Flag::Evict, Flag::Stop] } else { &[Flag::Stop] }) => true,
        };
        if evicted && !self.running.signal.is(Flag::Stop) {
            swapper = self.swap_out(swapper, None, Cause::Preempted).await?;
            if self.swapped.is_some() {
                swapper = self.swap_in(swapper, None, GROWTH).await?;
            }
        }
        self.running.signal.take(Flag::Evict);
        *self.running.residency.lock() = Residency::Busy;
        Ok(swapper)
    }

    /// Why a guest that has slept `since` then is restored.
    pub(super) fn wake(&self, since: Time, now: Time) -> Wake {
        let schedule = self.running.schedule();
        if schedule.last_work() >= since || schedule.expects_work(now) { Wake::Work } else { Wake::Upkeep }
    }

    /// Unless the guest is preempted, gives up, leaving it resident, as soon as it is woken or its timer is due at `fire`.
    pub(super) async fn swap_out(
        &mut self,
        mut swapper: Box<Swapper>,
        fire: Option<Time>,
        cause: Cause,
    ) -> Result<Box<Swapper>, Exit> {
        let (machine, signal) = (self.machine.clone(), self.running.signal.clone());
        let (evicted, preempted) = (cause != Cause::Idle, cause == Cause::Preempted);
        let needed = async {
            tokio::select! {
                () = signal.any(if preempted { &[Flag::Stop] } else { &[Flag::Woken, Flag::Stop] }) => {}
                () = machine.clock.sleep_until(fire) => {}
            }
        };
        let mut needed = std::pin::pin!(needed);
        let _turn = tokio::select! {
            turn = machine.saves.acquire() => turn,
            () = &mut needed => return Ok(swapper),
        };

        self.tell_gateway(true);
        let (began, may_rewrite) = (Instant::now(), self.running.schedule().may_rewrite(machine.clock.now()));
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
        self.running.schedule().rewrote(machine.clock.now(), rewritten);
        match saved {
            Ok(swap) => {
                self.grant = None;
                self.running.schedule().swapped_out(swap);
                self.running.swapped_bytes.store(swap.bytes, Relaxed);
                self.operator.counters.swap_outs.fetch_add(1, Relaxed);
                self.moved(
                    Some(Swapped { since: machine.clock.now(), bytes: resident }),
                    Residency::Asleep { evicted },
                );
                // A name and what is learned always fit.
                let _ = machine.store.remember(self.operator.key(), &self.running.learned());
                machine.governor.freed();
                machine.trimmer.after_free();
            }
            Err(refusal) => self.refused(refusal, began.elapsed()),
        }
        Ok(swapper)
    }

    /// A swap-out that `took` so long has left the guest in memory.
    fn refused(&mut self, refusal: Refusal, took: Duration) {
        self.tell_gateway(false);
        let now = self.machine.clock.now();
        let (cause, retry_after) = match refusal {
            Refusal::Interrupted => return self.running.schedule().swap_interrupted(now, took),
            Refusal::Wear => {
                let timer = self.running.alarm.lock().as_ref().map(|alarm| format!(", until {alarm}"));
                (format!("{}{}", SaveError::Wear, timer.unwrap_or_default()), None)
            }
            Refusal::Failed { cause, retry_after } => {
                self.operator.counters.swap_failures.fetch_add(1, Relaxed);
                if !matches!(*self.running.residency.lock(), Residency::Stuck(_)) {
                    tracing::warn!("{}: it stays in memory: {cause}", self.operator.key());
                }
                self.failed_until = now + retry_after.unwrap_or(FAILURE_PAUSE);
                (cause, retry_after)
            }
        };
        self.running.schedule().swap_failed(now, retry_after);
        *self.running.residency.lock() = Residency::Stuck(cause.into());
    }

    /// The end of a watch can wait for a guest that will wake for its housekeeping anyway.
    fn tell_gateway(&self, asleep: bool) {
        let wakes_anyway = self.running.schedule().has_housekeeping(self.machine.clock.now());
        self.running.gateway.hold_timeouts(asleep && wakes_anyway);
        self.running.gateway.set_asleep(asleep);
    }

    pub(super) async fn swap_in(
        &mut self,
        mut swapper: Box<Swapper>,
        wake: Option<Wake>,
        bytes: u64,
    ) -> Result<Box<Swapper>, Exit> {
        // A restore cannot be stopped halfway, so a paged guest is given only a modest part in advance.
        let likely = wake.and_then(|wake| swapper.guest.likely_bytes(wake));
        let advance = likely.filter(|&likely| self.machine.governor.is_modest(likely));
        let bytes = if swapper.guest.is_paged() { advance.unwrap_or(0) + GROWTH } else { bytes };
        let growth = EVENT_COPIES * self.running.gateway.incoming_bytes().min(MOST_EVENT_BYTES);
        let (priority, bytes) = (self.priority(), bytes + growth);
        let grant = tokio::select! {
            biased;
            grant = self.machine.governor.admit(Request { entry: Entry::Wake, priority, bytes }) => grant,
            () = self.running.signal.any(&[Flag::Stop]) => return Err(Exit::Stopped),
        };
        // A grant is given in the end even if nothing could be freed.
        let (began, has_room) = (Instant::now(), advance.is_some() && self.machine.governor.check_room(bytes));
        let restore = tokio::task::spawn_blocking(move || swapper.restore(wake, has_room).map(|()| swapper));
        let swapper = restore.await.map_err(Failure::internal)??;

        self.grant = (growth >= GROWTH).then_some(grant);
        self.running.schedule().restored(self.machine.clock.now(), began.elapsed());
        self.admitted = self.running.meter.memory_bytes();
        self.running.swapped_bytes.store(0, Relaxed);
        self.operator.counters.swap_ins.fetch_add(1, Relaxed);
        self.moved(None, Residency::Blocked);
        self.tell_gateway(false);
        Ok(swapper)
    }

    fn moved(&mut self, swapped: Option<Swapped>, residency: Residency) {
        self.swapped = swapped;
        *self.running.residency.lock() = residency;
        *self.operator.phase.lock() = if swapped.is_some() { Phase::Swapped } else { Phase::Running };
    }
}
