//! Each guest's in-memory network, and its ways in and out.
//!
//! A guest holds no socket of the operating system. It reaches only what its [`Network`] routes, and only the holder
//! of its [`Entrance`] can reach the guest. Nothing can reach its gateway.

mod accept;
pub mod destination;
mod dialer;
mod egress;
mod entrance;
mod listener;
mod network;
mod relay;
mod rules;
mod stream;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub use accept::accept;
pub use egress::{InCluster, Owner, Task};
pub use entrance::Entrance;
pub use listener::Listener;
pub use network::{Lookup, Network};
pub use relay::{relay, tuned};
pub use rules::{CLUSTER_DOMAIN, Denial, Policy, Rule};
pub use stream::{BUFFER_BYTES, Stream};

/// Where every guest finds its own gateway. It is a loopback address so that proxy settings pass it by.
pub const GATEWAY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 96, 0, 1)), 80);

/// Where every guest can ask for a lookup, or for a connection by name and with TLS.
pub const DIALER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 96, 0, 2)), 80);

/// The most connections and listeners that one guest may have open.
pub const MAX_SOCKETS: usize = 256;

/// Why a socket could not be opened, or failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum NetError {
    #[error("connection refused")]
    Refused,
    #[error("the destination is not allowed")]
    Denied,
    #[error("the port is in use")]
    InUse,
    #[error("the operator has {MAX_SOCKETS} sockets open, which is the limit")]
    TooManySockets,
    #[error("the name has no address")]
    UnknownName,
    #[error("the destination cannot be reached")]
    Unreachable,
    #[error("there was no answer in time")]
    TimedOut,
    #[error("the connection was reset")]
    Reset,
}
