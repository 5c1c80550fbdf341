//! The daemon's record of one `WasmOperator`, which lasts across the guest's restarts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures::future::BoxFuture;
use hibernal_api::manage::InstanceStatus;
use hibernal_api::{OperatorId, RELOADED_AT, RESTARTED_AT, WasmOperator, WasmOperatorSpec, WasmOperatorStatus};
use hibernal_gateway::Identity;
use hibernal_ingress::{Exposure, Owner};
use hibernal_swap::Account;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::log::Log;
use crate::running::Running;
use crate::status::Report;
use crate::traffic::Source;

/// An operator's life.
///
/// ```text
/// Starting -> Running <-> Swapped
///    ^  |        | it ended
///    |  +--> BackingOff            Any phase -> Stopped on suspend, and -> Starting on a change
///    +-----------+
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the diagram says it")]
pub enum Phase {
    Starting,
    Running,
    Swapped,
    BackingOff,
    Stopped,
}

/// The parts of a resource that decide what runs.
pub struct Desired {
    /// That of the spec.
    pub generation: Option<i64>,
    /// The spec.
    pub spec: WasmOperatorSpec,
    /// Kept only if the environment or a volume may refer to them.
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) restarted_at: Option<String>,
    pub(crate) reloaded_at: Option<String>,
    /// Why the spec could not be read in full.
    pub(crate) invalid: Option<String>,
}

impl Desired {
    /// Drops the rest of the resource.
    pub fn of(resource: WasmOperator) -> Self {
        let WasmOperator { metadata, spec, invalid, .. } = resource;
        let referred = spec.env.iter().any(|var| var.value_from.as_ref().is_some_and(|from| from.field_ref.is_some()))
            || spec.volumes.iter().any(|volume| volume.downward_api.is_some() || volume.projected.is_some());
        let annotation = |key| metadata.annotations.as_ref().and_then(|all| all.get(key).cloned());
        Self {
            generation: metadata.generation,
            restarted_at: annotation(RESTARTED_AT),
            reloaded_at: annotation(RELOADED_AT),
            labels: metadata.labels.filter(|_| referred).unwrap_or_default(),
            annotations: metadata.annotations.filter(|_| referred).unwrap_or_default(),
            spec,
            invalid,
        }
    }

    /// Whether this asks for anything that `other` did not.
    pub fn differs_from(&self, other: &Self) -> bool {
        (self.generation, &self.labels, &self.annotations) != (other.generation, &other.labels, &other.annotations)
            || self.restarts(other)
    }

    fn restarts(&self, other: &Self) -> bool {
        (&self.restarted_at, &self.reloaded_at) != (&other.restarted_at, &other.reloaded_at)
    }

    /// Whether a guest that was started for `other` can go on. Its tuning and its selector change in place.
    pub fn continues(&self, other: &Self) -> bool {
        let mut adjusted = other.spec.clone();
        adjusted.priority = self.spec.priority;
        adjusted.node_selector = self.spec.node_selector.clone();
        adjusted.idle = self.spec.idle.clone();
        adjusted.resources.limits.cpu = self.spec.resources.limits.cpu.clone();
        adjusted == self.spec && !self.restarts(other) && self.invalid.is_none()
    }
}

/// Totals since the daemon first saw the operator.
#[derive(Default)]
#[allow(missing_docs, reason = "the metrics' help says it")]
pub struct Counters {
    pub swap_ins: AtomicU64,
    pub swap_outs: AtomicU64,
    pub swap_failures: AtomicU64,
    pub cpu_nanos: AtomicU64,
    pub egress_denials: AtomicU64,
    pub refused_connections: AtomicU64,
}

/// An operator that this node runs.
pub struct Operator {
    /// Which one it is.
    pub id: OperatorId,
    /// `None` once the resource is gone, or this node no longer runs it.
    pub(crate) desired: watch::Sender<Option<Arc<Desired>>>,
    pub(crate) phase: Mutex<Phase>,
    /// The guest, while there is one.
    pub(crate) running: Mutex<Option<Arc<Running>>>,
    pub(crate) report: Mutex<Report>,
    /// Its totals.
    pub counters: Counters,
    /// What its guests have spent of the flash write budget.
    pub(crate) account: Account,
    /// Its guests' output.
    pub log: Log,
}

impl Operator {
    pub(crate) fn new(id: OperatorId, status: WasmOperatorStatus, desired: Arc<Desired>) -> Self {
        Self {
            log: Log::new(id.to_string()),
            id,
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
    pub(crate) fn identity(&self, desired: &Desired) -> Identity {
        Identity { namespace: self.id.namespace.clone(), service_account: desired.spec.service_account().into() }
    }

    /// How often it has ended by itself.
    pub fn restarts(&self) -> u32 {
        self.report.lock().summary().1
    }

    /// Whether its status says that it is Ready.
    pub fn is_ready(&self) -> bool {
        self.report.lock().status.ready().is_some_and(|ready| ready.status == "True")
    }

    /// Where it is in its life.
    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    /// The watch events that are held for its guest, in bytes.
    pub fn buffered_bytes(&self) -> u64 {
        self.running().map_or(0, |running| running.gateway.buffered_bytes())
    }

    pub(crate) fn running(&self) -> Option<Arc<Running>> {
        self.running.lock().clone()
    }

    /// The live state. Asking does not wake the guest.
    pub fn snapshot(&self) -> InstanceStatus {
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
            running.describe(running.traffic.clock.now(), &mut status);
        }
        status
    }
}

impl Owner for Operator {
    fn id(&self) -> &OperatorId {
        &self.id
    }

    fn drops<'a>(&'a self, exposure: &'a Exposure) -> BoxFuture<'a, ()> {
        let wants = |Desired { spec, .. }: &_| {
            !spec.suspend && Exposure::of(&self.id.name, spec).is_ok_and(|it| it.as_ref() == Some(exposure))
        };
        Box::pin(async move {
            drop(self.desired.subscribe().wait_for(|desired| !desired.as_deref().is_some_and(wants)).await)
        })
    }

    fn worked(&self, port: u16) {
        self.running().inspect(|running| running.traffic.work(Source::Inbound(port)));
    }

    fn refused(&self) {
        self.counters.refused_connections.fetch_add(1, Relaxed);
    }

    fn has_slept_since(&self, asked: Instant, answered: Instant) -> bool {
        self.running().is_some_and(|running| running.has_slept_since(asked, answered))
    }
}
