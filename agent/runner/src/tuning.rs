//! The parts of a spec that can change under a running guest.

use hibernal_api::{Failure, IdlePolicy, WasmOperatorSpec};
use hibernal_scheduler::{Policy, Priority, Settings};

/// The smallest CPU limit, as for a Pod.
const MIN_CPU: f64 = 0.001;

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
