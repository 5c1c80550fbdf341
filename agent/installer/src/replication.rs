//! One history for each bundle, on however many nodes.
//!
//! Every node keeps every record, and of two copies the one with the higher [`Revision`] counts. A node changes a
//! bundle only after it has claimed the name, and each other member has said that it has not and shown its record.
//! Two that try at once see each other's claim, and both give way. A journalled change that no member has claimed
//! was left by a node that died, and is finished by another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use hibernal_base::{Backoff, Digest, jitter};
use hibernal_bundle::Manifest;
use hibernal_cluster::{Member, Nodes, Response, View, json_response, status_response};
use hibernal_modules::disk::blocking;
use hibernal_modules::{COMPARE_PATH, Files, INVENTORY_PATH, Peers, Replicas, Scope};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use crate::claims::{Claim, Claims};
use crate::record::{Record, Revision};
use crate::transaction::Transactions;
use crate::{Error, History};

/// Where a node gives a bundle's record, before its name.
const RECORDS_PATH: &str = "/delivery/bundles/";
/// Long enough for a dead node to be dropped, and shorter than the API server lets a request last.
const PATIENCE: Duration = Duration::from_secs(50);
/// In case word of a change was lost.
const COMPARE_EVERY: Duration = Duration::from_secs(60);

/// What a node has.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Inventory {
    /// The bundles that it is changing.
    claimed: BTreeSet<String>,
    records: BTreeMap<String, Revision>,
    files: Files,
}

/// A record, and the manifests of its releases by their content.
#[derive(Serialize, Deserialize)]
struct Replica {
    record: Record,
    manifests: BTreeMap<Digest, Vec<Manifest>>,
}

pub(crate) struct Replication {
    pub(crate) history: History,
    pub(crate) claims: Claims,
    pub(crate) peers: Peers,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) transactions: Arc<Transactions>,
}

