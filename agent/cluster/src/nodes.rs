//! This node's part in the cluster, as the rest of the daemon sees it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hibernal_base::Digest;
use hibernal_tls::Identity;
use http::Request;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::routes::{Response, Routes};
use crate::versions::Versions;
use crate::{Tenure, View, now, permit};

/// Who this node is.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Its name, which no other node may have.
    pub node: String,
    /// The daemon's data directory. With the machine's id, it tells a clone from a second daemon of this name.
    pub data_dir: PathBuf,
    /// The folders that its `file://` URLs may point into.
    pub module_dirs: Vec<PathBuf>,
    /// Whether it can serve the management API.
    pub manages: bool,
    /// A visitor, such as a workstation, runs only the operators that name it. It ends no other node's term and
    /// exchanges nothing with them, so a node that has only visitors is still alone.
    pub visitor: bool,
    /// Where to listen for other nodes. An unspecified address follows the node's; port 0 takes any.
    pub peer_addr: Option<SocketAddr>,
    /// The API server's URL.
    pub server: http::Uri,
}

/// What the operators' resources ask of the membership.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demands {
    /// The nodes that their status names.
    pub named: BTreeSet<String>,
    /// Whether any has a selector. If none does, a lone node need not follow its labels.
    pub selective: bool,
}

/// This node's part in the cluster.
pub struct Nodes {
    pub(crate) settings: Settings,
    pub(crate) client: kube::Client,
    pub(crate) permit: Mutex<permit::Permit>,
    /// Absent between tenures.
    pub(crate) view: watch::Sender<Option<Arc<View>>>,
    /// Absent until the operators have been read.
    pub(crate) demands: Mutex<Option<Demands>>,
    /// Asks for a round ahead of its time.
    pub(crate) hurry: Notify,
    /// When the last finished round began, and why it failed.
    pub(crate) round: watch::Sender<(Duration, Option<String>)>,
    pub(crate) versions: Mutex<Versions>,
    started: Duration,
    pub(crate) leaving: Notify,
    pub(crate) left: Notify,
    identity: Mutex<Option<Arc<Identity>>>,
    pub(crate) routes: Routes,
}

impl Nodes {
    /// A node that is no member until [`keep_membership`](crate::keep_membership) runs.
    pub fn new(settings: Settings, client: kube::Client) -> Arc<Self> {
        Arc::new(Self {
            settings,
            client,
            permit: Mutex::default(),
            view: watch::Sender::new(None),
            demands: Mutex::default(),
            hurry: Notify::new(),
            round: watch::Sender::default(),
            versions: Mutex::default(),
            started: permit::now(),
            leaving: Notify::new(),
            left: Notify::new(),
            identity: Mutex::default(),
            routes: Routes::default(),
        })
    }

    /// Whether the daemon has only just started. An API server that boots beside it is then no cause for a warning.
    pub fn is_starting(&self) -> bool {
        permit::now() < self.started + Duration::from_secs(180)
    }

    /// This node's name.
    pub fn name(&self) -> &str {
        &self.settings.node
    }

    /// The present tenure, by the clock at this very moment. A lone node's does not run out.
    pub fn tenure(&self) -> Option<Tenure> {
        let permit = self.permit.lock();
        permit.tenure(now())
    }

    /// Succeeds if an operator may send a write now. A lone node that has not looked lately first makes sure that it
    /// is still alone.
    pub async fn confirm(&self) -> Result<(), String> {
        if !self.permit.lock().may_write(now()) && self.tenure().is_some() {
            self.refresh().await?;
        }
        if self.permit.lock().may_write(now()) { Ok(()) } else { Err("this node has not renewed its Lease".into()) }
    }

    /// Reads the Leases again, and returns when the view is newer than the call.
    pub async fn refresh(&self) -> Result<(), String> {
        let (asked, mut rounds) = (now(), self.round.subscribe());
        self.hurry.notify_one();
        let ended = rounds.wait_for(|(began, _)| *began >= asked).await.expect("the sender is in self");
        ended.1.clone().map_or(Ok(()), Err)
    }

