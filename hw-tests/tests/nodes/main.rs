//! Several `hibernald` processes on one API server, whose audit log says which of them each write came from.
//!
//! The management API and bundles on several nodes are in `cli/nodes.rs`.

mod audit;
mod joining;
mod site;
mod takeover;
