//! `hibernald` as its users see it: each test runs the real daemon against a real API server with RBAC on.

mod bad_resources;
mod buffers;
mod configuration;
mod containment;
mod disk_faults;
mod disks;
mod egress;
mod identity;
mod isolation;
mod lifecycle;
mod listening;
mod native;
mod pods;
mod prediction;
mod pressure;
mod recovery;
mod refusals;
#[allow(dead_code, reason = "the delivery tests use the rest")]
#[path = "../delivery/server.rs"]
mod server;
mod sharing;
mod shortages;
mod soak;
mod stock;
mod support;
mod swapping;
mod time_travel;
mod timers;
