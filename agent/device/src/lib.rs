//! The steps that the appliance's systemd units run, so that `hibernald` itself needs no privileges.
//!
//! Each step is one short process. It takes a [`Root`], which is `/` on a device and a scratch folder in tests.

pub mod access;
mod clock;
pub mod configure;
pub mod console;
mod daemon;
pub mod datastore;
mod diagnosis;
pub mod disk;
pub mod first_boot;
mod interfaces;
pub mod k3s;
mod network;
pub mod os;
pub mod privileged;
mod replacement;
pub mod requests;
pub mod rescue;
pub mod reset;
mod root;
pub mod settings;
pub mod stick;
mod tool;
mod web;
mod wifi;

pub use root::Root;
