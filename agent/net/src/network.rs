//! Where a guest's connections and lookups go.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::egress::{Egress, Fault};
use crate::entrance::{Inside, permit};
use crate::listener::Backlog;
use crate::{DIALER, Entrance, GATEWAY, Listener, MAX_SOCKETS, NetError, Owner, Policy, Stream, dialer};

/// The most connections and lookups, counting those that the guest has closed and the far end has yet to.
const MAX_CONNECTIONS: usize = 2 * MAX_SOCKETS;

const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// The addresses of a name, once they are known.
pub type Lookup = oneshot::Receiver<Result<Vec<IpAddr>, NetError>>;

/// One guest's network: its gateway, its own listeners, and what its policy allows.
pub struct Network {
    gateway: Box<dyn Fn(Stream) + Send + Sync>,
    inside: Arc<Inside>,
    egress: Option<Arc<Egress>>,
}

impl Network {
    /// A network with no way out, in which `gateway` receives the far end of each connection to [`GATEWAY`].
    pub fn new(gateway: impl Fn(Stream) + Send + Sync + 'static) -> Self {
        let (sockets, connections) = (Semaphore::new(MAX_SOCKETS).into(), Semaphore::new(MAX_CONNECTIONS).into());
        let inside = Arc::new(Inside { listeners: Mutex::default(), sockets, connections });
        Self { gateway: Box::new(gateway), inside, egress: None }
    }

    /// Adds a way out, to where `policy` allows.
    pub fn with_egress(self, policy: Policy, owner: impl Owner) -> Self {
        Self { egress: Some(Arc::new(Egress::new(policy, owner))), ..self }
    }

    /// The way in.
    pub fn entrance(&self) -> Entrance {
        Entrance(Arc::downgrade(&self.inside))
    }

    /// Fails at once if `to` is denied. A connection that leaves the network is made in the background; see
    /// [`Stream::opened`].
    pub fn connect(&self, to: SocketAddr) -> Result<Stream, NetError> {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let (near, far) = self.inside.pair()?;
        match (self.inside.backlog(to.port()).filter(|_| to.ip().is_loopback()), &self.egress) {
            _ if to == GATEWAY => (self.gateway)(far),
            (_, Some(egress)) if to == DIALER => {
                egress.owner.spawn(Box::pin(dialer::serve(egress.clone(), self.entrance(), far)));
            }
            (Some(backlog), _) => backlog.push(far),
            (None, Some(egress)) => {
                egress.admit(to).map_err(|Fault(error, _)| error)?;
                far.hold();
                egress.owner.spawn(Box::pin(egress.clone().carry(far, to)));
            }
            (None, None) => return Err(NetError::Refused),
        }
        Ok(near)
    }

    /// Starts to find the addresses of `name` that the guest may connect to.
    pub fn lookup(&self, name: String) -> Result<Lookup, NetError> {
        let (egress, place) = (self.egress.as_ref().ok_or(NetError::Denied)?, permit(&self.inside.connections)?);
        if name.len() > 256 {
            return Err(NetError::UnknownName);
        }
        let ((reply, lookup), asked) = (oneshot::channel(), egress.clone());
        egress.owner.spawn(Box::pin(async move {
            let found = asked.lookup(&name).await.map_err(|Fault(error, _)| error);
            drop(place);
            let _ = reply.send(found.map(|found| found.into_iter().map(|(address, _)| address).collect()));
        }));
        Ok(lookup)
    }

    /// Listens on `port`, or on a free one if it is 0.
    pub fn listen(&self, port: u16) -> Result<Listener, NetError> {
        let permit = permit(&self.inside.sockets)?;
        let mut listeners = self.inside.listeners.lock();
        listeners.retain(|_, backlog| backlog.strong_count() > 0);
        let mut candidates = if port == 0 { FIRST_EPHEMERAL_PORT..=u16::MAX } else { port..=port };
        let port = candidates.find(|port| !listeners.contains_key(port)).ok_or(NetError::InUse)?;
        let backlog = Arc::new(Backlog::default());
        listeners.insert(port, Arc::downgrade(&backlog));
        Ok(Listener { port, backlog, _permit: permit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(network: &Network, address: &str) -> Result<Stream, NetError> {
        network.connect(address.parse().unwrap())
    }

    #[test]
    fn with_no_way_out_only_the_gateway_and_own_listeners_are_reachable() {
        let network = Network::new(drop);
        assert!(network.connect(GATEWAY).is_ok());
        assert_eq!(connect(&network, "127.0.0.1:8080").err(), Some(NetError::Refused));

        let listener = network.listen(8080).unwrap();
        assert!(connect(&network, "[::1]:8080").is_ok());
        assert!(listener.try_accept().is_some());
        assert_eq!(connect(&Network::new(drop), "127.0.0.1:8080").err(), Some(NetError::Refused));
    }

    #[test]
    fn a_port_is_free_again_when_its_listener_closes() {
        let network = Network::new(drop);
        let listener = network.listen(8080).unwrap();
        assert_eq!(network.listen(8080).err(), Some(NetError::InUse));
        drop(listener);
        assert_eq!(network.listen(8080).unwrap().port(), 8080);
        let first = network.listen(0).unwrap();
        assert_ne!(first.port(), network.listen(0).unwrap().port());
    }

    #[test]
    fn closing_frees_a_socket_at_once_but_lingering_far_ends_are_bounded() {
        let held = Arc::new(Mutex::new(Vec::new()));
        let network = Network::new({
            let held = held.clone();
            move |far| held.lock().push(far)
        });
        let open: Vec<_> = (0..MAX_SOCKETS).map(|_| network.connect(GATEWAY).unwrap()).collect();
        assert_eq!(network.connect(GATEWAY).err(), Some(NetError::TooManySockets));
        drop(open);
        for _ in MAX_SOCKETS..MAX_CONNECTIONS {
            network.connect(GATEWAY).unwrap();
        }
        assert_eq!(network.connect(GATEWAY).err(), Some(NetError::TooManySockets));
        held.lock().pop();
        assert!(network.connect(GATEWAY).is_ok());
    }
}
