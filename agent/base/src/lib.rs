//! Small jobs that many crates have, each done once. There is no async runtime here.

mod backoff;
mod digest;
mod essential;
pub mod file;
pub mod layout;
pub mod name;
mod shortage;
mod text;

pub use backoff::{Backoff, jitter};
pub use digest::{Digest, Hashing, InvalidDigest};
pub use essential::{Essential, essential};
pub use shortage::{is_shortage, wait_out};
pub use text::{drives_terminal, inert, root_cause};
