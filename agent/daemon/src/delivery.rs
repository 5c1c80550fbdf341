//! Starts what brings bundles and modules to the device.

use crate::host::Setup;

/// The flags of bundle delivery.
#[derive(clap::Args)]
pub struct DeliveryArgs {}

/// The running delivery tasks.
#[derive(Clone)]
pub struct Delivery {}

pub fn start(_args: &DeliveryArgs, _setup: &Setup) -> anyhow::Result<Delivery> {
    Ok(Delivery {})
}
