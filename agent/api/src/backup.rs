//! Backups and resets in the [management API](crate::manage).
//!
//! | Request | Answer |
//! |---|---|
//! | `POST hosts/NODE/backup` | [`BackupStatus`] of a new backup, which replaces the last |
//! | `GET hosts/NODE/backup?id=ID` | [`BackupStatus`] |
//! | `GET hosts/NODE/backup?id=ID&file=N&offset=N` | up to [`CHUNK`] bytes of the file at that position in the list, as gzip |
//! | `DELETE hosts/NODE/backup?id=ID` | a `Status` |
//! | `POST hosts/NODE/reset[?forget=true]` | a `Status`; the node then restarts |

use serde::{Deserialize, Serialize};

/// In bytes. The API server ends a request after a minute, however slow the link is.
pub const CHUNK: u64 = 1 << 20;

/// A backup that a node holds for whoever asked for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupStatus {
    /// Tells it from earlier and later ones.
    pub id: u32,
    /// Its files, once they are ready.
    pub files: Option<Vec<BackupFile>>,
}

/// One file of a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupFile {
    /// Its name in the archive.
    pub name: String,
    /// Its length in bytes.
    pub size: u64,
}
