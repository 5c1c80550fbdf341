//! A channel: a folder on any web server, which devices poll for new bundles and OS updates.
//!
//! The list is not signed, and need not be. It only says what to download; each bundle is verified as any other.

use hibernal_base::Digest;
use serde::{Deserialize, Serialize};

use crate::os::Release;

/// The name of the list in a channel's folder.
pub const CHANNEL_FILE: &str = "channel.json";

const FORMAT: u32 = 1;

/// The list of a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    format: u32,
    /// The newest version of each bundle, in the order in which they are installed.
    pub bundles: Vec<Offer>,
    /// The newest OS update of each board and Kubernetes minor version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub systems: Vec<SystemOffer>,
}

/// One bundle in a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The bundle's name.
    pub name: String,
    /// The bundle's version.
    pub version: u64,
    /// The bundle's URL, relative to the list's.
    pub url: String,
    /// The digest of the bundle file.
    pub digest: Digest,
    /// The size of the bundle file.
    pub size: u64,
}

/// One OS update in a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SystemOffer {
    /// What the file's manifest says.
    #[serde(flatten)]
    pub release: Release,
    /// The file's URL, relative to the list's.
    pub url: String,
    /// The file's digest.
    pub digest: Digest,
    /// The file's size.
    pub size: u64,
}

impl Default for Channel {
    fn default() -> Self {
        Self { format: FORMAT, bundles: Vec::new(), systems: Vec::new() }
    }
}

impl Channel {
    /// Reads a list, or says why not.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        match serde_json::from_slice::<Self>(json) {
            Ok(channel) if channel.format == FORMAT => Ok(channel),
            Ok(channel) => {
                Err(format!("the channel has format {}, and this program reads format {FORMAT}", channel.format))
            }
            Err(error) => Err(format!("this is not a channel's list: {error}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_documents_are_explained() {
        assert!(Channel::parse(b"<html>Log in to this network").unwrap_err().contains("not a channel's list"));
        assert!(Channel::parse(br#"{"format": 2, "bundles": []}"#).unwrap_err().contains("format 2"));
    }
}
