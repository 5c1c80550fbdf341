//! Applying a bundle's objects to a cluster, and waiting for its operators.
//!
//! A device and a workstation do this with the same code, each with its own client.

mod error;
mod objects;
mod order;
mod ready;

pub use error::Error;
pub use objects::{APPLY_LIMIT, Objects, Snapshot, apply, apply_objects, check};
pub use order::{dropped, in_order, reference};
pub use ready::wait_ready;
