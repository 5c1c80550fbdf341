//! The lines that the two sides exchange.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The longest line in either direction, in bytes.
pub(crate) const LONGEST_LINE: u64 = 1 << 20;

/// Every step that the daemon can ask for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Verifies an OS update, writes it to the other slot, and stages it. Its last progress says what came of it.
    InstallOs {
        /// The RAUC bundle.
        file: PathBuf,
        /// Whether it is to ignore the maintenance window.
        urgent: bool,
        /// Whether it may be a version that this device has given up before.
        retry: bool,
    },
    /// Stages the system that ran before this one.
    StagePreviousOs {
        /// Whether the datastore may go back to what it was before the update.
        restore_datastore: bool,
    },
    /// Forgets the staged system.
    CancelOs,
    /// Backs up the datastore, and restarts into the staged system.
    SwitchOs,
    /// Backs up the datastore, and sends the backup.
    BackUp,
    /// Restarts the device, which then erases its data.
    Reset {
        /// Whether its configuration and keys go too.
        forget: bool,
    },
    /// Sends the device's state, as JSON.
    Status,
    /// Sends the end of the system's log.
    Journal {
        /// Only this unit's lines.
        unit: Option<String>,
        /// How many.
        lines: u32,
        /// Whether they are to be of the boot before this one.
        previous: bool,
    },
    /// Restarts the device.
    Reboot,
    /// Sends the settings and the fate of their last change, as JSON.
    Settings,
    /// Does what the fleet has signed. Sends what `Settings` does after a change, and else the support bundle.
    Signed {
        /// The text of the request's file.
        envelope: String,
    },
    /// Keeps the change of settings that is on trial, and sends what `Settings` does.
    ConfirmSettings {
        /// The change's.
        serial: u64,
    },
    /// Gives container images to containerd, and keeps them from garbage collection.
    ImportImages {
        /// Their archive.
        file: PathBuf,
        /// Their names.
        names: Vec<String>,
    },
    /// Deletes the images that were so imported, but for these.
    KeepImages {
        /// Their names.
        names: BTreeSet<String>,
    },
}

/// One line from the root side.
#[derive(Serialize, Deserialize)]
pub(crate) enum Line {
    Progress { percent: u8, doing: String },
    Done { bytes: u64 },
    Failed { message: String },
}
