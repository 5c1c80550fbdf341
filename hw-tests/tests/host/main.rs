//! `hibernald` as its users see it: each test runs the real daemon against a real API server with RBAC on.

mod configuration;
mod containment;
mod disks;
mod identity;
mod isolation;
mod lifecycle;
mod native;
mod prediction;
mod pressure;
mod recovery;
mod refusals;
mod support;
mod swapping;
mod timers;
