//! How the unprivileged daemon asks the appliance for a privileged step.
//!
//! systemd listens on a socket that only the daemon's user can open, and starts `hibernal-device errand` as root for
//! each connection. Nothing runs in between. A connection carries:
//!
//! ```text
//! daemon   one line of JSON: the Request
//! root     lines of JSON: any number of Progress, then Done or Failed
//! root     after Done, as many bytes as it announced
//! ```
//!
//! A step runs to its end even if the daemon leaves.

mod client;
mod protocol;
mod report;
pub mod route;
mod server;

pub use client::{Answer, Client, Error};
pub use protocol::Request;
pub use report::{Failure, Report, Staged, Trial};
pub use server::{Reply, serve};
