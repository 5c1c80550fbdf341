//! Rounds of reading the Leases, renewing this node's, and ending the terms of nodes that have fallen silent.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::{NAMESPACE, RequestError, WasmOperator};
use hibernal_base::{Backoff, Digest};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use tokio::time::{sleep, timeout};

use crate::holder::{Cleanup, Hold, LEASE, LeaseHolder, Verdict, Write};
use crate::lease::{Endpoint, Leases, NodeInfo, NodeLease, code};
use crate::server::Listener;
use crate::{Demands, Member, Nodes, Settings, View, address, now};

/// The time between rounds. A node among others renews its Lease in each.
const RENEW_EVERY: Duration = Duration::from_secs(5);
/// The same for a lone node, which only reads. It is below [`LEASE`], so that no write has to wait for a round.
const LOOK_EVERY: Duration = Duration::from_secs(15);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Between rounds that were asked for.
const LEAST_PAUSE: Duration = Duration::from_millis(100);
/// Short enough to try another connection within the Lease. A lone node can be patient with a slow datastore.
const ROUND_LIMIT: Duration = Duration::from_secs(8);
/// kine may report a version from its last poll of the database, so a lower one counts only if it lasts this long.
const VERSION_LAG: Duration = Duration::from_secs(2);
const RELEASE_LIMIT: Duration = Duration::from_secs(4);
/// How long a node waits for an operator's last requests to land, before it gives the operator up of its own accord.
pub const DRAIN: Duration = Duration::from_secs(2);

/// Joins the cluster as soon as the API server answers, and stays a member until [`Nodes::leave`].
pub async fn keep_membership(nodes: Arc<Nodes>) {
    let mut rounds = Rounds {
        lease_holder: LeaseHolder::new(nodes.name().to_owned(), holder(&nodes.settings)),
        leases: Leases::new(nodes.client.clone()),
        node: None,
        listener: None,
        accompanied: false,
        complaints: Vec::new(),
        nodes: nodes.clone(),
    };
    tokio::select! {
        () = rounds.repeat() => {}
        () = watch_deadline(&nodes) => {}
        () = nodes.leaving.notified() => {}
    }
    // The view stays, so that the daemon does not take its operators apart on the way out.
    nodes.permit.lock().revoke();
    if let Some(view) = nodes.view().filter(|view| view.me().info.visitor || view.peers().next().is_some()) {
        let _ = timeout(RELEASE_LIMIT, rounds.release_lease(view.me())).await;
    }
    nodes.left.notify_one();
}

/// What this daemon signs its Lease with. No other has its second part: a data directory is locked by one daemon.
fn holder(Settings { node, data_dir, .. }: &Settings) -> String {
    let [machine, boot] =
        ["/etc/machine-id", "/proc/sys/kernel/random/boot_id"].map(|it| fs::read(it).unwrap_or_default());
    let folder = data_dir.metadata().map(|it| [it.dev(), it.ino()]).unwrap_or_default().map(u64::to_le_bytes);
    let digest = |parts: &[&[u8]]| Digest::of(&parts.concat()).hex()[..16].to_owned();
    let installation = digest(&[&machine, node.as_bytes(), data_dir.as_os_str().as_encoded_bytes()]);
    format!("{installation}.{}", digest(&[&boot, folder.as_flattened()]))
}

/// Withdraws the view when the tenure runs out, which is likely to be while a round hangs.
async fn watch_deadline(nodes: &Nodes) {
    let mut views = nodes.views();
    loop {
        let end = nodes.permit.lock().runs_until();
        let left = end.filter(|_| views.borrow_and_update().is_some()).map(|end| end.saturating_sub(now()));
        if left == Some(Duration::ZERO) {
            tracing::warn!("this node has lost its Lease, so its operators stop");
            nodes.view.send_replace(None);
        }
        // A lone node's deadline is set in the middle of a round, and the timers do not count suspended time.
        let _ = timeout(left.map_or(LOOK_EVERY, |left| left.min(RENEW_EVERY)), views.changed()).await;
    }
}

