//! The Rust ring operator's source also makes an ordinary program.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use hibernal_hw_tests::{ControlPlane, Process, Ring, eventually};

#[tokio::test]
async fn the_rust_ring_runs_natively_and_outlasts_refusals_and_an_outage() -> Result<()> {
    let mut cluster = ControlPlane::start().await?;
    let mut ring = Ring::create(&cluster, "ring", 1).await?;
    let allow = async |verbs| cluster.grant("native", None, "ring.hibernal.dev", "testresources", verbs).await;
    allow(&["list", "watch"]).await?;

    let mut command = Command::new(Path::new(env!("CARGO_BIN_EXE_demo")).with_file_name("ring-rust"));
    command.envs(ring.env(0)).env("KUBECONFIG", cluster.kubeconfig_for("native", None)?);
    let log = tempfile::NamedTempFile::new()?;
    let _operator = Process::spawn(command, log.path())?;

    ring.begin().await?;
    eventually("a refused apply", async || {
        let printed = std::fs::read_to_string(&log)?;
        ensure!(printed.contains("forbidden"), "it printed {printed:?}");
        Ok(())
    })
    .await?;
    allow(&["create", "patch"]).await?;
    ring.arrival().await?;

    cluster.restart().await?;
    cluster.serves("/apis/ring.hibernal.dev/v1/testresources").await?;
    ring.send().await.map(drop)
}
