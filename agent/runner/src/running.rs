//! What others may see and ask of a running guest.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hibernal_api::manage::InstanceStatus;
use hibernal_gateway::Gateway;
use hibernal_sandbox::Meter;
use hibernal_scheduler::{Candidate, Policy, Schedule, Settings, Time};
use parking_lot::{Mutex, MutexGuard};

use crate::signal::{Flag, Signal};
use crate::timers::{Alarm, OwnRuns};
use crate::traffic::{Source, Traffic};
use crate::tuning::Tuning;

/// How long a guest takes to tidy up after a reply.
const AFTERMATH: Duration = Duration::from_millis(500);

/// Why a guest is where it is.
#[derive(Clone)]
pub enum Residency {
    /// In memory, and using its time slices.
    Busy,
    /// In memory, and waiting.
    Blocked,
    /// In memory, because the store refused it.
    Stuck(Arc<str>),
    /// In memory, and kept from running until its Lease has been renewed.
    Held,
    /// In memory, and kept from growing until there is room. It may be able to leave and so make room itself.
    AwaitingMemory {
        can_leave: bool,
    },
    Asleep {
        evicted: bool,
    },
}

pub struct Running {
    pub traffic: Arc<Traffic>,
    pub gateway: Gateway,
    /// The first timer that it will not sleep through.
    pub alarm: Mutex<Option<Alarm>>,
    pub own_runs: Mutex<OwnRuns>,
    pub signal: Arc<Signal>,
    pub meter: Meter,
    /// The limit, in cores.
    pub cpu: Mutex<Option<f64>>,
    pub residency: Mutex<Residency>,
    /// The size of its dirty pages while they are out.
    pub swapped_bytes: AtomicU64,
}

impl Running {
    pub fn new(traffic: Arc<Traffic>, gateway: Gateway, meter: Meter, cpu: Option<f64>) -> Self {
        Self {
            traffic,
            gateway,
            alarm: Mutex::default(),
            own_runs: Mutex::new(OwnRuns::NONE),
            signal: Arc::default(),
            meter,
            cpu: Mutex::new(cpu),
            residency: Mutex::new(Residency::Busy),
            swapped_bytes: 0.into(),
        }
    }

    pub fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.traffic.schedule.lock()
    }

    /// Whether the guest is asleep, and has done nothing since a request but answer it, and its libraries' upkeep.
    pub fn has_slept_since(&self, asked: Instant, answered: Instant) -> bool {
        let (asked, answered) = (self.traffic.clock.time(asked), self.traffic.clock.time(answered));
        let worked = self.schedule().last_work();
        let ran = self.own_runs.lock().last;
        matches!(*self.residency.lock(), Residency::Asleep { .. }) && worked < asked && ran <= answered + AFTERMATH
    }

    pub fn tune(&self, tuning: Tuning) {
        self.schedule().configure(tuning.settings);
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
        let residency = self.residency.lock().clone();
        match residency {
            Residency::Blocked | Residency::Stuck(_) => {
                let bytes = self.meter.memory_bytes();
                self.schedule().candidate(now, bytes)
            }
            Residency::AwaitingMemory { can_leave: true } => {
                let Settings { priority, policy, .. } = self.schedule().settings();
                (policy != Policy::Never).then(|| Candidate {
                    priority,
                    needed_in: Duration::ZERO,
                    bytes: self.meter.memory_bytes(),
                })
            }
            _ => None,
        }
    }

    /// What the scheduler has learned about the guest.
    pub fn learned(&self) -> Vec<u8> {
        self.schedule().learned()
    }

    pub fn describe(&self, now: Time, status: &mut InstanceStatus) {
        let schedule = self.schedule().clone();
        let plan = schedule.plan(now);
        let alarm = self.alarm.lock().clone();
        let timer = alarm.as_ref().map(|alarm| format!(": {alarm}")).unwrap_or_default();
        let traffic = self.traffic.latest().map(|(source, at)| match source {
            Source::Api => (self.gateway.last_traffic(), at),
            Source::Inbound(port) => (format!("a connection to its port {port}"), at),
            Source::Outbound => ("a lookup or connection of its own".into(), at),
        });
        let latest = traffic.as_ref().map(|(what, _)| format!("; the latest was {what}")).unwrap_or_default();
        status.reason = match (self.residency.lock().clone(), plan.swap_out) {
            (Residency::Asleep { evicted: false }, _) => "it is idle".into(),
            (Residency::Asleep { evicted: true }, _) => "it was evicted because memory was short".into(),
            (Residency::Held, _) => "it waits for its leader election's Lease to be renewed".into(),
            (Residency::AwaitingMemory { .. }, _) => "it waits for memory".into(),
            (Residency::Busy, _) => "it is computing".into(),
            _ if schedule.settings().policy == Policy::Never => "its idle policy is Never".into(),
            (Residency::Stuck(cause), _) => format!("it cannot be swapped out: {cause}"),
            (Residency::Blocked, Some(at)) => {
                format!("it swaps out in {:.1?} unless there is work{latest}", at - now)
            }
            (Residency::Blocked, None) => format!("its next timer is too near for swapping to pay{timer}"),
        };
        status.next_timer = alarm.map(|alarm| format!("in {:.1?}, {alarm}", alarm.at - now));
        status.last_traffic = traffic.map(|(what, at)| format!("{:.1?} ago, {what}", now - at));
        let wake = plan.restore.into_iter().chain(plan.fire).min();
        status.next_wake_millis = wake.map(|at| (at - now).as_millis() as u64);
        status.resident_bytes = self.meter.resident_bytes();
        status.swapped_bytes = self.swapped_bytes.load(Relaxed);
    }
}
