//! The one set-up of rustls: its cryptography, whom a connection trusts, and self-signed certificates.

mod config;
mod identity;
mod key_holder;
pub mod subject;

pub use config::{client, client_verifier, install_provider, provider, server};
pub use identity::Identity;
pub use key_holder::{KeyHolder, peer_digest};
