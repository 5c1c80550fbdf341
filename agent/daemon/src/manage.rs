//! Gives the API behind the CLI the operators' state and logs.

use std::sync::{Arc, Weak};

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use hibernal_api::manage::InstanceStatus;
use hibernal_manage::{Instance, LogLine, Operators};
use hibernal_runner::{Log, Operator, Runner};

use crate::metrics::{self, Figures};
use crate::placement::Placements;

pub struct Instances {
    pub runner: Arc<Runner>,
    pub placements: Arc<Placements>,
    pub node: String,
    pub figures: Figures,
}

impl Operators for Instances {
    fn instances(&self, namespace: Option<&str>) -> Vec<Instance> {
        let wanted = |operator: &Arc<Operator>| namespace.is_none_or(|namespace| namespace == operator.id.namespace);
        let instance = |operator: Arc<Operator>| Instance {
            namespace: operator.id.namespace.clone(),
            name: operator.id.name.clone(),
            status: InstanceStatus { node: self.node.clone(), ..operator.snapshot() },
        };
        self.runner.operators().into_iter().filter(wanted).map(instance).collect()
    }

    fn metrics(&self) -> (&'static str, String) {
        (metrics::CONTENT_TYPE, self.figures.text())
    }

    fn node_of(&self, namespace: &str, name: &str) -> Option<String> {
        self.placements.node_of(&format!("{namespace}/{name}"))
    }

    fn log(
        &self,
        namespace: &str,
        name: &str,
        tail: Option<usize>,
        follow: bool,
    ) -> Option<BoxStream<'static, LogLine>> {
        let operator = self.runner.operator(&format!("{namespace}/{name}"))?;
        let grown = operator.log.subscribe();
        let (mut kept, next) = lines_from(&operator.log, 0);
        kept.drain(..kept.len().saturating_sub(tail.unwrap_or(usize::MAX)));

        // A reader does not keep a deleted operator alive, and one that stalls holds a single batch.
        let later = stream::unfold((Arc::downgrade(&operator), grown, next), async |(operator, mut grown, from)| {
            grown.changed().await.ok()?;
            let (mut lines, next) = lines_from(&Weak::upgrade(&operator)?.log, from);
            if let (lost @ 1.., Some(first)) = (next - from - lines.len() as u64, lines.first()) {
                let text = format!("(hibernald: {lost} lines came faster than they were read, and are lost)");
                lines.insert(0, LogLine { time: first.time, text });
            }
            Some((stream::iter(lines), (operator, grown, next)))
        });
        Some(if follow { stream::iter(kept).chain(later.flatten()).boxed() } else { stream::iter(kept).boxed() })
    }
}

fn lines_from(log: &Log, from: u64) -> (Vec<LogLine>, u64) {
    let (lines, next) = log.since(from);
    (lines.into_iter().map(|line| LogLine { time: line.time, text: line.text.into() }).collect(), next)
}
