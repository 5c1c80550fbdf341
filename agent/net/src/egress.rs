//! A guest's way out: the lookups and connections that its [`Policy`] allows.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::destination::own_addresses;
use crate::rules::{literal, normalised};
use crate::{Denial, NetError, Policy, Stream, relay};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address of a name is tried before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// The most addresses that are taken from one answer.
const MAX_ADDRESSES: usize = 16;
/// How many answers are remembered, for a guest that resolves a name and then connects to an address.
const REMEMBERED: usize = 256;

/// The system's resolver blocks a thread, and other work needs those too.
static RESOLVERS: Semaphore = Semaphore::const_new(4);

/// A task that serves a guest.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// What the cluster says about a name.
#[derive(Debug, PartialEq)]
pub enum InCluster {
    /// It is a Service's. With no addresses, it does not exist.
    Addresses(Vec<IpAddr>),
    /// The system's resolver is to be asked for this name.
    Outside(String),
}

/// What a guest's network needs from whoever runs the guest.
pub trait Owner: Send + Sync + 'static {
    /// Runs `task` until it or the guest ends.
    fn spawn(&self, task: Task);
    /// The guest did or was given outside work.
    fn work(&self);
    /// The guest asked for `destination`, which is printable.
    fn denied(&self, destination: &str, denial: &Denial);
    /// Looks for `name`, which the policy allows to be resolved, among the cluster's Services.
    fn find_service<'a>(&'a self, name: &'a str) -> Pin<Box<dyn Future<Output = io::Result<InCluster>> + Send + 'a>>;
    /// The certificate authorities that the guest trusts, in PEM.
    fn authorities(&self) -> io::Result<Vec<u8>>;
}

/// Why a lookup or connection failed, for a program and for a person.
#[derive(Debug)]
pub(crate) struct Fault(pub(crate) NetError, pub(crate) String);

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::ConnectionRefused => NetError::Refused,
            ErrorKind::TimedOut => NetError::TimedOut,
            _ => NetError::Unreachable,
        };
        Self(kind, error.to_string())
    }
}

pub(crate) struct Egress {
    policy: Policy,
    pub(crate) owner: Box<dyn Owner>,
    /// Addresses that the guest was given, and for which names. The newest is last.
    resolved: Mutex<VecDeque<(IpAddr, Box<str>)>>,
    /// One lookup at a time, so that no guest takes all the resolvers.
    resolving: Semaphore,
}

fn own() -> Option<Vec<IpAddr>> {
    own_addresses().ok()
}

impl Egress {
    pub(crate) fn new(policy: Policy, owner: impl Owner) -> Self {
        Self { policy, owner: Box::new(owner), resolved: Mutex::default(), resolving: Semaphore::new(1) }
    }

    fn deny(&self, destination: impl ToString, denial: &Denial) -> Fault {
        self.owner.denied(&destination.to_string(), denial);
        Fault(NetError::Denied, denial.to_string())
    }

    /// The addresses that pass `check`, or the most telling denial if none does.
    fn sift<T>(
        &self,
        destination: &str,
        addresses: Vec<IpAddr>,
        check: impl Fn(IpAddr) -> Result<T, Denial>,
    ) -> Result<Vec<(IpAddr, T)>, Fault> {
        let (mut passed, mut denial) = (Vec::new(), Denial::Unlisted);
        for address in addresses {
            match check(address) {
                Ok(value) => passed.push((address, value)),
                Err(Denial::Unlisted) => {}
                Err(protected) => denial = protected,
            }
        }
        if passed.is_empty() { Err(self.deny(destination, &denial)) } else { Ok(passed) }
    }

    /// Allows an address that a rule covers, or that the lookup of an allowed name gave.
    pub(crate) fn admit(&self, to: SocketAddr) -> Result<(), Fault> {
        let mut outcome = self.policy.check(None, to, own);
        for (_, name) in self.resolved.lock().iter().filter(|(address, _)| *address == to.ip().to_canonical()) {
            if outcome == Err(Denial::Unlisted) {
                outcome = self.policy.check(Some(name), to, own);
            }
        }
        outcome.map_err(|denial| self.deny(to, &denial))
    }

