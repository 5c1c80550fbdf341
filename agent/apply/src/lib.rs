//! Applying a bundle's objects to a cluster, and waiting until they work.
//!
//! A device and a workstation do this with the same code, each with its own client.

mod error;
mod fields;
mod health;
mod inputs;
mod install;
mod objects;
mod order;
mod ownership;
mod ready;
mod receipt;
mod removal;
mod server;
mod snapshot;
mod webhooks;

use hibernal_api::items;

pub use error::Error;
pub use fields::MARK_PREFIX;
pub use health::{is_working, needs_pods};
pub use inputs::{differ, readers};
pub use install::{APPLY_LIMIT, apply, apply_objects, check};
pub use objects::Objects;
pub use order::{Stage, in_order, reference};
pub use ready::wait_ready;
pub use receipt::Receipt;
pub use snapshot::Snapshot;
pub use webhooks::is_admitted;
