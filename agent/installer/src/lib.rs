//! Installing, rolling back and removing bundles, and the sticks and channels that bring bundles and OS updates.
//!
//! The invariant: a change is journalled before it touches the cluster, and one that is interrupted is finished or
//! undone. `rules.rs` decides, and `transaction.rs` acts.

mod admission;
mod backup;
mod channel;
mod claims;
mod clients;
mod error;
mod events;
mod history;
mod images;
mod installer;
mod os;
mod receipts;
mod record;
mod replication;
mod rules;
mod sideload;
mod switch;
mod transaction;

pub use backup::Backups;
pub use channel::follow_channel;
pub use claims::PUSH_LEASE;
pub use clients::{Caller, Clients};
pub use error::Error;
pub use events::Events;
pub use history::History;
pub use installer::{Begun, Installer, Policy};
pub use os::{Arrival, Intake, OsUpdates};
pub use sideload::watch_folder;
