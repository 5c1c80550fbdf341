//! What can be asked of the installer. Each change takes the bundle's claim, passes admission and runs as a transaction.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::manage::{BundleStatus, Outcome};
use hibernal_base::Backoff;
use hibernal_bundle::Index;
use hibernal_modules::Modules;
use hibernal_modules::disk::joined;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::admission::{Admission, Retry};
use crate::claims::{Claim, Claims};
use crate::images::Images;
use crate::receipts::Receipts;
use crate::record::{Record, Release, Route};
use crate::replication::Replication;
use crate::transaction::Transactions;
use crate::{Caller, Clients, Error, Events, History};

/// In case a restore of the datastore went unnoticed.
const CHECK_EVERY: Duration = Duration::from_secs(600);

/// A push that the device has accepted.
#[derive(Debug)]
pub struct Begun {
    /// The bundle's name.
    pub name: String,
    /// The bundle's version.
    pub version: u64,
    /// If so, there is nothing to apply or to finish.
    pub already_installed: bool,
}

/// What a bundle is held to.
#[derive(Clone, Default)]
pub struct Policy {
    /// How long a new version's operators have to become Ready.
    pub timeout: Duration,
    /// If not, a bundle that needs Pods is refused.
    pub runs_pods: bool,
    /// The file of this device's values.
    pub values: Option<PathBuf>,
    /// Without it, a bundle with container images is refused.
    pub privileged: Option<hibernal_privileged::Client>,
}

/// Changes the bundles of one device.
pub struct Installer {
    pub(crate) history: History,
    claims: Claims,
    events: Events,
    admission: Admission,
    replication: Arc<Replication>,
    transactions: Arc<Transactions>,
}

impl Installer {
    /// Resumes interrupted changes, and answers the other nodes.
    pub fn start(history: History, modules: Modules, clients: Clients, events: Events, policy: Policy) -> Arc<Self> {
        let Policy { timeout, runs_pods, values, privileged } = policy;
        let images = Images::new(privileged.filter(|_| runs_pods));
        let (claims, peers, replicas) = (Claims::default(), modules.peers().clone(), modules.replicas.clone());
        let admission =
            Admission { history: history.clone(), clients: clients.clone(), modules, images, runs_pods, values };
        let transactions = Arc::new(Transactions {
            history: history.clone(),
            clients,
            claims: claims.clone(),
            events: events.clone(),
            peers: peers.clone(),
            timeout,
        });
        let replication = Arc::new(Replication {
            history: history.clone(),
            claims: claims.clone(),
            peers,
            replicas,
            transactions: transactions.clone(),
        });
        for name in history.names() {
            match (history.read(&name), claims.take(&name)) {
                (Ok(Record { pending: None, .. }), Ok(_)) => {}
                (Ok(_), Ok(claim)) => {
                    claim.mix();
                    let replication = replication.clone();
                    tokio::spawn(async move { replication.resume(claim).await });
                }
                (Err(error), _) | (_, Err(error)) => tracing::error!("{error}"),
            }
        }
        replication.peers.0.iter().for_each(|nodes| replication.clone().serve(nodes));
        Arc::new(Self { history, claims, events, admission, replication, transactions })
    }

    /// For ever: keeps up with the other nodes, and reinstalls what the datastore has lost.
    pub async fn run(self: Arc<Self>) {
        let reinstall = async {
            let mut backoff = Backoff::up_to(CHECK_EVERY);
            loop {
                let mut failed = false;
                for name in self.history.names() {
                    self.history.mend(&name).await.unwrap_or_else(|error| tracing::warn!("{error}"));
                    // One bundle may need a kind that a later one defines, so a failure is soon tried again.
                    if let Err(error) = Box::pin(self.reinstall_if_lost(&name)).await {
                        tracing::warn!("cannot bring bundle {name} back: {error}");
                        failed = true;
                    }
                }
                self.admission.images.collect(&self.history).await.unwrap_or_else(|error| tracing::warn!("{error}"));
                (!failed).then(|| backoff.reset());
                let _ = timeout(if failed { backoff.jittered() } else { CHECK_EVERY }, self.next_tenure()).await;
            }
        };
        match self.replication.peers.0.clone() {
            Some(nodes) => drop(tokio::join!(reinstall, self.replication.keep_up(nodes))),
            None => reinstall.await,
        }
    }

    /// Waits until this node's tenure has ended and another has begun, as after a restore of the datastore.
    async fn next_tenure(&self) {
        let Some(nodes) = &self.replication.peers.0 else { return std::future::pending().await };
        nodes.ended(nodes.joined().await.tenure).await;
        nodes.joined().await;
    }

    async fn reinstall_if_lost(&self, name: &str) -> Result<(), Error> {
        let receipts = Receipts { clients: &self.admission.clients, history: &self.history, name };
        if receipts.lost().await?.is_none() {
            return Ok(());
        }
        let _claim = self.replication.wait_for_claim(name).await?;
        let Some(record) = receipts.lost().await? else { return Ok(()) };
        receipts.reinstall(&record).await?;
        let done = record.current.map_or("removed".into(), |current| format!("brought to version {}", current.version));
        let text = format!("the datastore had lost changes to bundle {name}, which is {done} again");
        self.events.record("BundleRestored", true, text);
        Ok(())
    }

