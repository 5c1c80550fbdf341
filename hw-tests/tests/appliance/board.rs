//! The suite on a device that is already running.

use std::{env, fs};

use anyhow::{Context, Result};

use crate::ring;
use crate::workstation::Workstation;

#[tokio::test]
async fn a_running_device_reconciles_swaps_and_wakes() -> Result<()> {
    let workstation = Workstation::new().await?;
    for (variable, file) in [("BOARD_KUBECONFIG", "fleet/kubeconfig"), ("BOARD_KEY", "board.key")] {
        let path = env::var(variable).ok().filter(|path| !path.is_empty());
        let path = path.context("set BOARD_KUBECONFIG to the device's kubeconfig, and BOARD_KEY to a key it trusts")?;
        workstation.write(file, fs::read(&path).with_context(|| format!("cannot read {path}"))?)?;
    }
    workstation.run("kubectl get wasmoperators --request-timeout 30s").await?;
    ring::bundle(&workstation, "board.key", "x86_64,aarch64").await?;
    ring::works_when_pushed(&workstation).await
}
