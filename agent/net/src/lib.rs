//! Each guest's in-memory network.
//!
//! No socket of the operating system is involved, so a guest reaches only what its [`Network`] routes, and nothing
//! else can reach the guest or its gateway.

mod listener;
mod stream;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use listener::Backlog;
pub use listener::Listener;
pub use stream::{BUFFER_BYTES, Stream};

/// Where every guest finds its own gateway. It is a loopback address so that proxy settings pass it by.
pub const GATEWAY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 96, 0, 1)), 80);

/// The most connections and listeners that one guest may have open.
pub const MAX_SOCKETS: usize = 256;

/// The most connections, counting those that the guest has closed and the far end has yet to.
const MAX_CONNECTIONS: usize = 2 * MAX_SOCKETS;

const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// Why a socket could not be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NetError {
    /// Nothing in the guest's network listens there.
    #[error("connection refused")]
    Refused,
    /// The address is outside the guest's network.
    #[error("the address is outside the operator's network")]
    Denied,
    /// The guest already listens on that port.
    #[error("the port is in use")]
    InUse,
    /// The guest has [`MAX_SOCKETS`] open.
    #[error("the operator has {MAX_SOCKETS} sockets open, which is the limit")]
    TooManySockets,
}

/// One guest's network: its gateway, and its own listeners.
pub struct Network {
    gateway: Box<dyn Fn(Stream) + Send + Sync>,
    listeners: Mutex<BTreeMap<u16, Weak<Backlog>>>,
    sockets: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

impl Network {
    /// A network in which `gateway` receives the far end of each connection to [`GATEWAY`].
    pub fn new(gateway: impl Fn(Stream) + Send + Sync + 'static) -> Self {
        Self {
            gateway: Box::new(gateway),
            listeners: Mutex::default(),
            sockets: Arc::new(Semaphore::new(MAX_SOCKETS)),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        }
    }

    /// Connects at once, or fails at once.
    pub fn connect(&self, to: SocketAddr) -> Result<Stream, NetError> {
        let ip = to.ip().to_canonical();
        if !ip.is_loopback() {
            return Err(NetError::Denied);
        }
        let (mut near, far) = Stream::pair(permit(&self.connections)?);
        near.socket = Some(permit(&self.sockets)?);
        if SocketAddr::new(ip, to.port()) == GATEWAY {
            (self.gateway)(far);
        } else {
            let backlog = self.listeners.lock().get(&to.port()).and_then(Weak::upgrade);
            backlog.ok_or(NetError::Refused)?.push(far);
        }
        Ok(near)
    }

    /// Listens on `port`, or on a free one if it is 0.
    pub fn listen(&self, port: u16) -> Result<Listener, NetError> {
        let permit = permit(&self.sockets)?;
        let mut listeners = self.listeners.lock();
        listeners.retain(|_, backlog| backlog.strong_count() > 0);
        let mut candidates = if port == 0 { FIRST_EPHEMERAL_PORT..=u16::MAX } else { port..=port };
        let port = candidates.find(|port| !listeners.contains_key(port)).ok_or(NetError::InUse)?;
        let backlog = Arc::new(Backlog::default());
        listeners.insert(port, Arc::downgrade(&backlog));
        Ok(Listener { port, backlog, _permit: permit })
    }
}

fn permit(limit: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, NetError> {
    limit.clone().try_acquire_owned().map_err(|_| NetError::TooManySockets)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(network: &Network, address: &str) -> Result<Stream, NetError> {
        network.connect(address.parse().unwrap())
    }

    #[test]
    fn only_the_gateway_and_own_listeners_are_reachable() {
        let network = Network::new(drop);
        assert!(network.connect(GATEWAY).is_ok());
        assert_eq!(connect(&network, "127.0.0.1:8080").err(), Some(NetError::Refused));
        assert_eq!(connect(&network, "192.0.2.1:80").err(), Some(NetError::Denied));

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