    async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, Fault> {
        if name == "localhost" {
            return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
        }
        self.owner.work();
        let ask = async {
            let _turn = self.resolving.acquire().await;
            let name = match self.owner.find_service(name).await? {
                InCluster::Addresses(found) => return Ok(found),
                InCluster::Outside(name) => name,
            };
            let (resolver, query) = (RESOLVERS.acquire().await, (name, 0));
            let found = tokio::task::spawn_blocking(move || (query.to_socket_addrs(), resolver).0).await;
            let found =
                found.map_err(io::Error::from)?.map_err(|error| Fault(NetError::UnknownName, error.to_string()))?;
            Ok::<_, Fault>(found.map(|found| found.ip()).collect())
        };
        let found = timeout(LOOKUP_TIMEOUT, ask).await;
        let found = found.map_err(|_| Fault(NetError::TimedOut, "no name server answered".into()))??;
        if found.is_empty() {
            return Err(Fault(NetError::UnknownName, "no Service has that name and an address".into()));
        }
        Ok(found.iter().take(MAX_ADDRESSES).map(IpAddr::to_canonical).collect())
    }

    /// The allowed addresses of `host`, each with its allowed ports.
    pub(crate) async fn lookup(&self, host: &str) -> Result<Vec<(IpAddr, Vec<u16>)>, Fault> {
        if let Some(address) = literal(host) {
            return Ok(vec![(address, self.policy.ports(None, address, own).unwrap_or_default())]);
        }
        let name = name_of(host)?;
        let ports = |address| self.policy.ports(Some(&name), address, own);
        let found = if name == "localhost" {
            // It also names the guest's own listeners, so it is never denied.
            self.sift(&name, self.resolve(&name).await?, |address| Ok(ports(address).unwrap_or_default()))?
        } else if self.policy.may_resolve(&name, None) {
            self.sift(&name, self.resolve(&name).await?, ports)?
        } else {
            return Err(self.deny(&name, &Denial::Unlisted));
        };
        let mut resolved = self.resolved.lock();
        for (address, _) in &found {
            let entry = (*address, name.as_str().into());
            resolved.retain(|other| *other != entry);
            if resolved.len() == REMEMBERED {
                resolved.pop_front();
            }
            resolved.push_back(entry);
        }
        Ok(found)
    }

    /// Connects to a name or an address. The addresses that were checked are the ones that are used.
    pub(crate) async fn dial(&self, host: &str, port: u16) -> Result<TcpStream, Fault> {
        if let Some(address) = literal(host) {
            self.admit((address, port).into())?;
            return self.connect(vec![(address, port).into()]).await;
        }
        let name = name_of(host)?;
        let destination = format!("{name}:{port}");
        if !self.policy.may_resolve(&name, Some(port)) {
            return Err(self.deny(destination, &Denial::Unlisted));
        }
        let check = |address| self.policy.check(Some(&name), (address, port).into(), own);
        let allowed = self.sift(&destination, self.resolve(&name).await?, check)?;
        self.connect(allowed.into_iter().map(|(address, ())| (address, port).into()).collect()).await
    }

    async fn connect(&self, addresses: Vec<SocketAddr>) -> Result<TcpStream, Fault> {
        self.owner.work();
        let (mut attempts, mut untried) = (JoinSet::new(), addresses.into_iter());
        let mut failure = io::Error::from(ErrorKind::TimedOut);
        loop {
            if let Some(address) = untried.next() {
                attempts.spawn(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)));
            }
            tokio::select! {
                ended = attempts.join_next() => match ended {
                    Some(Ok(Ok(Ok(socket)))) => return Ok(relay::tuned(socket)),
                    Some(Ok(Ok(Err(error)))) => failure = error,
                    Some(_) => {}
                    None => return Err(failure.into()),
                },
                () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
            }
        }
    }

    /// Opens `far` towards an address that was admitted, and carries its bytes.
    pub(crate) async fn carry(self: Arc<Self>, far: Stream, to: SocketAddr) {
        let connected = tokio::select! {
            connected = self.connect(vec![to]) => connected,
            () = far.abandoned() => return,
        };
        match connected {
            Ok(socket) => {
                far.open();
                relay::relay(far, socket, None, || self.owner.work()).await;
            }
            Err(Fault(error, _)) => far.fail(error),
        }
    }
}

fn name_of(host: &str) -> Result<String, Fault> {
    normalised(host).ok_or_else(|| Fault(NetError::UnknownName, "that is not a host name".into()))
}
