//! Gets and compiles, ahead of time, the modules that other nodes run and that this one may have to take over.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use hibernal_cluster::placement::eligible;
use hibernal_cluster::{Member, View};
use tokio::time::{Instant, sleep, sleep_until};

use super::Entry;
use crate::failure::Failure;
use crate::host::Host;
use crate::operator::Desired;
use crate::source::Wanter;

/// The wait after a failure. It doubles with each further one, and is at least 20 times what the try took.
const FIRST_RETRY: Duration = Duration::from_secs(15);
const LAST_RETRY: Duration = Duration::from_secs(6 * 3600);
/// The least time between two looks at the entries.
const BREATH: Duration = Duration::from_secs(1);

/// What a node must have to run this operator, once its present spec is known to run. Many may need the same.
pub(super) fn need(key: &str, entry: &Entry) -> Option<String> {
    let (module, url) = (entry.running.as_ref()?, entry.desired.spec.module.url.as_deref().unwrap_or_default());
    // What a tag means is kept for each operator.
    let own = url.starts_with("oci://") && entry.desired.spec.module.digest.is_none();
    Some(format!("{module} {url} {}", if own { key } else { "" }))
}

struct Job {
    need: String,
    key: String,
    uid: String,
    desired: Arc<Desired>,
}

pub async fn run(host: Arc<Host>) {
    // For each need that could not be met, the last wait and its end.
    let mut failed = HashMap::<String, (Duration, Instant)>::new();
    loop {
        let view = host.setup.nodes.joined().await;
        let jobs = if view.peers().next().is_some() { unmet(&host, &view) } else { Vec::new() };
        failed.retain(|need, _| jobs.iter().any(|job| job.need == *need));
        for job in jobs {
            let (began, before) = (Instant::now(), failed.get(&job.need).copied());
            if before.is_some_and(|(_, due)| began < due) {
                continue;
            }
            if let Err(failure) = Box::pin(prepare(&host, &job)).await {
                if before.is_none() {
                    tracing::warn!("{}: this node could not take it over: {}", job.key, failure.message);
                }
                let wait = before.map_or(FIRST_RETRY, |(wait, _)| wait * 2).max(began.elapsed() * 20).min(LAST_RETRY);
                failed.insert(job.need, (wait, Instant::now() + wait));
            } else {
                tracing::debug!("{}: this node is ready to take it over", job.key);
                failed.remove(&job.need);
                host.placements.prepared.lock().insert(job.need);
                host.placements.changed.notify_one();
            }
        }
        let retry = failed.values().map(|(_, due)| *due).min();
        tokio::select! {
            () = host.placements.started.notified() => {}
            () = host.setup.nodes.changed(Some(&view)) => {}
            () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {}
        }
        sleep(BREATH).await;
    }
}

/// One job for each need that is not met. Forgets those that no operator has any more.
fn unmet(host: &Host, view: &View) -> Vec<Job> {
    let nodes: Vec<_> = view.members.iter().map(Member::for_placement).collect();
    let (entries, mut prepared) = (host.placements.entries.lock(), host.placements.prepared.lock());
    let (mut needs, mut jobs) = (HashSet::new(), Vec::new());
    for (key, entry) in entries.iter().filter(|(_, entry)| !entry.is_held_here(view)) {
        if let Some(need) = need(key, entry)
            && eligible(&nodes, &entry.for_placement(view)).contains(&view.own)
            && needs.insert(need.clone())
            && !prepared.contains(&need)
        {
            jobs.push(Job { need, key: key.clone(), uid: entry.uid.clone(), desired: entry.desired.clone() });
        }
    }
    prepared.retain(|need| needs.contains(need));
    jobs
}

async fn prepare(host: &Host, Job { key, uid, desired, .. }: &Job) -> Result<(), Failure> {
    let (namespace, name) = key.split_once('/').expect("a key has both");
    let module = host.sources.resolve(Wanter { namespace, name, uid }, desired).await?;
    host.programs.precompile(&module).await
}
