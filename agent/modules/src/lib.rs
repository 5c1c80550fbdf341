//! Getting a module and its code into the store, from a bundle, an upload, a web server, a registry or another node,
//! and keeping the store within its quota.
//!
//! The invariant: a file gets its name in the store only after it has been checked against its digest.

pub mod disk;
mod download;
mod error;
mod mirrors;
mod peers;
mod proofs;
mod quota;
mod registry;
mod replicas;
mod resolve;
mod retry_after;
mod store;
mod tags;
pub mod web;

pub use download::{Downloads, Turn};
pub use error::Error;
pub use mirrors::{Mirror, Registries};
pub use peers::{COMPARE_PATH, INVENTORY_PATH, Peers};
pub use quota::{Bundled, Quota, Reservation};
pub use replicas::{Files, Replicas, Scope};
pub use resolve::{Requester, Resolver};
pub use store::{Modules, Settings};
