//! Bundles and modules on their way to a device, with the real CLI, daemon, API server and registry.

mod authoring;
mod channel;
mod compatibility;
mod https;
mod interruptions;
mod precompiled;
mod pushes;
mod quota;
mod registry;
mod restores;
mod server;
mod sideload;
mod support;