struct Rounds {
    nodes: Arc<Nodes>,
    lease_holder: LeaseHolder,
    leases: Leases,
    /// This node's Node, without what is not needed. The outer is absent until it has been looked for.
    node: Option<Option<Node>>,
    listener: Option<Listener>,
    /// Whether the last reading showed another member.
    accompanied: bool,
    /// What has gone wrong in this round. Only what is new is logged.
    complaints: Vec<String>,
}

impl Rounds {
    async fn repeat(&mut self) {
        let (mut backoff, mut was_starting) = (Backoff::new(2 * LEAST_PAUSE, RETRY_AFTER), true);
        loop {
            let (began, before) = (now(), std::mem::take(&mut self.complaints));
            let limit = if self.accompanied { ROUND_LIMIT } else { LEASE };
            let late = || Err("the API server did not answer in time".to_owned());
            let outcome = timeout(limit, Box::pin(self.round(began))).await.unwrap_or_else(|_| late());
            self.complaints.extend(outcome.clone().err());
            let has_started = std::mem::replace(&mut was_starting, self.nodes.is_starting()) && !was_starting;
            for complaint in self.complaints.iter().filter(|complaint| has_started || !before.contains(complaint)) {
                match outcome.as_ref().err() == Some(complaint) && self.nodes.is_starting() {
                    true => tracing::info!("starting: {complaint}"),
                    false => tracing::warn!("{complaint}"),
                }
            }
            outcome.is_err().then(|| self.nodes.versions.lock().outage());
            self.nodes.round.send_replace((began, outcome.clone().err()));
            outcome.is_ok().then(|| backoff.reset());
            sleep(LEAST_PAUSE).await;
            let due = began + outcome.unwrap_or_else(|_| backoff.pause());
            let _ = timeout(due.saturating_sub(now()), self.nodes.hurry.notified()).await;
        }
    }

    /// Returns the time from this round to the next.
    async fn round(&mut self, began: Duration) -> Result<Duration, String> {
        let (nodes, demands) = (self.nodes.clone(), self.nodes.demands.lock().clone());
        let Demands { named, selective } = demands.clone().unwrap_or_default();
        let known = *nodes.versions.lock();
        let mut listed = self.list().await?;
        if listed.as_ref().and_then(|(_, version)| *version).is_some_and(|version| known.are_ahead_of(version)) {
            sleep(VERSION_LAG).await;
            listed = self.list().await?;
        }
        let (allowed, (mut leases, version)) = (listed.is_some(), listed.unwrap_or_default());
        if version.is_some_and(|version| nodes.versions.lock().went_back(known, version)) {
            tracing::warn!("the datastore has gone back in time, so all operators start again and list anew");
            self.lease_holder.start_over(&mut nodes.permit.lock());
        }
        self.accompanied = leases.iter().any(|lease| lease.accompanies(nodes.name(), nodes.settings.visitor));
        if self.accompanied {
            nodes.permit.lock().accompany(now() + LEASE);
        }
        let info = self.info(selective).await?;

        let verdict = self.lease_holder.judge(&leases, &named, info, &mut nodes.permit.lock(), now());
        if nodes.tenure().is_none() {
            nodes.view.send_if_modified(|view| view.take().is_some());
        }
        let hold = match verdict {
            Verdict::Hold(hold) => hold,
            Verdict::Displaced(contest) => {
                self.listener = None;
                if let Some(lease) = contest {
                    let _ = self.leases.write(&lease).await;
                }
                let name = nodes.name();
                let is_clone = |lease: &NodeLease| lease.node == name && self.lease_holder.is_clone(lease);
                let clone = ", and has the same machine id and data directory, as on a cloned disk";
                let clone = if leases.iter().any(is_clone) { clone } else { "" };
                self.complaints.push(format!(
                    "another hibernald is also named {name:?}{clone}, so this one runs nothing; give each its own --node-name"
                ));
                return Ok(RENEW_EVERY);
            }
        };
        let stored = allowed && self.write(&hold).await?;
        let tenure = self.lease_holder.confirm(&hold, stored, &mut nodes.permit.lock(), began, now());

        let cleanup = match nodes.settings.visitor {
            true => Cleanup::default(),
            false => self.lease_holder.cleanup(&leases, demands.as_ref().map(|_| &named), now()),
        };
        leases.retain(|lease| lease.node != hold.lease.node);
        let own = leases.partition_point(|lease| lease.node < hold.lease.node);
        leases.insert(own, hold.lease);
        self.publish(tenure, leases, began);

        // Another node may be first with any of these, which serves as well.
        for lease in &cleanup.end {
            if self.leases.write(lease).await.is_ok() {
                tracing::warn!("node {:?} has stopped renewing its Lease, so its operators move", lease.node);
                nodes.hurry.notify_one();
            }
        }
        for lease in &cleanup.delete {
            let _ = self.leases.delete(lease).await;
        }
        let quiet = hold.alone && named.iter().all(|node| node == nodes.name());
        let pause = if quiet { LOOK_EVERY } else { RENEW_EVERY };
        Ok(cleanup.next.map_or(pause, |next| pause.min(next.saturating_sub(began))))
    }

