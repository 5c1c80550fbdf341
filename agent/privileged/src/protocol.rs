//! The lines that the two sides exchange.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The longest line in either direction, in bytes.
pub(crate) const LONGEST_LINE: u64 = 64 << 10;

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
}

/// One line from the root side.
#[derive(Serialize, Deserialize)]
pub(crate) enum Line {
    Progress { percent: u8, doing: String },
    Done { bytes: u64 },
    Failed { message: String },
}
