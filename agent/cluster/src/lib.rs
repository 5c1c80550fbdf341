//! Several nodes: who is a member, which of them runs what, and how they reach each other.
//!
//! The invariant: no node ends another's term, and so no node takes its operators, while [`Nodes::confirm`] can still
//! succeed there. `holder.rs` has the rules.

mod address;
pub mod files;
mod holder;
mod lease;
mod membership;
mod nodes;
mod peer;
mod permit;
pub mod placement;
mod routes;
mod server;
mod versions;
mod view;

pub use address::own_addresses;
pub use holder::{IN_FLIGHT, LEASE};
pub use lease::{Endpoint, NodeInfo};
pub use membership::{DRAIN, keep_membership};
pub use nodes::{Demands, Nodes, Settings};
pub use peer::{PeerError, empty};
pub use permit::{Tenure, now};
pub use routes::{Body, Response, json_response, status_response};
pub use view::{Member, View};
