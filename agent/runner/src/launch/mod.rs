//! Gathers everything that a spec refers to, before a guest is started.

mod changes;
mod env;
mod fields;
mod in_cluster;
mod mounts;
mod objects;
mod sizes;
mod tokens;
mod volumes;

use std::sync::Arc;

pub use changes::Changes;
use fields::Fields;
use hibernal_api::Failure;
use hibernal_base::Digest;
use hibernal_ingress::{Exposure, Ingress, Ports};
use hibernal_net::Rule;
use hibernal_sandbox::{Files, Program};
use mounts::Mounts;
use objects::Objects;
use sizes::Sizes;

use crate::api_server::ApiServer;
use crate::code::{Claim, Programs, Sources};
use crate::egress;
use crate::operator::{Desired, Operator};
use crate::probe::Check;
use crate::tuning::Tuning;

/// A guest that lacks only its gateway.
pub struct Prepared {
    pub desired: Arc<Desired>,
    pub tuning: Tuning,
    pub digest: Digest,
    pub program: Arc<Program>,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub files: Files,
    /// What keeps the files up to date, if any can change.
    pub mounts: Option<Box<Mounts>>,
    pub rules: Box<[Rule]>,
    pub ports: Option<Arc<Ports>>,
    pub check: Option<Check>,
    pub memory_request: u64,
    pub memory_limit: u64,
}

/// The places from which a start's needs are met.
pub struct Launcher {
    pub api: Arc<ApiServer>,
    pub changes: Arc<Changes>,
    pub sources: Sources,
    pub programs: Programs,
    pub ingress: Arc<Ingress>,
}

impl Launcher {
    /// Leaves the operator's hold on its module in `claim`, and calls `compiling` if the module must be compiled.
    pub async fn prepare(
        &self,
        operator: &Arc<Operator>,
        desired: &Arc<Desired>,
        claim: &mut Option<Arc<Claim>>,
        compiling: impl Fn(),
    ) -> Result<Prepared, Failure> {
        let spec = &desired.spec;
        desired.invalid.as_ref().map_or(Ok(()), |cause| Err(Failure::invalid_spec(cause)))?;
        let tuning = Tuning::of(spec)?;
        let sizes = Sizes::of(spec)?;
        let scratch = mounts::scratch(spec, sizes.storage_limit)?;
        let check = spec.readiness_probe.as_deref().map(Check::new).transpose()?;
        let (rules, exposure) = (egress::rules(spec)?, Exposure::of(&operator.id.name, spec)?);
        Failure::check_name("spec.serviceAccountName", spec.service_account())?;
        spec.module
            .pull_secrets
            .iter()
            .try_for_each(|secret| Failure::check_name("spec.module.pullSecrets", &secret.name))?;

        let module = self.sources.resolve(&operator.id, desired).await?;
        let program = self.programs.get(claim.insert(self.programs.claim(module.digest)), &module, compiling).await?;

        let listen_variable = exposure.as_ref().map(Exposure::variable);
        let ports = match exposure {
            Some(exposure) => Some(self.ingress.open(operator.clone(), exposure).await?),
            None => None,
        };

        let _turn = self.api.lookups.acquire().await;
        let mut paths =
            spec.env.iter().filter_map(|var| Some(&var.value_from.as_ref()?.field_ref.as_ref()?.field_path));
        let node_address = match paths.any(|path| path.starts_with("status.hostIP")) {
            true => Some(self.ingress.address().await?),
            false => None,
        };
        let (node, cpu_limit) = (self.api.node.clone(), tuning.cpu);
        let fields =
            Fields { operator: operator.clone(), desired: desired.clone(), node, node_address, sizes, cpu_limit };
        let mut objects = Objects::new(self.api.client.clone(), &operator.id.namespace);
        let is_adapted = program.is_adapted();
        let defaults = is_adapted.then(|| in_cluster::pod_variables(&operator.id.name)).into_iter().flatten();
        let (args, env) = env::resolve(&fields, defaults, listen_variable, &mut objects).await?;
        let certificate = ports.as_ref().map(|ports| ports.certificate());
        let (api, changes) = (self.api.clone(), self.changes.clone());
        let mut mounts = Mounts { api, changes, fields, certificate, is_adapted, tokens: Default::default() };
        Ok(Prepared {
            desired: desired.clone(),
            tuning,
            digest: module.digest,
            args,
            env,
            files: Files::new(mounts.tree(&mut objects).await?, scratch),
            mounts: (!spec.volume_mounts.is_empty()).then(|| Box::new(mounts)),
            rules,
            ports,
            check,
            memory_request: sizes.memory_request,
            // Its limit was chosen for a container, where the program's own data does not count.
            memory_limit: sizes.memory_limit.saturating_add(if is_adapted { program.data_bytes() } else { 0 }),
            program,
        })
    }
}
