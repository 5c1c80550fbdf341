//! The operators that this node runs.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;

use hibernal_api::{Failure, OperatorId, WasmOperatorStatus};
use hibernal_gateway::Upstream;
use hibernal_ingress::Ingress;
use hibernal_modules::Modules;
use hibernal_sandbox::Runtime;
use hibernal_swap::Store;
use ipnet::IpNet;
use parking_lot::RwLock;
use tokio::runtime::Handle;

use crate::api_server::ApiServer;
use crate::code::compiler::Compiler;
use crate::code::{BeforeLookup, Programs, Sources};
use crate::instance::Starter;
use crate::launch::Launcher;
use crate::machine::Machine;
use crate::operator::{Desired, Operator, Phase};
use crate::reports::Reports;
use crate::saved_logs::SavedLogs;
use crate::supervisor::{Services, supervise};
use crate::{governor, trim};

/// What a [`Runner`] is made from. The settings are named as the daemon's flags are.
#[allow(missing_docs, reason = "the types and the flags say it")]
pub struct Setup {
    pub node_name: String,
    /// The daemon's own credentials.
    pub config: kube::Config,
    pub client: kube::Client,
    pub upstream: Upstream,
    pub sandbox: Arc<Runtime>,
    pub store: Store,
    pub modules: Modules,
    pub before_lookup: BeforeLookup,
    pub ingress: Arc<Ingress>,
    /// Runs the guests. All else runs on the current runtime.
    pub guests: Handle,
    /// Absolute paths.
    pub module_dirs: Vec<PathBuf>,
    pub code_dir: Option<PathBuf>,
    /// Where operators' last lines are saved.
    pub log_dir: PathBuf,
    pub compile_memory: Option<NonZeroU64>,
    pub memory_budget: Option<u64>,
    pub allow_destination: Arc<[IpNet]>,
}

/// Gives each operator a supervisor.
pub struct Runner {
    services: Arc<Services>,
    machine: Arc<Machine>,
    /// By `namespace/name`.
    operators: RwLock<BTreeMap<String, Arc<Operator>>>,
}

impl Runner {
    /// A runner with no operators, and the task that writes their status.
    pub fn new(setup: Setup) -> (Arc<Self>, impl Future<Output = ()>) {
        let Setup { upstream, store, modules, before_lookup, ingress, guests, module_dirs, .. } = setup;
        let api = Arc::new(ApiServer::new(setup.config, setup.client, setup.node_name));
        let programs = Programs::new(setup.sandbox, Compiler::new(setup.compile_memory), store.clone(), setup.code_dir);
        let sources = Sources { module_dirs, modules, before_lookup };
        let launcher = Launcher { api: api.clone(), changes: Arc::default(), sources, programs, ingress };
        let (machine, (reports, writing)) =
            (Arc::new(Machine::new(store, setup.memory_budget)), Reports::new(api.clone()));
        let (exceptions, control) = (setup.allow_destination, Handle::current());
        let starter = Starter { api, upstream, machine: machine.clone(), exceptions, control, guests };
        let services = Arc::new(Services { launcher, starter, reports, logs: SavedLogs::new(setup.log_dir) });
        (Arc::new(Self { services, machine, operators: RwLock::default() }), writing)
    }

    /// Evicts and admits guests, for ever.
    pub async fn govern_memory(self: Arc<Self>) {
        let resident = |operator: &Arc<Operator>| operator.running().filter(|_| operator.phase() == Phase::Running);
        governor::run(&self.machine.governor, || self.operators().iter().filter_map(resident).collect()).await;
    }

    /// Tells operators of changes to the ConfigMaps and Secrets that they have mounted, for ever.
    pub async fn watch_mounted_objects(self: Arc<Self>) {
        let Launcher { api, changes, .. } = &self.services.launcher;
        changes.run(&api.client).await;
    }

    /// Gives the daemon's own unused memory back, for ever.
    pub async fn trim_memory(self: Arc<Self>) {
        let is_awake = |operator: &Arc<Operator>| matches!(operator.phase(), Phase::Starting | Phase::Running);
        trim::run(&self.machine.trimmer, || !self.operators().iter().any(is_awake)).await;
    }

    /// Saves the last lines of operators that crash, for ever.
    pub async fn save_logs_of_crashes(self: Arc<Self>) {
        self.services.logs.run().await;
    }

    /// All of them, in the order of their keys.
    pub fn operators(&self) -> Vec<Arc<Operator>> {
        self.operators.read().values().cloned().collect()
    }

    /// The one with the key `namespace/name`.
    pub fn operator(&self, key: &str) -> Option<Arc<Operator>> {
        self.operators.read().get(key).cloned()
    }

    /// Starts an operator whose `status` holds this node's claim, or tells one that runs of its new spec.
    pub fn run(&self, id: OperatorId, status: WasmOperatorStatus, new: Arc<Desired>) {
        if let Some(operator) = self.operator(&id.to_string()) {
            operator.desired.send_if_modified(|old| old.replace(new.clone()).is_none_or(|old| new.differs_from(&old)));
        } else {
            let operator = Arc::new(Operator::new(id, status, new));
            self.operators.write().insert(operator.key().into(), operator.clone());
            tokio::spawn(supervise(self.services.clone(), operator));
        }
    }

    /// Stops an operator if it runs here, and logs `why`.
    pub fn stop(&self, key: &str, why: &str) {
        let Some(operator) = self.operators.write().remove(key) else { return };
        operator.desired.send_replace(None);
        // At once, so that it cannot overlap its successor.
        operator.running().inspect(|running| running.stop());
        tracing::info!("{key}: {why}");
    }

    /// Stops an operator that was deleted, and drops what was learned about it.
    pub fn delete(&self, key: &str) {
        self.operator(key).inspect(|operator| self.services.logs.forget(operator));
        self.stop(key, "deleted");
        self.machine.store.forget(key);
    }

    /// Tidies up after a list of all operators. What was learned about one that no longer `exists` is dropped.
    pub fn listed(&self, exists: impl Fn(&str) -> bool) {
        let Machine { store, trimmer, .. } = &*self.machine;
        store.keys().iter().filter(|key| !exists(key)).for_each(|key| store.forget(key));
        self.services.launcher.changes.restart();
        trimmer.after_work();
        trimmer.after_free();
    }

    /// Gets and compiles the module of an operator that runs elsewhere.
    pub async fn precompile(&self, id: &OperatorId, desired: &Desired) -> Result<(), Failure> {
        let Launcher { sources, programs, .. } = &self.services.launcher;
        programs.precompile(&sources.resolve(id, desired).await?).await
    }

    /// Writes the operators' last lines, and what the scheduler has learned. It waits for the disk.
    pub fn save(&self) {
        self.services.logs.save_all(&self.operators());
        for operator in self.operators() {
            operator.running().map(|guest| self.machine.store.remember(operator.key(), &guest.learned()));
        }
        self.machine.store.flush();
    }
}
