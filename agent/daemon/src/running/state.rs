//! What others may see and ask of a running guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hibernal_api::manage::InstanceStatus;
use hibernal_sandbox::Meter;
use hibernal_scheduler::{Candidate, Policy, Schedule, Time};
use parking_lot::Mutex;

use super::signal::{Flag, Signal};
use crate::launch::Tuning;

/// Why a guest is where it is.
#[derive(Clone)]
pub(super) enum Whereabouts {
    /// In memory, and using its time slices.
    Busy,
    /// In memory, and waiting.
    Blocked,
    /// In memory, because the store refused it.
    Stuck(Arc<str>),
    Asleep {
        evicted: bool,
    },
}

pub struct Running {
    pub(super) schedule: Arc<Mutex<Schedule>>,
    pub(super) signal: Arc<Signal>,
    pub(super) meter: Meter,
    /// The limit, in cores.
    pub(super) cpu: Mutex<Option<f64>>,
    pub(super) whereabouts: Mutex<Whereabouts>,
    /// The size of its dirty pages while they are out.
    pub(super) swapped_bytes: AtomicU64,
}

impl Running {
    pub(super) fn new(schedule: Arc<Mutex<Schedule>>, meter: Meter, cpu: Option<f64>) -> Self {
        let whereabouts = Mutex::new(Whereabouts::Busy);
        Self { schedule, signal: Arc::default(), meter, cpu: Mutex::new(cpu), whereabouts, swapped_bytes: 0.into() }
    }

    pub(super) fn tune(&self, tuning: Tuning) {
        self.schedule.lock().configure(tuning.settings);
        *self.cpu.lock() = tuning.cpu;
        self.signal.nudge();
    }

    /// The guest gets no further time slice.
    pub fn stop(&self) {
        self.signal.raise(Flag::Stop);
    }

    /// Asks for a swap-out now, whatever the plan was.
    pub fn evict(&self) {
        self.signal.raise(Flag::Evict);
    }

    /// What evicting the guest would free, if it can be evicted.
    pub fn candidate(&self, now: Time) -> Option<Candidate> {
        if matches!(*self.whereabouts.lock(), Whereabouts::Busy | Whereabouts::Asleep { .. }) {
            return None;
        }
        let bytes = self.meter.resident_bytes();
        self.schedule.lock().candidate(now, bytes)
    }

    /// What the scheduler has learned about the guest.
    pub fn learned(&self) -> Vec<u8> {
        self.schedule.lock().learned()
    }

    pub fn describe(&self, now: Time, status: &mut InstanceStatus) {
        let schedule = self.schedule.lock().clone();
        let plan = schedule.plan(now);
        status.reason = match (self.whereabouts.lock().clone(), plan.swap_out) {
            (Whereabouts::Asleep { evicted: false }, _) => "it is idle".into(),
            (Whereabouts::Asleep { evicted: true }, _) => "it was evicted because memory was short".into(),
            (Whereabouts::Busy, _) => "it is computing".into(),
            _ if schedule.settings().policy == Policy::Never => "its idle policy is Never".into(),
            (Whereabouts::Stuck(cause), _) => format!("it cannot be swapped out: {cause}"),
            (Whereabouts::Blocked, Some(at)) => format!("it swaps out in {:.1?} unless there is work", at - now),
            (Whereabouts::Blocked, None) => "its next timer is too near for swapping to pay".into(),
        };
        let wake = plan.restore.into_iter().chain(plan.fire).min();
        status.next_wake_millis = wake.map(|at| (at - now).as_millis() as u64);
        status.resident_bytes = self.meter.resident_bytes();
        status.swapped_bytes = self.swapped_bytes.load(Relaxed);
    }
}