    /// Notes a resource version that the API server has sent to this node.
    pub fn saw_version(&self, version: &str) {
        self.versions.lock().heard(version);
    }

    /// After an outage: checks that the datastore still has all that this node has seen, and ends the tenure if not.
    pub async fn reconnected(&self) -> Result<(), String> {
        self.versions.lock().outage();
        if self.view().is_some() { self.refresh().await } else { Ok(()) }
    }

    /// The cluster, unless this node is between tenures.
    pub fn view(&self) -> Option<Arc<View>> {
        self.view.borrow().clone()
    }

    /// Every new [`view`](Self::view).
    pub fn views(&self) -> watch::Receiver<Option<Arc<View>>> {
        self.view.subscribe()
    }

    async fn view_where(&self, wanted: impl Fn(Option<&View>) -> bool) -> Option<Arc<View>> {
        self.views().wait_for(|view| wanted(view.as_deref())).await.expect("the sender is in self").clone()
    }

    /// Waits for a tenure.
    pub async fn joined(&self) -> Arc<View> {
        self.view_where(|view| view.is_some()).await.expect("that was the condition")
    }

    /// Waits until `tenure` is over.
    pub async fn ended(&self, tenure: Tenure) {
        self.view_where(|view| view.is_none_or(|view| view.tenure != tenure)).await;
    }

    /// Runs `work` until `tenure` is over. It is not polled once more after that, even by a process that was frozen.
    pub async fn during<T>(&self, tenure: Tenure, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        let fenced = std::future::poll_fn(|cx| match self.tenure() == Some(tenure) {
            true => work.as_mut().poll(cx),
            false => std::task::Poll::Pending,
        });
        tokio::select! {
            done = fenced => Some(done),
            () = self.ended(tenure) => None,
        }
    }

    /// Waits until the tenure or any member is no longer as in `before`.
    pub async fn changed(&self, before: Option<&View>) {
        let same = |a: &View, b: &View| a.tenure == b.tenure && a.members == b.members;
        self.view_where(|view| view.zip(before).map_or(view.is_some() != before.is_some(), |(a, b)| !same(a, b))).await;
    }

    /// Says what the operators' resources ask for, once all of them have been read.
    pub fn demand(&self, demands: Demands) {
        let mut known = self.demands.lock();
        if known.as_ref() != Some(&demands) {
            *known = Some(demands);
            self.hurry.notify_one();
        }
    }

    /// Ends the tenure for good, and tells the other nodes that they need not wait out the Lease.
    pub async fn leave(&self) {
        self.leaving.notify_one();
        self.left.notified().await;
    }

    /// Gives `handler` the other nodes' requests whose paths begin with `prefix`.
    pub fn route<Answer>(&self, prefix: &str, handler: impl Fn(Request<Incoming>) -> Answer + Send + Sync + 'static)
    where
        Answer: Future<Output = Response> + Send + 'static,
    {
        self.routes.0.lock().push((prefix.to_owned(), Arc::new(move |request| handler(request).boxed())));
    }

    /// The certificate by which the other nodes know this one. A lone node never needs one.
    pub(crate) fn identity(&self) -> Result<Arc<Identity>, rcgen::Error> {
        match &mut *self.identity.lock() {
            Some(identity) => Ok(identity.clone()),
            none => Ok(none.insert(Identity::generate("hibernald")?.into()).clone()),
        }
    }

    /// Waits until no member has this certificate.
    pub(crate) async fn disowned(&self, certificate: Digest) {
        self.view_where(|view| !is_known(view, certificate)).await;
    }
}

pub(crate) fn is_known(view: Option<&View>, certificate: Digest) -> bool {
    let mut endpoints = view.into_iter().flat_map(View::peers).filter_map(|peer| peer.info.endpoint);
    endpoints.any(|endpoint| endpoint.certificate == certificate)
}
