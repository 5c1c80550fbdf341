//! From `spec.module` to code that is loaded.

pub mod compiler;
mod programs;
mod source;

pub use programs::{Claim, Programs};
pub use source::{BeforeLookup, Sources};
