//! The sizes past which input is refused, in bytes unless they count things.

/// A bundle file.
pub const BUNDLE: u64 = 1 << 30;
/// All the entries of a bundle together, unpacked.
pub const UNPACKED: u64 = 4 << 30;
/// One module.
pub const MODULE: u64 = 512 << 20;
/// One module's precompiled code for one engine.
pub const CODE: u64 = 1 << 30;
/// One archive of container images.
pub const IMAGE: u64 = 2 << 30;
/// A bundle's index.
pub const INDEX: u64 = 128 << 10;
/// A manifest file, and all of a bundle's manifests together as JSON.
pub const MANIFESTS: u64 = 8 << 20;
/// The number of objects in a bundle.
pub const OBJECTS: usize = 1000;
/// How deeply a manifest may nest.
pub const DEPTH: usize = 100;
/// The highest version: the largest integer that every JSON reader keeps exactly.
pub const VERSION: u64 = (1 << 53) - 1;
