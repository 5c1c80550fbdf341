//! The CPU goes by priority, and evenly within one.

use std::fs;

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Operator, eventually};
use serde_json::json;

use crate::support::Lab;

/// On one core, so that the lanes compete however many the machine has. Only shares are compared, never times.
#[tokio::test]
async fn spinners_share_a_core_by_priority_and_evenly_within_one() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    let status = fs::read_to_string("/proc/self/status")?;
    let allowed = status.split("Cpus_allowed_list:").nth(1).unwrap_or_default().trim_start();
    let core: String = allowed.chars().take_while(char::is_ascii_digit).collect();
    lab.host.wrapper = ["taskset", "--cpu-list", &core].map(Into::into).into();
    lab.restart_host().await?;

    let mut spinners = Vec::new();
    for priority in ["BestEffort", "Normal", "Normal", "LatencyCritical", "LatencyCritical"] {
        let name = format!("spinner-{}", spinners.len());
        let spinner = lab.probe(&name, &["echo begun", "spin"], json!({"priority": priority})).await?;
        lab.answer(&spinner, 0).await?;
        spinners.push(spinner);
    }
    let before = cpu_seconds(&lab, &spinners).await?;
    let used = eventually("the spinners to use three seconds of CPU", async || {
        let now = cpu_seconds(&lab, &spinners).await?;
        let used: Vec<f64> = now.iter().zip(&before).map(|(now, before)| now - before).collect();
        ensure!(used.iter().sum::<f64>() >= 3.0, "they have used {used:?}");
        Ok(used)
    })
    .await?;

    let [spare, normal_a, normal_b, critical_a, critical_b] = used[..] else { unreachable!() };
    let even = |a: f64, b: f64| a.min(b) > a.max(b) / 2.0;
    assert!(even(normal_a, normal_b) && even(critical_a, critical_b), "{used:?}");
    assert!(critical_a + critical_b > 2.0 * (normal_a + normal_b), "{used:?}");
    assert!(normal_a.min(normal_b) > 2.0 * spare, "{used:?}");
    Ok(())
}

async fn cpu_seconds(lab: &Lab, operators: &[Operator]) -> Result<Vec<f64>> {
    let metrics = lab.host.metrics().await?;
    operators.iter().map(|operator| metrics.of("hibernal_operator_cpu_seconds_total", operator)).collect()
}
