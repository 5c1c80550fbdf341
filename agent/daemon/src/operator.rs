//! The daemon's record of one `WasmOperator`, which lasts across the guest's restarts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hibernal_api::manage::InstanceStatus;
use hibernal_api::{RESTARTED_AT, WasmOperator, WasmOperatorSpec, WasmOperatorStatus};
use hibernal_gateway::Identity;
use hibernal_scheduler::Time;
use hibernal_swap::Account;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::log::Log;
use crate::report::Report;
use crate::running::Running;
use crate::source::Wanter;

/// An operator's life.
///
/// ```text
/// Starting -> Running <-> Swapped
///    ^  |        | it ended
///    |  +--> BackingOff            Any phase -> Stopped on suspend, and -> Starting on a change
///    +-----------+
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Running,
    Swapped,
    BackingOff,
    Stopped,
}

/// The parts of a resource that decide what runs.
pub struct Desired {
    pub generation: Option<i64>,
    pub spec: WasmOperatorSpec,
    /// Kept only if the environment or a volume may refer to them.
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub restarted_at: Option<String>,
}

impl Desired {
    pub fn of(resource: WasmOperator) -> Self {
        let WasmOperator { metadata, spec, .. } = resource;
        let referred = spec.env.iter().any(|var| var.value_from.as_ref().is_some_and(|from| from.field_ref.is_some()))
            || spec.volumes.iter().any(|volume| volume.downward_api.is_some() || volume.projected.is_some());
        Self {
            generation: metadata.generation,
            restarted_at: metadata.annotations.as_ref().and_then(|all| all.get(RESTARTED_AT).cloned()),
            labels: metadata.labels.filter(|_| referred).unwrap_or_default(),
            annotations: metadata.annotations.filter(|_| referred).unwrap_or_default(),
            spec,
        }
    }

    /// Whether this asks for anything that `other` did not.
    pub fn differs_from(&self, other: &Self) -> bool {
        (self.generation, &self.restarted_at, &self.labels, &self.annotations)
            != (other.generation, &other.restarted_at, &other.labels, &other.annotations)
    }

    /// Whether a guest that was started for `other` can go on. Its tuning and its selector change in place.
    pub fn continues(&self, other: &Self) -> bool {
        let mut adjusted = other.spec.clone();
        adjusted.priority = self.spec.priority;
        adjusted.node_selector = self.spec.node_selector.clone();
        adjusted.idle = self.spec.idle.clone();
        adjusted.resources.limits.cpu = self.spec.resources.limits.cpu.clone();
        adjusted == self.spec && self.restarted_at == other.restarted_at
    }
}

/// Totals since the daemon first saw the operator.
#[derive(Default)]
pub struct Counters {
    pub swap_ins: AtomicU64,
    pub swap_outs: AtomicU64,
    pub swap_failures: AtomicU64,
    pub cpu_nanos: AtomicU64,
    pub egress_denials: AtomicU64,
    pub refused_connections: AtomicU64,
}

pub struct Operator {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// `None` once the resource is gone, or this node no longer runs it.
    pub desired: watch::Sender<Option<Arc<Desired>>>,
    pub phase: Mutex<Phase>,
    /// The guest, while there is one.
    pub running: Mutex<Option<Arc<Running>>>,
    pub report: Mutex<Report>,
    pub counters: Counters,
    /// What its guests have spent of the flash write budget.
    pub account: Account,
    pub log: Log,
}

impl Operator {
    pub fn new(
        namespace: String,
        name: String,
        uid: String,
        status: WasmOperatorStatus,
        desired: Arc<Desired>,
    ) -> Self {
        Self {
            log: Log::new(format!("{namespace}/{name}")),
            namespace,
            name,
            uid,
            report: Mutex::new(Report::new(status)),
            desired: watch::Sender::new(Some(desired)),
            phase: Mutex::new(Phase::Starting),
            running: Mutex::default(),
            counters: Counters::default(),
            account: Account::default(),
        }
    }

    /// `namespace/name`.
    pub fn key(&self) -> &str {
        self.log.label()
    }

    /// Whom it acts as under `desired`.
    pub fn identity(&self, desired: &Desired) -> Identity {
        Identity { namespace: self.namespace.clone(), service_account: desired.spec.service_account().into() }
    }

    pub fn as_wanter(&self) -> Wanter<'_> {
        Wanter { namespace: &self.namespace, name: &self.name, uid: &self.uid }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    pub fn running(&self) -> Option<Arc<Running>> {
        self.running.lock().clone()
    }

    /// The live state. Asking does not wake the guest.
    pub fn snapshot(&self, now: Time) -> InstanceStatus {
        let (message, restarts) = self.report.lock().summary();
        let mut status = InstanceStatus {
            phase: format!("{:?}", self.phase()),
            reason: message,
            cpu_micros: self.counters.cpu_nanos.load(Relaxed) / 1000,
            swap_ins: self.counters.swap_ins.load(Relaxed),
            swap_outs: self.counters.swap_outs.load(Relaxed),
            restarts,
            ..InstanceStatus::default()
        };
        if let Some(running) = self.running() {
            running.describe(now, &mut status);
        }
        status
    }
}

/// The operators that this node runs, by `namespace/name`.
#[derive(Default)]
pub struct Registry(RwLock<BTreeMap<String, Arc<Operator>>>);

impl Registry {
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<Operator>> {
        self.by_key(&format!("{namespace}/{name}"))
    }

    pub fn by_key(&self, key: &str) -> Option<Arc<Operator>> {
        self.0.read().get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Operator>> {
        self.0.read().values().cloned().collect()
    }

    pub fn insert(&self, operator: Arc<Operator>) {
        self.0.write().insert(operator.key().into(), operator);
    }

    pub fn remove(&self, operator: &Operator) {
        self.0.write().remove(operator.key());
    }
}
