//! `hibernal logs`

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{AsyncBufReadExt, AsyncReadExt};
use http::Method;

use super::device;
use crate::cluster::{Cluster, Clusters};
use crate::names;
use crate::terminal::{self, inert};

/// Longer lines are split, so that a device cannot fill the workstation's memory.
const MAX_LINE: u64 = 1 << 20;

/// Print an operator's log
#[derive(clap::Args)]
pub struct Args {
    /// The operator
    #[arg(value_parser = names::operator)]
    name: String,
    /// Keep printing new lines, until the operator is deleted or moves to another node
    #[arg(short, long)]
    follow: bool,
    /// Start with only this many of the latest lines; -1 means all
    #[arg(long, value_name = "LINES", default_value_t = -1, allow_negative_numbers = true)]
    tail: i64,
    /// Leave out lines older than this, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Begin each line with its time on the device
    #[arg(long)]
    timestamps: bool,
}

/// Runs the command. The lines of several contexts are interleaved, each after its context's name.
pub async fn run(clusters: &Clusters, args: Args) -> Result<()> {
    let mut query = format!("follow={}&timestamps={}", args.follow, args.timestamps);
    if args.tail >= 0 {
        query += &format!("&tailLines={}", args.tail);
    }
    if let Some(since) = args.since {
        query += &format!("&sinceSeconds={}", since.as_secs_f64().ceil() as u64);
    }
    let print_log = async |cluster: &Cluster| {
        let client = if args.follow { cluster.patient_client()? } else { cluster.client.clone() };
        let print = |line: &str| terminal::print(&inert(&cluster.label(line)));
        let ended = read(cluster, &client, (&cluster.namespace, &args.name), &query, print).await;
        if let (Err(error), true) = (&ended, args.follow && cluster.one_of_several) {
            // The others may go on for hours.
            cluster.warn(&terminal::explain(error));
        }
        ended
    };
    clusters.each_limited(usize::MAX, print_log).await?.conclude()
}

/// Gives each line of an operator's log to `take`.
pub async fn read(
    cluster: &Cluster,
    client: &kube::Client,
    (namespace, name): (&str, &str),
    query: &str,
    mut take: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let path = format!("/namespaces/{namespace}/instances/{name}/log?{query}");
    let mut log = match client.request_stream(device::request(Method::GET, &path, Vec::new())).await {
        Ok(log) => Box::pin(log),
        Err(error) => return Err(cluster.classify(error).await.into()),
    };
    let mut line = Vec::new();
    let broken = "the log broke off: the link dropped, hibernald stopped, or your right to read it was withdrawn";
    while (&mut log).take(MAX_LINE).read_until(b'\n', &mut line).await.context(broken)? > 0 {
        take(&String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)))?;
        line.clear();
    }
    Ok(())
}
