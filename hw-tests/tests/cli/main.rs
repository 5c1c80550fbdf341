//! The `hibernal` CLI and the management API behind it, through a real API server with aggregator routing.
//!
//! Kubernetes does not route to loopback, so each test runs in a network namespace of its own, which has addresses
//! from the documentation range and no way out.

mod backups;
mod bundles;
mod device;
mod guests;
mod monitoring;
mod nodes;
mod offline;
mod operators;
mod porting;
mod projects;
mod registration;
mod release;
mod rights;
mod rollouts;
mod shipped;
mod uploads;
mod workstation;
