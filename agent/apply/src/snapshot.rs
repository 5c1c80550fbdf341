//! What an install keeps in order to undo itself. It is part of the journal's format.

use hibernal_bundle::Manifest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An object as it was before an install.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// What names it.
    pub object: Manifest,
    /// `None` if it did not exist.
    pub live: Option<Value>,
}
