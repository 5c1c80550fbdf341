//! Several nodes: who is a member, which of them runs what, and how they reach each other.
//!
//! The invariant: no node ends another's term, and so no node takes its operators, while [`Nodes::confirm`] can still
//! succeed there. `keeper.rs` has the rules.

mod accept;
mod address;
mod door;
mod files;
mod keeper;
mod lease;
mod membership;
mod peer;
mod permit;
pub mod placement;
mod tls;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub use accept::accept;
pub use address::own_addresses;
pub use door::{Body, Response, json_response, status_response};
pub use keeper::{IN_FLIGHT, LEASE};
pub use lease::{Card, Door, NAMESPACE};
pub use membership::DRAIN;
pub use peer::{PeerError, empty};
pub use permit::{Tenure, now};
pub use tls::{Identity, provider};

/// Who this node is.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Its name, which no other node may have.
    pub node: String,
    /// The daemon's data directory. With the machine's id, it tells a restart from a second daemon of this name.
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

/// A node whose term has not been ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// What the status of its operators says under `lease`.
    pub term: String,
    /// False once it has said that it stops, or has been silent for [`LEASE`].
    pub available: bool,
    /// What it says of itself.
    pub card: Card,
}

impl Member {
    /// What placement needs of it.
    pub fn for_placement(&self) -> placement::Node<'_> {
        let Card { labels, module_dirs, visitor, .. } = &self.card;
        placement::Node { labels, module_dirs, available: self.available, visitor: *visitor }
    }
}

/// The cluster as this node last read it.
#[derive(Clone, Debug)]
pub struct View {
    /// This node's present tenure.
    pub tenure: Tenure,
    /// Every member, in the order of their names.
    pub members: Vec<Member>,
    /// This node's place among them.
    pub own: usize,
    /// The nodes whose last term has been ended.
    pub departed: BTreeSet<String>,
    /// By [`now`], a moment before the Leases were read.
    pub as_of: Duration,
}

impl View {
    /// This node.
    pub fn me(&self) -> &Member {
        &self.members[self.own]
    }

    /// The other members that this node works with, which leaves out visitors.
    pub fn peers(&self) -> impl Iterator<Item = &Member> {
        let me = self.me();
        self.members.iter().filter(|member| member.name != me.name && !member.card.visitor && !me.card.visitor)
    }

    /// The member of this name.
    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }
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
    settings: Settings,
    client: kube::Client,
    permit: Mutex<permit::Permit>,
    /// Absent between tenures.
    view: watch::Sender<Option<Arc<View>>>,
    /// Absent until the operators have been read.
    demands: Mutex<Option<Demands>>,
    /// Asks for a round ahead of its time.
    hurry: Notify,
    /// When the last finished round began, and why it failed.
    round: watch::Sender<(Duration, Option<String>)>,
    leaving: Notify,
    left: Notify,
    identity: Mutex<Option<Arc<Identity>>>,
    routes: door::Routes,
}

impl Nodes {
    /// Joins the cluster in the background, as soon as the API server answers.
    pub fn start(settings: Settings, client: kube::Client) -> Arc<Self> {
        let this = Arc::new(Self {
            settings,
            client,
            permit: Mutex::default(),
            view: watch::Sender::new(None),
            demands: Mutex::default(),
            hurry: Notify::new(),
            round: watch::Sender::default(),
            leaving: Notify::new(),
            left: Notify::new(),
            identity: Mutex::default(),
            routes: door::Routes::default(),
        });
        tokio::spawn(membership::run(this.clone()));
        this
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
}
