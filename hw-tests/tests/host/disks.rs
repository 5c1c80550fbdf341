//! Swapping respects the disk: its class, the write rate and the flash budget.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, eventually};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{Lab, fixed, millis, seconds, with_env};

const MIB: f64 = (1 << 20) as f64;
const WRITTEN: &str = "hibernal_swap_written_bytes_total";

async fn lab_with(flags: &[&str]) -> Result<Lab> {
    let mut lab = Lab::prepare().await?;
    lab.host.args = flags.iter().map(Into::into).collect();
    lab.restart_host().await?;
    Ok(lab)
}

#[tokio::test]
async fn the_same_load_writes_less_on_hdd_and_flash_than_on_ssd() -> Result<()> {
    let mut written = Vec::new();
    for class in ["ssd", "hdd", "flash"] {
        let lab = lab_with(&["--disk-class", class]).await?;
        let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0); 5], fixed(millis(50))).await?;
        lab.host.swapped(&operators).await?;
        let before = lab.host.metrics().await?.sum(WRITTEN);
        for _ in 0..30 {
            ring.send().await?;
            lab.host.swapped(&operators).await?;
        }
        written.push(lab.host.metrics().await?.sum(WRITTEN) - before);
        lab.undisturbed(&operators).await?;
    }
    println!("ssd, hdd and flash wrote {written:?}");
    assert!(written[1] < written[0] && written[2] < written[0]);
    Ok(())
}

#[tokio::test]
async fn swapping_keeps_to_its_rate_and_to_the_flash_budget_across_a_crash() -> Result<()> {
    let began = Instant::now();
    let mut lab = lab_with(&["--disk-class=flash", "--swap-rate=512Ki", "--flash-daily-budget=8Mi"]).await?;
    let (mut ring, operators) =
        lab.ring("ring", &[Guest::Rust(0); 3], with_env(fixed(millis(500)), "HEAP_MIB", 3)).await?;
    // The budget covers two of the three heaps, and then none.
    let settled = async |lab: &Lab, resident: f64| {
        eventually("the budget to run out", async || {
            let metrics = lab.host.metrics().await?;
            assert!(metrics.sum(WRITTEN) <= 0.5 * MIB * (began.elapsed().as_secs_f64() + 0.25), "faster than the rate");
            for operator in &operators {
                ensure!(!metrics.resident(operator)? || metrics.of("hibernal_swap_failures_total", operator)? > 0.0);
            }
            ensure!(metrics.sum("hibernal_operator_resident") == resident);
            Ok(metrics.sum(WRITTEN))
        })
        .await
    };
    let first_run = settled(&lab, 1.0).await?;
    ring.send().await?;
    lab.undisturbed(&operators).await?;

    lab.restart_host().await?;
    let second_run = settled(&lab, 3.0).await?;
    assert!(first_run > 6.0 * MIB && first_run + second_run <= 8.0 * MIB, "wrote {first_run}, then {second_run}");
    ring.send().await.map(drop)
}

/// What a guest that holds and changes so many MiB on a 2 s timer has written after a minute, and at least one swap.
async fn written_in_a_minute(class: &str, held: u32, changed: u32) -> Result<f64> {
    let lab = lab_with(&["--disk-class", class]).await?;
    let probe = lab.probe("ticking", &[&format!("churn {held} {changed}")], json!({})).await?;
    probe.ready(&lab.cluster).await?;
    let minute = tokio::time::sleep(seconds(60));
    eventually("a swap", async || {
        ensure!(lab.host.metrics().await?.swap_outs(&probe)? > 0);
        Ok(())
    })
    .await?;
    minute.await;
    assert_eq!(probe.status(&lab.cluster).await?.restarts, 0);
    Ok(lab.host.metrics().await?.sum(WRITTEN) / MIB)
}

#[tokio::test]
async fn a_guest_on_a_short_timer_writes_at_most_twice_its_dirty_pages_in_a_minute() -> Result<()> {
    let (large, changing) = tokio::try_join!(written_in_a_minute("flash", 48, 0), written_in_a_minute("ssd", 4, 4))?;
    println!("48 MiB on flash wrote {large:.1} MiB, and 4 MiB that change on ssd {changing:.1} MiB");
    assert!((48.0..=96.0).contains(&large) && (4.0..=8.0).contains(&changing));
    Ok(())
}