    /// The Leases, or none if this daemon has been given the rights of a single node only.
    async fn list(&mut self) -> Result<Option<(Vec<NodeLease>, Option<u64>)>, String> {
        let mut listed = self.leases.list().await;
        let forbidden = |listed: &kube::Result<_>| listed.as_ref().err().and_then(code) == Some(403);
        // An API server that is starting forbids everything, so see first that it has loaded this daemon's rights.
        if forbidden(&listed) && !self.accompanied {
            let operators = Api::<WasmOperator>::all(self.nodes.client.clone());
            if operators.list_metadata(&ListParams::default().limit(1)).await.is_ok() {
                listed = self.leases.list().await;
                if forbidden(&listed) {
                    self.complaints.push(format!(
                        "hibernald may not list the Leases in {NAMESPACE}, so it must be the cluster's only one"
                    ));
                    return Ok(None);
                }
            }
        }
        listed.map(Some).map_err(|error| RequestError::to("read the nodes' Leases")(error).to_string())
    }

    /// Returns whether the datastore has the lease.
    async fn write(&mut self, hold: &Hold) -> Result<bool, String> {
        let written = match hold.write {
            Write::No => return Ok(true),
            Write::Must => self.leases.write(&hold.lease).await,
            Write::Try => match timeout(ROUND_LIMIT, self.leases.write(&hold.lease)).await {
                Ok(written) => written,
                Err(_) => return Ok(false),
            },
        };
        let Err(error) = written else { return Ok(true) };
        let complaint = RequestError::to("write this node's Lease")(error).to_string();
        if hold.write == Write::Must {
            return Err(complaint);
        }
        self.complaints.push(complaint);
        Ok(false)
    }

    async fn info(&mut self, selective: bool) -> Result<NodeInfo, String> {
        let (nodes, settings) = (self.nodes.clone(), &self.nodes.settings);
        if self.accompanied || selective || self.node.is_none() {
            match (address::read_node(&nodes.client, nodes.name()).await, &mut self.node) {
                (Ok(Some(mut node)), known) => {
                    (node.metadata.managed_fields, node.metadata.annotations, node.spec) = (None, None, None);
                    node.status.iter_mut().for_each(|status| status.images = None);
                    *known = Some(Some(node));
                }
                // Labels that were read stay, so that no hiccup moves operators.
                (Ok(None), known) => drop(known.get_or_insert(None)),
                (Err(error), None) => return Err(RequestError::to("read this node's labels")(error).to_string()),
                (Err(_), Some(_)) => {}
            }
        }
        let labels = address::labels(nodes.name(), self.node.as_ref().and_then(Option::as_ref));
        let (module_dirs, manages, visitor) = (settings.module_dirs.clone(), settings.manages, settings.visitor);
        let endpoint = self.endpoint().await.inspect_err(|complaint| self.complaints.push(complaint.clone()));
        Ok(NodeInfo { labels, module_dirs, manages, visitor, endpoint: endpoint.ok().flatten() })
    }

