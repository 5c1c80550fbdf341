//! What a workstation publishes and a device reads: signed bundles, [`channel`]s, [`os`] updates and [`oci`] artifacts.
//!
//! A bundle is a gzip-compressed tar archive whose entries come in this order:
//!
//! ```text
//! bundle.json             the index: name, version, and the size and SHA-256 of every later entry
//! bundle.sig              an Ed25519 signature of the index, and the public key that made it
//! manifests.json          the Kubernetes objects, as one JSON array
//! modules/<sha256>.wasm   one for each module
//! code/<sha256>.cwasm     one for each precompiled module and engine
//! images/<sha256>.tar     one for each archive of container images; only in format 2
//! ```
//!
//! A reader checks the signature before it reads anything large, and never uses an entry's name as a path.
//! Everything but the manifests streams.

pub mod channel;
mod documents;
mod error;
mod exported;
#[cfg(test)]
mod fuzz;
mod image;
mod index;
mod keys;
pub mod limits;
mod manifest;
pub mod oci;
pub mod os;
mod read;
mod store;
mod text;
pub mod values;
mod write;

pub use documents::read_documents;
pub use error::Error;
pub use index::{Blob, Code, Image, Index, Member, check_name};
pub use keys::{PublicKey, SigningKey, Trust};
pub use manifest::{Manifest, ObjectKey, parse_manifests, parse_manifests_from};
pub use read::{Contents, inspect, open_file, read_index, verify};
pub use store::{Store, Stored};
pub use text::read_text;
pub use write::Builder;