impl Replication {
    /// Claims a bundle for a change that someone is waiting for.
    pub(crate) async fn claim(&self, name: &str) -> Result<Claim, Error> {
        let (mut claim, deadline) = (self.claims.take(name)?, Instant::now() + PATIENCE);
        let mut outcome = Err(Error::Invalid("this node has not joined its cluster yet; try again".into()));
        while let Ok(latest) = timeout_at(deadline, self.agree(&mut claim)).await {
            outcome = latest;
            let passing = match outcome {
                // A node keeps its claim for a moment after the others have learned how its change ended.
                Err(Error::Busy(_)) => self.history.load(name).await?.pending.is_none(),
                ref other => matches!(other, Err(Error::Peer(_))),
            };
            if !passing || Instant::now() >= deadline {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        outcome?;
        self.unless_pending(claim).await
    }

    /// Claims a bundle, however long that takes.
    pub(crate) async fn wait_for_claim(&self, name: &str) -> Result<Claim, Error> {
        let mut backoff = Backoff::up_to(Duration::from_secs(4));
        loop {
            let mut claim = self.claims.wait_for(name).await;
            let claimed = async move {
                self.agree(&mut claim).await?;
                self.unless_pending(claim).await
            };
            match claimed.await {
                Err(error @ (Error::Busy(_) | Error::Peer(_))) => {
                    (backoff.failures() == 3).then(|| tracing::info!("a change to bundle {name} is waiting: {error}"));
                    sleep(backoff.jittered()).await;
                }
                claimed => return claimed,
            }
        }
    }

    /// Makes sure that no other node has claimed the bundle, and that the record is the newest.
    async fn agree(&self, claim: &mut Claim) -> Result<(), Error> {
        let Some(nodes) = &self.peers.0 else { return Ok(()) };
        let view = nodes.joined().await;
        for (peer, inventory) in
            view.peers().zip(join_all(view.peers().map(|peer| nodes.get(peer, INVENTORY_PATH))).await)
        {
            let inventory: Inventory = inventory?.unwrap_or_default();
            if inventory.claimed.contains(claim.name()) {
                return Err(Error::Busy(claim.name().to_owned()));
            }
            self.copy_record(nodes, peer, claim.name(), &inventory).await?;
        }
        claim.tenure = Some(view.tenure);
        Ok(())
    }

    /// An unfinished change comes before any new one, so the claim goes to that.
    async fn unless_pending(&self, claim: Claim) -> Result<Claim, Error> {
        let (name, mut record) = (claim.name().to_owned(), self.history.load(claim.name()).await?);
        let Some(pending) = &mut record.pending else { return Ok(claim) };
        tracing::info!("resuming the interrupted change to bundle {name}");
        pending.interruptions += 1;
        self.transactions.spawn(claim, record);
        Err(Error::Busy(name))
    }

    /// Finishes the claimed bundle's interrupted change, unless another node is doing so or has done.
    pub(crate) async fn resume(&self, mut claim: Claim) {
        if self.agree(&mut claim).await.is_ok() {
            drop(self.unless_pending(claim).await);
        }
    }

    async fn copy_record(
        &self,
        nodes: &Arc<Nodes>,
        peer: &Member,
        name: &str,
        inventory: &Inventory,
    ) -> Result<(), Error> {
        if inventory.records.get(name) > self.history.revision(name).as_ref() {
            let replica = nodes.get(peer, &format!("{RECORDS_PATH}{name}")).await?;
            let Replica { record, manifests } = replica.ok_or_else(|| peer.failed(format!("{name} is unreadable")))?;
            self.history.adopt(name, &record, &manifests).await?;
        }
        Ok(())
    }

    /// Starts to answer the other nodes.
    pub(crate) fn serve(self: Arc<Self>, nodes: &Nodes) {
        nodes.route("/delivery/", move |request| self.clone().answer(request.uri().path().to_owned()));
    }

    async fn answer(self: Arc<Self>, path: String) -> Response {
        if path == INVENTORY_PATH {
            return json_response(&blocking(move || self.inventory()).await);
        } else if path == COMPARE_PATH {
            // In a task, because the caller may stop waiting.
            let _ = tokio::spawn(async move { self.compare(Scope::Recent).await }).await;
            return json_response(&());
        } else if let Some(name) = path.strip_prefix(RECORDS_PATH)
            && let Ok(replica) = self.replica(name).await
        {
            return json_response(&replica);
        }
        status_response(StatusCode::NOT_FOUND, "no such thing")
    }

    fn inventory(&self) -> Inventory {
        // Before the records: a change writes its outcome first, and then gives up its claim.
        let claimed = self.claims.names();
        let revision = |name: String| self.history.revision(&name).map(|revision| (name, revision));
        Inventory {
            claimed,
            records: self.history.names().into_iter().filter_map(revision).collect(),
            files: self.replicas.files(),
        }
    }

    async fn replica(&self, name: &str) -> Result<Replica, Error> {
        let (record, mut manifests) = (self.history.load(name).await?, BTreeMap::new());
        for release in record.releases() {
            manifests.insert(release.content, self.history.manifests(name, release).await?);
        }
        Ok(Replica { record, manifests })
    }

    /// Copies what the other nodes have, for ever.
    pub(crate) async fn keep_up(&self, nodes: Arc<Nodes>) {
        let (mut backoff, mut scope) = (Backoff::up_to(COMPARE_EVERY), Scope::All);
        loop {
            let view = nodes.joined().await;
            let compared = Box::pin(self.compare(scope)).await;
            // The first failures may only be a node that is coming or going.
            if let (Err(error), 8) = (&compared, backoff.failures() + 1) {
                tracing::warn!("this node cannot copy what the others have: {error}");
            }
            let waiting = self.resume_orphans(&view).await;
            if compared.is_ok() {
                backoff.reset();
            }
            let pause = match compared {
                Ok(()) if waiting => Some(Duration::from_secs(5)),
                Ok(()) => view.peers().next().map(|_| COMPARE_EVERY),
                Err(_) => Some(backoff.pause()),
            };
            tokio::select! {
                () = nodes.changed(Some(&view)) => scope = Scope::All,
                () = sleep(jitter(pause.unwrap_or_default())), if pause.is_some() => {
                    scope = if backoff.failures() == 0 { Scope::Recent } else { scope };
                }
            }
        }
    }

    /// Copies the newer records of each node that answers, and the files that this node lacks.
    async fn compare(&self, scope: Scope) -> Result<(), Error> {
        let Some((nodes, _)) = self.peers.present() else { return Ok(()) };
        let (inventories, answered) = self.peers.ask::<Inventory>(INVENTORY_PATH).await;
        let mut outcome = answered.map_err(Error::from);
        for (peer, inventory) in &inventories {
            for name in inventory.records.keys() {
                outcome = outcome.and(self.copy_record(nodes, peer, name, inventory).await);
            }
        }
        let offers: Vec<_> = inventories.iter().map(|(peer, inventory)| (peer, &inventory.files)).collect();
        outcome.and(self.replicas.copy(&offers, scope).await.map_err(Error::from))
    }

    /// Returns whether any change is pending. Only the first node looks for those that nobody is making.
    async fn resume_orphans(&self, view: &View) -> bool {
        if view.peers().any(|peer| peer.available && peer.name < view.me().name) {
            return false;
        }
        let is_pending = |name: &String| self.history.read(name).is_ok_and(|record| record.pending.is_some());
        let pending: Vec<_> = self.history.names().into_iter().filter(is_pending).collect();
        for claim in pending.iter().filter_map(|name| self.claims.take(name).ok()) {
            self.resume(claim).await;
        }
        !pending.is_empty()
    }
}
