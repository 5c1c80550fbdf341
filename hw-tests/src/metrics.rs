//! One reading of a host's Prometheus metrics.

use anyhow::{Context, Result};

use crate::Operator;

/// The text that `/metrics` served.
#[derive(Clone, Debug)]
pub struct Metrics(pub String);

impl Metrics {
    /// The first sample of `metric` that has all of `labels`.
    pub fn value(&self, metric: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let wanted: Vec<String> = labels.iter().map(|(label, value)| format!("{label}=\"{value}\"")).collect();
        self.samples(metric)
            .find(|(found, _)| wanted.iter().all(|label| found.split(',').any(|other| other == label)))
            .map(|(_, value)| value)
    }

    /// The sum of every sample of `metric`.
    pub fn sum(&self, metric: &str) -> f64 {
        self.samples(metric).map(|(_, value)| value).sum()
    }

    /// An operator's sample of `metric`.
    pub fn of(&self, metric: &str, operator: &Operator) -> Result<f64> {
        let Operator { namespace, name, .. } = operator;
        self.value(metric, &[("namespace", namespace), ("name", name)])
            .with_context(|| format!("there is no {metric} for {namespace}/{name}"))
    }

    /// Whether the operator is in memory.
    pub fn resident(&self, operator: &Operator) -> Result<bool> {
        Ok(self.of("hibernal_operator_resident", operator)? == 1.0)
    }

    /// How often the operator was restored.
    pub fn swap_ins(&self, operator: &Operator) -> Result<u64> {
        Ok(self.of("hibernal_swap_ins_total", operator)? as u64)
    }

    /// How often the operator was swapped out.
    pub fn swap_outs(&self, operator: &Operator) -> Result<u64> {
        Ok(self.of("hibernal_swap_outs_total", operator)? as u64)
    }

    fn samples(&self, metric: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(metric)?.rsplit_once(' ')?;
            let labels = if labels.is_empty() { labels } else { labels.strip_prefix('{')?.strip_suffix('}')? };
            Some((labels, value.parse().ok()?))
        })
    }
}
