//! The names of modules and their compiled code in a data directory.
//!
//! ```text
//! modules/<sha256>.wasm
//! code/<sha256 of the module>-<engine id>.cwasm
//! ```

use crate::Digest;

/// The folder of modules.
pub const MODULES: &str = "modules";
/// The folder of compiled code.
pub const CODE: &str = "code";

/// A module's name in [`MODULES`].
pub fn module_file(module: Digest) -> String {
    format!("{}.wasm", module.hex())
}

/// The name in [`CODE`] of a module's code for one engine.
pub fn code_file(module: Digest, engine: &str) -> String {
    format!("{}-{engine}.cwasm", module.hex())
}

/// The module that a file of either folder is named after and, if it is code, the engine.
pub fn parse(name: &str) -> Option<(Digest, Option<&str>)> {
    let (digits, rest) = name.split_at_checked(64)?;
    let engine = if rest == ".wasm" { None } else { Some(rest.strip_prefix('-')?.strip_suffix(".cwasm")?) };
    Some((Digest::from_hex(digits)?, engine))
}
