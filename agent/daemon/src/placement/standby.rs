//! Gets and compiles, ahead of time, the modules that other nodes run and that this one may have to take over.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::OperatorId;
use hibernal_base::Backoff;
use hibernal_cluster::placement::eligible;
use hibernal_cluster::{Member, Nodes, View};
use hibernal_runner::{Desired, Runner};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Entry, Placements};

/// The wait after a failure. It doubles with each further one, and is at least 20 times what the try took.
const FIRST_RETRY: Duration = Duration::from_secs(15);
const LAST_RETRY: Duration = Duration::from_secs(6 * 3600);
/// The least time between two looks at the entries.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// What a node must have to run this operator, once its present spec is known to run. Many may need the same.
pub(super) fn need(key: &str, entry: &Entry) -> Option<String> {
    let (module, url) = (entry.running.as_ref()?, entry.desired.spec.module.url.as_deref().unwrap_or_default());
    // What a tag means is kept for each operator.
    let own = url.starts_with("oci://") && entry.desired.spec.module.digest.is_none();
    Some(format!("{module} {url} {}", if own { key } else { "" }))
}

struct Job {
    need: String,
    id: OperatorId,
    desired: Arc<Desired>,
}

pub async fn run(placements: Arc<Placements>, nodes: Arc<Nodes>, runner: Arc<Runner>) {
    // For each need that could not be met, its backoff and when it is next tried.
    let mut failed = HashMap::<String, (Backoff, Instant)>::new();
    loop {
        let view = nodes.joined().await;
        let jobs = if view.peers().next().is_some() { unmet(&placements, &view) } else { Vec::new() };
        failed.retain(|need, _| jobs.iter().any(|job| job.need == *need));
        for job in jobs {
            let began = Instant::now();
            if failed.get(&job.need).is_some_and(|(_, due)| began < *due) {
                continue;
            }
            if let Err(failure) = Box::pin(runner.precompile(&job.id, &job.desired)).await {
                let (backoff, due) = failed.entry(job.need).or_insert((Backoff::new(FIRST_RETRY, LAST_RETRY), began));
                if backoff.failures() == 0 {
                    tracing::warn!("{}: this node could not take it over: {}", job.id, failure.message);
                }
                *due = Instant::now() + backoff.pause().max(began.elapsed() * 20).min(LAST_RETRY);
            } else {
                tracing::debug!("{}: this node is ready to take it over", job.id);
                failed.remove(&job.need);
                placements.prepared.lock().insert(job.need);
                placements.changed.notify_one();
            }
        }
        let retry = failed.values().map(|(_, due)| *due).min();
        tokio::select! {
            () = placements.started.notified() => {}
            () = nodes.changed(Some(&view)) => {}
            () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {}
        }
        sleep(LEAST_PAUSE).await;
    }
}

/// One job for each need that is not met. Forgets those that no operator has any more.
fn unmet(placements: &Placements, view: &View) -> Vec<Job> {
    let nodes: Vec<_> = view.members.iter().map(Member::for_placement).collect();
    let (entries, mut prepared) = (placements.entries.lock(), placements.prepared.lock());
    let (mut needs, mut jobs) = (HashSet::new(), Vec::new());
    for (key, entry) in entries.iter().filter(|(_, entry)| !entry.is_held_here(view)) {
        if let Some(need) = need(key, entry)
            && eligible(&nodes, &entry.for_placement(view)).contains(&view.own)
            && needs.insert(need.clone())
            && !prepared.contains(&need)
        {
            jobs.push(Job { need, id: entry.id.clone(), desired: entry.desired.clone() });
        }
    }
    prepared.retain(|need| needs.contains(need));
    jobs
}
