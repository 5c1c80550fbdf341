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
use hibernal_bundle::{Digest, Manifest};
use hibernal_cluster::{Member, Nodes, Response, View, empty, json_response, status_response};
use http::{Request, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::ledger::{Record, Revision};
use crate::replicas::{Files, Reach};
use crate::transaction::Claim;
use crate::{Delivery, Error, backoff, blocking, jitter};

/// Long enough for a dead node to be dropped, and shorter than the API server lets a request last.
const PATIENCE: Duration = Duration::from_secs(50);
/// How long a change waits for the other nodes to copy it. They go on with that afterwards.
const COPY_LIMIT: Duration = Duration::from_secs(45);
/// In case word of a change was lost.
const COMPARE_EVERY: Duration = Duration::from_secs(60);

/// What a node has.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Stock {
    /// The bundles that it is changing.
    claimed: BTreeSet<String>,
    records: BTreeMap<String, Revision>,
    pub(crate) files: Files,
}

/// A record, and the manifests of its releases by their content.
#[derive(Serialize, Deserialize)]
struct History {
    record: Record,
    manifests: BTreeMap<Digest, Vec<Manifest>>,
}

impl Delivery {
    /// Claims a bundle for a change that someone is waiting for.
    pub(crate) async fn claim(self: &Arc<Self>, name: &str) -> Result<Claim, Error> {
        let (mut claim, deadline) = (self.claims.take(name)?, Instant::now() + PATIENCE);
        let mut outcome = Err(Error::Invalid("this node has not joined its cluster yet; try again".into()));
        while let Ok(latest) = timeout_at(deadline, self.agree(&mut claim)).await {
            outcome = latest;
            let passing = match outcome {
                // A node keeps its claim for a moment after the others have learned how its change ended.
                Err(Error::Busy(_)) => self.ledger.load(name).await?.pending.is_none(),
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
    pub(crate) async fn wait_for_claim(self: &Arc<Self>, name: &str) -> Result<Claim, Error> {
        let mut failures = 0;
        loop {
            let mut claim = self.claims.wait_for(name).await;
            let claimed = async move {
                self.agree(&mut claim).await?;
                self.unless_pending(claim).await
            };
            match claimed.await {
                Err(error @ (Error::Busy(_) | Error::Peer(_))) => {
                    failures += 1;
                    (failures == 4).then(|| tracing::info!("a change to bundle {name} is waiting: {error}"));
                    sleep(backoff(failures, Duration::from_secs(4))).await;
                }
                claimed => return claimed,
            }
        }
    }

    /// Makes sure that no other node has claimed the bundle, and that the record is the newest.
    async fn agree(self: &Arc<Self>, claim: &mut Claim) -> Result<(), Error> {
        let Some(nodes) = &self.nodes else { return Ok(()) };
        let view = nodes.joined().await;
        for (peer, stock) in view.peers().zip(join_all(view.peers().map(|peer| stock_of(nodes, peer))).await) {
            let stock = stock?;
            if stock.claimed.contains(claim.name()) {
                return Err(Error::Busy(claim.name().to_owned()));
            }
            self.copy_record(nodes, peer, claim.name(), &stock).await?;
        }
        claim.tenure = Some(view.tenure);
        Ok(())
    }

    /// An unfinished change comes before any new one, so the claim goes to that.
    async fn unless_pending(self: &Arc<Self>, claim: Claim) -> Result<Claim, Error> {
        let (name, mut record) = (claim.name().to_owned(), self.ledger.load(claim.name()).await?);
        let Some(pending) = &mut record.pending else { return Ok(claim) };
        tracing::info!("resuming the interrupted change to bundle {name}");
        pending.interruptions += 1;
        self.spawn(claim, record);
        Err(Error::Busy(name))
    }

    /// Finishes the claimed bundle's interrupted change, unless another node is doing so or has done.
    pub(crate) async fn resume(self: Arc<Self>, mut claim: Claim) {
        if self.agree(&mut claim).await.is_ok() {
            drop(self.unless_pending(claim).await);
        }
    }

    async fn copy_record(&self, nodes: &Arc<Nodes>, peer: &Member, name: &str, stock: &Stock) -> Result<(), Error> {
        if stock.records.get(name) > self.ledger.revision(name).as_ref() {
            let history = nodes.get(peer, &format!("/delivery/bundles/{name}")).await?;
            let History { record, manifests } = history.ok_or_else(|| peer.failed(format!("{name} is unreadable")))?;
            self.ledger.adopt(name, &record, &manifests).await?;
        }
        Ok(())
    }

    /// Waits, for a while, until the other nodes have copied what this one has.
    pub(crate) async fn share(&self) {
        let Some((nodes, view)) = self.company() else { return };
        let tell = async |peer| {
            let request = Request::post("/delivery/compare").body(empty()).expect("the path is valid");
            drop(timeout(COPY_LIMIT, nodes.send(peer, request)).await);
        };
        join_all(view.peers().filter(|peer| peer.available).map(tell)).await;
    }

    /// The cluster, if it has other nodes.
    pub(crate) fn company(&self) -> Option<(&Arc<Nodes>, Arc<View>)> {
        let nodes = self.nodes.as_ref()?;
        nodes.view().filter(|view| view.peers().next().is_some()).map(|view| (nodes, view))
    }

    /// Answers the other nodes, and keeps up with them.
    pub(crate) fn start_sharing(self: &Arc<Self>, nodes: &Arc<Nodes>) {
        self.offer_files(nodes);
        let this = self.clone();
        nodes.route("/delivery/", move |request| this.clone().answer(request.uri().path().to_owned()));
        tokio::spawn(self.clone().keep_up(nodes.clone()));
    }

    async fn answer(self: Arc<Self>, path: String) -> Response {
        if path == "/delivery/stock" {
            return json_response(&blocking(move || self.stock()).await);
        } else if path == "/delivery/compare" {
            // In a task, because the asker may stop waiting.
            let _ = tokio::spawn(async move { self.compare(Reach::Recent).await }).await;
            return json_response(&());
        } else if let Some(name) = path.strip_prefix("/delivery/bundles/")
            && let Ok(history) = self.history(name).await
        {
            return json_response(&history);
        }
        status_response(StatusCode::NOT_FOUND, "no such thing")
    }

    fn stock(&self) -> Stock {
        // Before the records: a change writes its outcome first, and then gives up its claim.
        let claimed = self.claims.names();
        let revision = |name: String| self.ledger.revision(&name).map(|revision| (name, revision));
        Stock { claimed, records: self.ledger.names().into_iter().filter_map(revision).collect(), files: self.files() }
    }

    async fn history(&self, name: &str) -> Result<History, Error> {
        let (record, mut manifests) = (self.ledger.load(name).await?, BTreeMap::new());
        for release in record.releases() {
            manifests.insert(release.content, self.ledger.manifests(name, release).await?);
        }
        Ok(History { record, manifests })
    }

    async fn keep_up(self: Arc<Self>, nodes: Arc<Nodes>) {
        let (mut failures, mut reach) = (0, Reach::All);
        loop {
            let view = nodes.joined().await;
            let compared = Box::pin(self.compare(reach)).await;
            failures = if compared.is_ok() { 0 } else { failures + 1 };
            // The first failures may only be a node that is coming or going.
            if let (Err(error), 8) = (&compared, failures) {
                tracing::warn!("this node cannot copy what the others have: {error}");
            }
            let waiting = self.resume_orphans(&view).await;
            let pause = match failures {
                0 if waiting => Some(Duration::from_secs(5)),
                0 => view.peers().next().map(|_| COMPARE_EVERY),
                _ => Some(backoff(failures, COMPARE_EVERY)),
            };
            tokio::select! {
                () = nodes.changed(Some(&view)) => reach = Reach::All,
                () = sleep(jitter(pause.unwrap_or_default())), if pause.is_some() => {
                    reach = if failures == 0 { Reach::Recent } else { reach };
                }
            }
        }
    }

    /// Copies the newer records of each node that answers, and the files that this node lacks.
    async fn compare(self: &Arc<Self>, reach: Reach) -> Result<(), Error> {
        let Some((nodes, view)) = self.company() else { return Ok(()) };
        let (stocks, mut outcome) = stocks(nodes, &view).await;
        for (peer, stock) in &stocks {
            for name in stock.records.keys() {
                outcome = outcome.and(self.copy_record(nodes, peer, name, stock).await);
            }
        }
        outcome.and(self.copy_files(nodes, &stocks, reach).await)
    }

    /// Returns whether any change is pending. Only the first node looks for those that nobody is making.
    async fn resume_orphans(self: &Arc<Self>, view: &View) -> bool {
        if view.peers().any(|peer| peer.available && peer.name < view.me().name) {
            return false;
        }
        let ledger = self.ledger.clone();
        let is_pending = move |name: &String| ledger.read(name).is_ok_and(|record| record.pending.is_some());
        let pending: Vec<_> = self.ledger.names().into_iter().filter(is_pending).collect();
        for claim in pending.iter().filter_map(|name| self.claims.take(name).ok()) {
            self.clone().resume(claim).await;
        }
        !pending.is_empty()
    }
}

async fn stock_of(nodes: &Arc<Nodes>, peer: &Member) -> Result<Stock, Error> {
    Ok(nodes.get(peer, "/delivery/stock").await?.unwrap_or_default())
}

/// The stock of each available node that answers, and the failure of one that does not.
pub(crate) async fn stocks<'a>(nodes: &Arc<Nodes>, view: &'a View) -> (Vec<(&'a Member, Stock)>, Result<(), Error>) {
    let peers: Vec<_> = view.peers().filter(|peer| peer.available).collect();
    let (mut stocks, mut outcome) = (Vec::new(), Ok(()));
    for (peer, answer) in peers.iter().zip(join_all(peers.iter().map(|peer| stock_of(nodes, peer))).await) {
        outcome = outcome.and(answer.map(|stock| stocks.push((*peer, stock))));
    }
    (stocks, outcome)
}
