//! Carries out a journalled change, step by step, until it holds or is undone.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::manage::Outcome;
use hibernal_apply::{Snapshot, in_order, is_admitted};
use hibernal_base::Backoff;
use hibernal_bundle::Manifest;
use hibernal_modules::Peers;
use tokio::time::sleep;

use crate::claims::{Claim, Claims};
use crate::receipts::Receipts;
use crate::record::{Pending, Record, Route, Step};
use crate::switch::{FINALIZING, Switch};
use crate::{Clients, Error, Events, History, rules};

const APPLY_ATTEMPTS: u32 = 4;
/// Undoing has no step to fall back on, so it tries for some minutes.
const CLEANUP_ATTEMPTS: u32 = 12;

pub(crate) struct Transactions {
    pub(crate) history: History,
    pub(crate) clients: Clients,
    pub(crate) claims: Claims,
    pub(crate) events: Events,
    pub(crate) peers: Peers,
    /// How long a new version's programs have to become Ready.
    pub(crate) timeout: Duration,
}

impl Transactions {
    /// Runs a journalled change in the background. A push can be finished as soon as this returns.
    pub(crate) fn spawn(self: &Arc<Self>, claim: Claim, record: Record) {
        if let Some(pending @ Pending { release, step: Step::Apply { .. }, .. }) = &record.pending
            && let Some(caller) = pending.pusher()
        {
            self.claims.set_push(claim.name(), Some((caller, release)));
        }
        let this = self.clone();
        tokio::spawn(async move { this.run(claim, record).await });
    }

    /// Takes the record's pending change to its end, and reports how it went. If this node loses its Lease, the change
    /// stays pending for whichever node gets to it.
    pub(crate) async fn run(&self, claim: Claim, record: Record) -> Outcome {
        let version = record.pending.as_ref().map(|pending| pending.release.version);
        // The next start resumes it, and counts the interruption.
        let steps = hibernal_base::essential("a bundle's transaction", Box::pin(self.take_steps(&claim, record)));
        let Some((nodes, tenure)) = self.peers.0.as_ref().zip(claim.tenure) else { return steps.await };
        nodes.during(tenure, steps).await.unwrap_or_else(|| {
            let reason = "this node lost its Lease, and the change goes on without it; see `hibernal ls bundles`";
            Outcome::new(false, reason, version.map(|version| (claim.name(), version)))
        })
    }

    async fn take_steps(&self, claim: &Claim, mut record: Record) -> Outcome {
        let name = claim.name();
        if record.pending.as_ref().is_some_and(|pending| pending.interruptions > 0) {
            // If the disk is full, the count is lost and the change still goes on.
            self.history.save(name, &record).await.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        self.peers.share().await;
        loop {
            let pending = record.pending.clone().expect("a change is journalled before it runs");
            let objects = || self.clients.objects(name, pending.route.caller());
            let result = match &pending.step {
                Step::Apply { before, dropped } => {
                    let applied = self.apply(claim, &pending, before, dropped).await;
                    applied.map(|note| record.pending = Some(Pending { note, ..pending.clone() }))
                }
                Step::Undo { before, .. } if before.is_empty() => Ok(()),
                Step::Undo { before, .. } => {
                    self.clients.retry(CLEANUP_ATTEMPTS, || async { Ok(objects().await?.undo(before).await?) }).await
                }
                Step::Prune { dropped } => {
                    claim.unmix();
                    let (dropped, patience) = (Vec::from_iter(dropped), self.timeout.min(FINALIZING));
                    let prune = || async { Ok(objects().await?.prune(&dropped, patience).await?) };
                    let pruned = self.clients.retry(CLEANUP_ATTEMPTS, prune).await;
                    // A removal counts only once it is whole, so that it can be asked for again.
                    let is_removal = matches!(pending.route, Route::Removal(_));
                    (is_removal && pruned.is_ok()).then(|| record.commit_removal());
                    if !is_removal || pruned.is_ok() {
                        let receipts = Receipts { clients: &self.clients, history: &self.history, name };
                        record.serial = receipts.write_next(&record, pending.interruptions > 0).await;
                    }
                    pruned
                }
            };
            let ended = rules::advance(name, &mut record, result.map_err(|error| error.to_string()));
            if ended.is_some() {
                claim.unmix();
            }
            // A step that is not on the disk cannot be acted on, so this waits out a full disk.
            let mut backoff = Backoff::up_to(Duration::from_secs(300));
            while let Err(error) = self.history.save(name, &record).await {
                tracing::warn!("{error}; trying again");
                sleep(backoff.jittered()).await;
            }
            self.peers.share().await;
            if let Some((event, outcome)) = ended {
                self.events.record(event, outcome.ok, &outcome.reason);
                return outcome;
            }
        }
    }

    async fn apply(
        &self,
        claim: &Claim,
        pending: &Pending,
        before: &[Snapshot],
        dropped: &[Manifest],
    ) -> Result<Option<String>, Error> {
        rules::may_apply(pending).map_err(Error::Invalid)?;
        let (name, version) = (claim.name(), pending.release.version);
        let manifests = self.history.manifests(name, &pending.release).await?;
        let objects = || self.clients.objects(name, pending.route.caller());
        let is_pushed = pending.pusher().is_some();
        if is_pushed {
            let mut due = in_order(&manifests);
            due.retain(|manifest| !is_admitted(&manifests, manifest));
            let gap = || async { Ok(objects().await?.first_unapplied(&due, version).await?.map(Manifest::to_string)) };
            if pending.interruptions == 0 || self.clients.retry(APPLY_ATTEMPTS, gap).await?.is_some() {
                self.claims.await_push(name).await;
            }
            self.claims.set_push(name, None);
            if let Some(object) = self.clients.retry(APPLY_ATTEMPTS, gap).await? {
                return Err(Error::Invalid(format!("the push ended before {object} was applied")));
            }
        }
        let (clients, manifests, timeout) = (&self.clients, &manifests[..], self.timeout);
        let switch = Switch { clients, claim, manifests, version, before, dropped, is_pushed, timeout };
        clients.retry(APPLY_ATTEMPTS, || async { switch.run(objects().await?).await }).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::{after, release};

    #[tokio::test]
    async fn an_install_that_keeps_stopping_the_daemon_is_undone_and_journalled_without_the_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let (history, claims) = (History::new(folder.path(), "a"), Claims::default());
        let clients = Clients::new(kube::Config::new("http://127.0.0.1:1".parse().unwrap()));
        let (events, peers) = (Events::new(clients.clone(), "a"), Peers::default());
        let transactions = Transactions { history, clients, claims, events, peers, timeout: Duration::ZERO };
        let step = Step::Apply { before: Vec::new(), dropped: Vec::new() };
        let pending = Some(Pending { interruptions: 5, ..Pending::new(Route::Sideload, release(2), step) });

        let outcome =
            transactions.run(transactions.claims.take("demo").unwrap(), Record { pending, ..after(&[1]) }).await;
        let reason = "version 2 of demo was undone, and version 1 stays: hibernald stopped 5 times during the install";
        assert_eq!((outcome.ok, &*outcome.reason), (false, reason));
        let stored = transactions.history.read("demo").unwrap();
        assert_eq!((stored.current, stored.last, stored.pending.is_some()), (Some(release(1)), Some(outcome), false));
        assert!(!transactions.claims.is_claimed("demo"));
    }
}
