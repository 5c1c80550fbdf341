//! Starts the API behind the CLI.

use std::sync::Arc;

use crate::delivery::Delivery;
use crate::host::Host;

/// The flags of the management API.
#[derive(clap::Args)]
pub struct ManageArgs {}

/// The running management API.
pub struct Manage {}

pub async fn start(_args: &ManageArgs, _host: &Arc<Host>, _delivery: &Delivery) -> anyhow::Result<Manage> {
    Ok(Manage {})
}

impl Manage {
    pub async fn stop(self) {}
}
