//! Bundles and modules on their way to a device, with the real CLI, daemon, API server and registry.

mod authoring;
mod channel;
mod compatibility;
mod health;
mod https;
mod interruptions;
mod kubeconfigs;
mod manifests;
mod order;
mod precompiled;
mod proxy;
mod pushes;
mod quota;
mod registry;
mod restores;
mod sequences;
mod server;
mod sideload;
mod support;
mod updates;
