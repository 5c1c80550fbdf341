//! Gathers everything that a spec refers to, before a guest is started.

mod env;
mod fields;
mod in_cluster;
mod mounts;
mod objects;
mod sizes;
mod tokens;
mod volumes;

use std::sync::Arc;

use hibernal_api::{IdlePolicy, WasmOperatorSpec};
use hibernal_net::Rule;
use hibernal_sandbox::{Files, ModuleDigest, Program};
use hibernal_scheduler::{Policy, Priority, Settings};

use crate::failure::Failure;
use crate::host::Host;
use crate::network::{self, Door, Plan};
use crate::operator::{Desired, Operator};
use crate::programs::Claim;
use crate::running::Check;
use fields::Fields;
use mounts::Mounts;
use objects::Objects;
pub use objects::check_name;
use sizes::Sizes;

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
    /// What keeps the files up to date, if any can change.
    pub mounts: Option<Box<Mounts>>,
    pub rules: Box<[Rule]>,
    pub door: Option<Arc<Door>>,
    pub check: Option<Check>,
    pub memory_request: u64,
    pub memory_limit: u64,
}

/// Leaves the operator's hold on its module in `claim`, and calls `compiling` if the module must be compiled.
pub async fn prepare(
    host: &Arc<Host>,
    operator: &Arc<Operator>,
    desired: &Arc<Desired>,
    claim: &mut Option<Arc<Claim>>,
    compiling: impl Fn(),
) -> Result<Prepared, Failure> {
    let spec = &desired.spec;
    let tuning = Tuning::of(spec)?;
    let sizes = Sizes::of(spec)?;
    let scratch = mounts::scratch(spec, sizes.storage_limit)?;
    let check = spec.readiness_probe.as_deref().map(Check::new).transpose()?;
    let network = Plan::of(&operator.name, spec)?;
    check_name("spec.serviceAccountName", spec.service_account())?;
    spec.module.pull_secrets.iter().try_for_each(|secret| check_name("spec.module.pullSecrets", &secret.name))?;

    let module = host.sources.resolve(operator.as_wanter(), desired).await?;
    let program = host.programs.get(claim.insert(host.programs.claim(module.digest)), &module, compiling).await?;

    let listen_variable = network.variable();
    let door = match network.exposure {
        Some(exposure) => Some(Door::open(host, operator, exposure).await?),
        None => None,
    };

    let _turn = host.lookups.acquire().await;
    let mut paths = spec.env.iter().filter_map(|var| Some(&var.value_from.as_ref()?.field_ref.as_ref()?.field_path));
    let node_address = match paths.any(|path| path.starts_with("status.hostIP")) {
        true => Some(network::node_address(host).await?),
        false => None,
    };
    let (node, cpu_limit) = (host.setup.node_name.clone(), tuning.cpu);
    let fields = Fields { operator: operator.clone(), desired: desired.clone(), node, node_address, sizes, cpu_limit };
    let mut objects = Objects::new(host.setup.client.clone(), &operator.namespace);
    let is_adapted = program.is_adapted();
    let defaults = is_adapted.then(|| in_cluster::pod_variables(&operator.name)).into_iter().flatten();
    let (args, env) = env::resolve(&fields, defaults, listen_variable, &mut objects).await?;
    let certificate = door.as_ref().map(|door| door.certificates.files());
    let mut mounts = Mounts { host: host.clone(), fields, certificate, is_adapted, tokens: Default::default() };
    Ok(Prepared {
        desired: desired.clone(),
        tuning,
        digest: module.digest,
        args,
        env,
        files: Files::new(mounts.tree(&mut objects).await?, scratch),
        mounts: (!spec.volume_mounts.is_empty()).then(|| Box::new(mounts)),
        rules: network.rules,
        door,
        check,
        memory_request: sizes.memory_request,
        // Its limit was chosen for a container, where the program's own data does not count.
        memory_limit: sizes.memory_limit.saturating_add(if is_adapted { program.data_bytes() } else { 0 }),
        program,
    })
}
