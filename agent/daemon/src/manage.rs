//! Starts the API behind the CLI, and gives it the operators' state and logs.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use hibernal_api::manage::InstanceStatus;
use hibernal_manage::{Config, Instance, LogLine, Operators, Server};

use crate::delivery::Delivery;
use crate::host::Host;
use crate::log::Log;
use crate::operator::Operator;

/// The flags of the management API.
#[derive(clap::Args)]
pub struct ManageArgs {
    /// Serve the API behind the hibernal CLI here, to the API server only; 0.0.0.0 follows the node's address
    #[arg(long, value_name = "IP:PORT")]
    pub manage_addr: Option<SocketAddr>,
    /// How often that API checks its registration, the node's address and the API server's authority
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = crate::options::duration)]
    manage_resync: Duration,
}

impl ManageArgs {
    pub fn is_on(&self) -> bool {
        self.manage_addr.is_some()
    }
}

pub async fn start(args: &ManageArgs, host: &Arc<Host>, delivery: &Delivery) -> anyhow::Result<Server> {
    let config = Config { address: args.manage_addr, resync: args.manage_resync };
    let (client, nodes) = (host.setup.client.clone(), host.setup.nodes.clone());
    Server::start(config, client, host.clone(), delivery.clone(), nodes).await.context("cannot use --manage-addr")
}

impl Operators for Host {
    fn instances(&self, namespace: Option<&str>) -> Vec<Instance> {
        let now = self.clock.now();
        let wanted = |operator: &Arc<Operator>| namespace.is_none_or(|namespace| namespace == operator.namespace);
        let instance = |operator: Arc<Operator>| Instance {
            namespace: operator.namespace.clone(),
            name: operator.name.clone(),
            status: InstanceStatus { node: self.setup.node_name.clone(), ..operator.snapshot(now) },
        };
        self.operators.all().into_iter().filter(wanted).map(instance).collect()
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
        let operator = self.operators.get(namespace, name)?;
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