    /// Waits until no install that the last run left half applied is still a mix of two versions. Operators that
    /// start after this start as one version. It returns after a minute in any case.
    pub async fn unmixed(self: Arc<Self>) {
        self.claims.unmixed().await;
    }

    /// Every bundle that the device has, or has had.
    pub fn bundles(&self) -> Result<Vec<BundleStatus>, Error> {
        self.history.names().iter().map(|name| self.bundle(name)).collect()
    }

    /// One bundle. A name that the device does not know has no version.
    pub fn bundle(&self, name: &str) -> Result<BundleStatus, Error> {
        // Before the record: a change writes its outcome first, and then stops being busy.
        let (busy, record) = (self.claims.is_claimed(name), self.history.read(name)?);
        Ok(BundleStatus {
            name: name.to_owned(),
            version: record.current.map(|current| current.version),
            earlier: record.earlier.iter().map(|earlier| earlier.version).collect(),
            busy: busy || record.pending.is_some(),
            last: record.last,
        })
    }

    /// Installs a bundle file as the installer, waiting for the API server if need be, and reports the outcome.
    /// `label` names the file in the Event.
    pub(crate) async fn install(&self, path: &Path, label: &str, route: Route, retry: Retry) -> Outcome {
        let mut verified = None;
        let install = async {
            let bundle = self.admission.verify(path).await?;
            let index = verified.insert(bundle.index.clone());
            let claim = self.replication.wait_for_claim(&index.name).await?;
            Ok::<_, Error>(match self.admission.install(path, bundle, route, retry).await? {
                Some(record) => self.transactions.run(claim, record).await,
                None => self.unchanged(index),
            })
        };
        Box::pin(install).await.unwrap_or_else(|error| {
            self.events.record("BundleRefused", false, format!("{label}: {error}"));
            Outcome::new(false, error, verified.as_ref().map(|index| (index.name.as_str(), index.version)))
        })
    }

    /// Verifies an uploaded bundle, checks that `caller` may make its changes, stores its modules, and starts to
    /// wait for the caller to [apply](hibernal_apply::apply) its objects and to call [`Self::finish_push`].
    /// The work goes on if this future is dropped.
    pub async fn begin_push(self: &Arc<Self>, path: impl AsRef<Path>, caller: Caller) -> Result<Begun, Error> {
        let (this, path, user) = (self.clone(), path.as_ref().to_owned(), caller.user.clone());
        joined(tokio::spawn(async move {
            let begun = this.accept_push(&path, caller).await;
            begun.inspect_err(|error| this.events.record("BundleRefused", false, format!("push by {user}: {error}")))
        }))
        .await
    }

    async fn accept_push(&self, path: &Path, caller: Caller) -> Result<Begun, Error> {
        let bundle = self.admission.verify(path).await?;
        let index = bundle.index.clone();
        let mut begun = Begun { name: index.name.clone(), version: index.version, already_installed: false };
        if self.claims.renew_push(&index.name, &caller, &Release::of(&bundle)) {
            return Ok(begun);
        }
        let claim = self.replication.claim(&index.name).await?;
        match self.admission.install(path, bundle, Route::Push(caller), Retry::Yes).await? {
            Some(record) => self.transactions.spawn(claim, record),
            None => begun.already_installed = self.unchanged(&index).ok,
        }
        Ok(begun)
    }

    /// Tells the device that `caller` has applied all that they could of their push. [`Self::bundle`] tells how it
    /// ends. A push that has ended already is left alone.
    pub fn finish_push(&self, name: &str, caller: &Caller) -> Result<(), Error> {
        self.claims.finish_push(name, caller)
    }

    /// Begins to go back to version `to`, or to the version before the installed one, with the rights of `caller`.
    /// Returns the version that it is going to; [`Self::bundle`] tells how that ends.
    pub async fn rollback(&self, name: &str, to: Option<u64>, caller: Caller) -> Result<u64, Error> {
        let claim = self.replication.claim(name).await?;
        let (record, version) = self.admission.rollback(name, to, caller).await?;
        self.journal_and_run(claim, record).await.map(|_| version)
    }

    /// Deletes a bundle's objects with the rights of `caller`, and returns when that is done.
    pub async fn remove(&self, name: &str, caller: Caller) -> Result<(), Error> {
        let claim = self.replication.claim(name).await?;
        let record = self.admission.removal(name, caller).await?;
        let outcome = joined(self.journal_and_run(claim, record).await?).await;
        if outcome.ok { Ok(()) } else { Err(Error::Invalid(outcome.reason)) }
    }

    /// In a task, so that a caller who hangs up cannot leave a journalled change that nothing runs.
    async fn journal_and_run(&self, claim: Claim, record: Record) -> Result<JoinHandle<Outcome>, Error> {
        let transactions = self.transactions.clone();
        joined(tokio::spawn(async move {
            transactions.history.save(claim.name(), &record).await?;
            Ok(tokio::spawn(async move { transactions.run(claim, record).await }))
        }))
        .await
    }

    fn unchanged(&self, Index { name, version, .. }: &Index) -> Outcome {
        let text = format!("version {version} of {name} is already installed");
        self.events.record("BundleUnchanged", true, &text);
        Outcome::new(true, text, Some((name, *version)))
    }
}
