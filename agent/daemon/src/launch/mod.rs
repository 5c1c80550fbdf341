//! Gathers everything that a spec refers to, before a guest is started.

mod env;
mod objects;
mod volumes;

use std::sync::Arc;

use hibernal_api::{IdlePolicy, WasmOperatorSpec};
use hibernal_sandbox::{Files, ModuleDigest, Program};
use hibernal_scheduler::{Policy, Priority, Settings};

use crate::failure::Failure;
use crate::host::Host;
use crate::network::Plan;
use crate::operator::{Desired, Operator};
use crate::programs::Claim;
use objects::Objects;
pub use objects::check_name;
pub use volumes::follow;

/// The smallest CPU limit, as for a Pod.
const MIN_CPU: f64 = 0.001;

/// The parts of a spec that can change under a running guest.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub settings: Settings,
    /// In cores.
    pub cpu: Option<f64>,
}

impl Tuning {
    pub fn of(spec: &WasmOperatorSpec) -> Result<Self, Failure> {
        let invalid = |field| move |error| Failure::invalid_spec(format!("spec.{field}: {error}"));
        let policy = match spec.idle.policy {
            IdlePolicy::Predictive => Policy::Predictive,
            IdlePolicy::Fixed => Policy::Fixed { after: spec.idle.after.value().map_err(invalid("idle.after"))? },
            IdlePolicy::Never => Policy::Never,
        };
        let priority = match spec.priority {
            hibernal_api::Priority::LatencyCritical => Priority::LatencyCritical,
            hibernal_api::Priority::Normal => Priority::Normal,
            hibernal_api::Priority::BestEffort => Priority::BestEffort,
        };
        let max_timer_slack = spec.idle.max_timer_slack.value().map_err(invalid("idle.maxTimerSlack"))?;
        let cpu = spec.resources.limits.cpu_cores().map_err(invalid("resources.limits.cpu"))?;
        Ok(Self { settings: Settings { policy, priority, max_timer_slack }, cpu: cpu.map(|cores| cores.max(MIN_CPU)) })
    }
}

/// A guest that lacks only its gateway.
pub struct Prepared {
    pub desired: Arc<Desired>,
    pub tuning: Tuning,
    pub digest: ModuleDigest,
    pub program: Arc<Program>,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub files: Files,
    pub network: Plan,
    pub memory_limit: u64,
}

/// Leaves the operator's hold on its module in `claim`, and calls `compiling` if the module must be compiled.
pub async fn prepare(
    host: &Host,
    operator: &Operator,
    desired: &Arc<Desired>,
    claim: &mut Option<Arc<Claim>>,
    compiling: impl Fn(),
) -> Result<Prepared, Failure> {
    let spec = &desired.spec;
    let tuning = Tuning::of(spec)?;
    let memory_limit = spec.resources.limits.memory_bytes();
    let memory_limit =
        memory_limit.map_err(|error| Failure::invalid_spec(format!("spec.resources.limits.memory: {error}")))?;
    let scratch = spec.resources.limits.scratch_bytes();
    let scratch =
        scratch.map_err(|error| Failure::invalid_spec(format!("spec.resources.limits.ephemeral-storage: {error}")))?;
    let network = Plan::of(&operator.name, spec)?;
    check_name("spec.serviceAccountName", spec.service_account())?;
    spec.module.pull_secrets.iter().try_for_each(|secret| check_name("spec.module.pullSecrets", &secret.name))?;

    let module = host.sources.resolve(operator.as_wanter(), desired).await?;
    let program = host.programs.get(claim.insert(host.programs.claim(module.digest)), &module, compiling).await?;

    let _turn = host.lookups.acquire().await;
    let mut objects = Objects::new(host.setup.client.clone(), &operator.namespace);
    let fields = env::Fields { operator, desired, node: &host.setup.node_name, memory_limit, cpu: tuning.cpu };
    let (args, env) = env::resolve(&fields, network.variable(), &mut objects).await?;
    let files = Files::new(volumes::tree(spec, &mut objects).await?, scratch);
    let (desired, digest) = (desired.clone(), module.digest);
    Ok(Prepared { desired, tuning, digest, program, args, env, files, network, memory_limit })
}
