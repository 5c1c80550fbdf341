//! Starts the API behind the CLI, and gives it the operators' state and logs.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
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
    manage_addr: Option<SocketAddr>,
    /// How often that API checks its registration, the node's address and the API server's authority
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = crate::options::duration)]
    manage_resync: Duration,
}

/// The management API, if it is on.
pub struct Manage(Option<Server>);

pub async fn start(args: &ManageArgs, host: &Arc<Host>, delivery: &Delivery) -> anyhow::Result<Manage> {
    let (client, node) = (host.setup.client.clone(), host.setup.node_name.clone());
    let Some(address) = args.manage_addr else {
        tokio::spawn(hibernal_manage::withdraw_leftovers(client, node));
        return Ok(Manage(None));
    };
    let config = Config { address, node, resync: args.manage_resync };
    let server = Server::start(config, client, host.clone(), delivery.clone()).await;
    Ok(Manage(Some(server.context("cannot use --manage-addr")?)))
}

impl Manage {
    pub async fn stop(self) {
        if let Some(server) = self.0 {
            server.stop().await;
        }
    }
}

impl Operators for Host {
    fn instances(&self, namespace: Option<&str>) -> Vec<Instance> {
        let now = self.clock.now();
        let wanted = |operator: &Arc<Operator>| namespace.is_none_or(|namespace| namespace == operator.namespace);
        let instance = |operator: Arc<Operator>| Instance {
            namespace: operator.namespace.clone(),
            name: operator.name.clone(),
            status: operator.snapshot(now),
        };
        self.operators.all().into_iter().filter(wanted).map(instance).collect()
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