    /// Listens for other nodes while there are any.
    async fn endpoint(&mut self) -> Result<Option<Endpoint>, String> {
        if !self.accompanied || self.nodes.settings.visitor {
            self.listener = None;
            return Ok(None);
        }
        let settings = &self.nodes.settings;
        let given = settings.peer_addr.map(|address| address.ip());
        let mut internal = address::internal_addresses(self.node.as_ref().and_then(Option::as_ref));
        internal.retain(|address| address.is_ipv4() || given.is_none_or(|given| given.is_ipv6()));
        let address = match given.filter(|given| !given.is_unspecified()).or(internal.first().copied()) {
            Some(address) => address,
            None => address::facing(&settings.server).await.ok_or("this node has no address; give --peer-addr")?,
        };
        let wanted = settings.peer_addr.unwrap_or(SocketAddr::new(address, 0));
        self.listener.take_if(|listener| listener.address.ip() != wanted.ip());
        let listener = match &mut self.listener {
            Some(listener) => listener,
            none => none.insert(Listener::open(&self.nodes, wanted).await?),
        };
        Ok(Some(Endpoint {
            address: SocketAddr::new(address, listener.address.port()),
            certificate: listener.certificate,
        }))
    }

    fn publish(&self, tenure: crate::Tenure, leases: Vec<NodeLease>, as_of: Duration) {
        let (held, void): (Vec<_>, Vec<_>) = leases.into_iter().partition(|lease| lease.term.is_some());
        let name = self.nodes.name();
        let member = |lease: NodeLease| Member {
            available: lease.node == name
                || (lease.duration >= LEASE && self.lease_holder.silence(&lease.node, now()) < LEASE),
            name: lease.node,
            term: lease.term.unwrap_or_default(),
            info: lease.info,
        };
        let members: Vec<_> = held.into_iter().map(member).collect();
        let own = members.iter().position(|member| member.name == name).expect("its lease was put among them");
        let view = View { tenure, members, own, departed: void.into_iter().map(|lease| lease.node).collect(), as_of };
        let names = |view: &View| view.peers().map(|peer| peer.name.clone()).collect::<Vec<_>>();
        let now_with = names(&view);
        let before = self.nodes.view.send_replace(Some(Arc::new(view)));
        if before.as_deref().map(names).unwrap_or_default() != now_with {
            tracing::info!("the other nodes are now {now_with:?}");
            // They may be waiting to learn where this node listens, and it where they do.
            self.nodes.hurry.notify_one();
        }
    }

    async fn release_lease(&self, me: &Member) -> kube::Result<()> {
        let own = |lease: &NodeLease| lease.term.as_ref() == Some(&me.term) && self.lease_holder.holds(lease);
        let Some(lease) = self.leases.list().await?.0.into_iter().find(own) else { return Ok(()) };
        let named = self.nodes.demands.lock().as_ref().is_none_or(|demands| demands.named.contains(&me.name));
        match (me.info.visitor, named) {
            // A node may be back in a moment, and then it resumes.
            (false, _) => self.leases.write(&NodeLease { duration: Duration::from_secs(1), ..lease }).await,
            (true, false) => self.leases.delete(&lease).await,
            (true, true) => {
                sleep(DRAIN).await;
                self.leases.write(&NodeLease::void(&lease.node, lease.version)).await
            }
        }
    }
}
