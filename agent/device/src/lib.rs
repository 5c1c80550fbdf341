//! The steps that the appliance's systemd units run, so that `hibernald` itself needs no privileges.
//!
//! Each step is one short process. It takes a [`Root`], which is `/` on a device and a scratch folder in tests.

pub mod access;
pub mod certificates;
pub mod configure;
pub mod console;
pub mod datastore;
pub mod disk;
pub mod first_boot;
mod network;
pub mod os;
pub mod privileged;
mod replacement;
pub mod reset;
mod root;
mod services;
pub mod stick;
mod tool;

pub use root::Root;
