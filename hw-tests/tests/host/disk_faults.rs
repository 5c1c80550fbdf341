//! A disk that rots, fails or stalls below the file system. These need root: `make test-disk-faults`.

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, LoopDisk, eventually, http_get};
use serde_json::json;

use crate::support::{Lab, fixed, millis};

/// A lab with a disk of its own at this folder of its data directory.
pub async fn lab_with_disk(folder: &str) -> Result<(Lab, LoopDisk)> {
    let lab = Lab::prepare_on_etcd().await?;
    let disk = LoopDisk::mount(&lab.host.data_dir().join(folder))?;
    Ok((lab, disk))
}

/// Does `harm` to a sleeping ring operator of each language. It must cost that one a restart, and nothing else.
async fn survives(harm: impl AsyncFn(&Lab, &LoopDisk, Guest) -> Result<()>) -> Result<()> {
    let (mut lab, disk) = lab_with_disk("code").await?;
    lab.restart_host().await?;
    for (name, guest) in [("rust", Guest::Rust(0)), ("go", Guest::Go(0))] {
        let (mut ring, operators) = lab.ring(name, &[guest], fixed(millis(200))).await?;
        // Pages that are in use at that moment stay in the page cache, and so are unharmed.
        eventually("the harm to be met", async || {
            disk.set_failing(false)?;
            lab.host.swapped(&operators).await?;
            harm(&lab, &disk, guest).await?;
            ring.begin().await?;
            tokio::select! {
                met = lab.printed(&operators[0], "CodeDamaged") => met,
                _ = ring.arrival() => lab.lines(&operators[0]).into_iter().find(|it| it.contains("CodeDamaged")).context("it ran"),
            }
        })
        .await?;
        disk.set_failing(false)?;
        // This only saves the minutes that Go takes to compile.
        lab.host.seed_code(&lab.host.module_dir().join(guest.file_name())).await?;
        ring.arrival().await?;
        assert_eq!(operators[0].ready(&lab.cluster).await?.restarts, 1);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs root"]
async fn rotten_code_costs_its_operator_a_restart() -> Result<()> {
    survives(async |lab, disk, guest| disk.rot(&lab.code_file(guest).await?, |_| true)).await
}

#[tokio::test]
#[ignore = "needs root"]
async fn rotten_tables_cost_their_operator_a_restart() -> Result<()> {
    survives(async |lab, disk, _| disk.rot(&lab.tables_file()?, |_| true)).await
}

#[tokio::test]
#[ignore = "needs root"]
async fn unreadable_code_costs_its_operator_a_restart() -> Result<()> {
    survives(async |lab, disk, guest| {
        LoopDisk::uncache(&lab.code_file(guest).await?)?;
        disk.set_failing(true)
    })
    .await
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_frozen_disk_shows_and_stops_only_those_that_need_it() -> Result<()> {
    let (mut lab, disk) = lab_with_disk("").await?;
    lab.restart_host().await?;
    let (mut resident, stayers) = lab.ring("resident", &[Guest::Rust(0)], json!({"idle": {"policy": "Never"}})).await?;
    let (_, leavers) = lab.ring("leaving", &[1, 2, 3, 4].map(Guest::Rust), fixed(millis(200))).await?;
    let (mut sleepy, sleepers) = lab.ring("sleepy", &[Guest::Rust(0)], fixed(millis(200))).await?;
    lab.host.swapped(&[&leavers[..], &sleepers].concat()).await?;

    disk.set_frozen(true)?;
    for operator in &leavers {
        lab.cluster.delete(&operator.manifest()).await?;
    }
    eventually("/readyz to fail", async || {
        resident.send().await?;
        ensure!(http_get(lab.host.metrics_addr(), "/readyz").await.is_err_and(|it| it.to_string().contains("503")));
        Ok(())
    })
    .await?;
    assert!(lab.host.metrics().await?.sum("hibernal_disk_wait_seconds") >= 10.0);
    resident.send().await?;
    sleepy.send().await?;

    disk.set_frozen(false)?;
    eventually("/readyz to pass", async || http_get(lab.host.metrics_addr(), "/readyz").await).await?;
    lab.host.swapped(&sleepers).await?;
    lab.undisturbed(&[stayers, sleepers].concat()).await
}
