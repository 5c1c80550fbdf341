//! Small jobs that many crates have, each done once. There is no async runtime here.

mod backoff;
mod digest;
pub mod file;
pub mod layout;
pub mod name;
mod text;

pub use backoff::{Backoff, jitter};
pub use digest::{Digest, Hashing, InvalidDigest};
pub use text::{drives_terminal, inert, root_cause};
