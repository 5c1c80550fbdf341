//! Kubeconfigs, and connections to an API server, with the meaning that kubectl gives them.
//!
//! kube's own loader and client differ from kubectl in what real files have: empty fields, missing files, line ends in
//! tokens, X.509 v1 certificates and proxies. Its types, its requests and its credential plugins are used as they are.

mod client;
mod config;
mod dial;
mod kubeconfig;
mod tls;

pub use client::{connect, connect_pinging};
pub use config::config;
pub use dial::{Dialer, Stream};
pub use kubeconfig::{read, read_default};
pub use tls::anonymous_tls;
