//! What the privileged steps tell the daemon about the operating system.

use hibernal_bundle::os::{Release, Version};
use serde::{Deserialize, Serialize};

/// A system that is whole in the other slot, and waits for its turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    /// The system.
    pub release: Release,
    /// Whether it ignores the maintenance window.
    pub urgent: bool,
}

/// A system that was tried and given up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// Its version.
    pub version: Version,
    /// Why, and what became of the datastore.
    pub reason: String,
}

/// A device's operating system, as its privileged steps know it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The running system.
    pub running: Release,
    /// Its slot: `A` or `B`.
    pub slot: String,
    /// Whether the device runs an API server.
    pub server: bool,
    /// From the decision to switch until the verdict on the new system.
    pub trial: Option<Trial>,
    /// What the device is to switch to.
    pub staged: Option<Staged>,
    /// The older system in the other slot, if one is whole.
    pub previous: Option<Release>,
    /// Why the last switch was undone.
    pub failure: Option<Failure>,
    /// The highest version that failed or was rolled back. None up to it is installed unless somebody asks.
    pub given_up: Option<Version>,
}

/// A switch that has no verdict yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The version on trial. It is the running one once the device has restarted.
    pub version: Version,
    /// What it lacks to be healthy.
    pub waiting_for: String,
}

impl Report {
    /// Its name, beside the socket.
    pub const FILE: &str = "os.json";
    /// The folder beside it on which a staged system is mounted.
    pub const STAGED_ROOT: &str = "staged";
}
