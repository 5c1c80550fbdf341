//! When memory is short, the least important operators leave it first.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Ring, eventually};
use serde_json::json;

use crate::support::{Lab, with_env};

const BUDGET_MIB: u64 = 200;

#[tokio::test]
async fn a_memory_budget_evicts_by_priority_and_spares_never() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    lab.host.args.push(format!("--memory-budget={BUDGET_MIB}Mi").into());
    lab.restart_host().await?;
    let url = lab.host.add_guest(Guest::Rust(0)).await?;

    // None of these would leave by its own policy. By age or by position, the order would be another.
    let mut ring = Ring::create(&lab.cluster, "ring", 3).await?;
    let mut operators = Vec::new();
    for (hop, priority) in ["Normal", "BestEffort", "LatencyCritical"].into_iter().enumerate() {
        let spec = json!({"priority": priority, "idle": {"policy": "Fixed", "after": "1h"}});
        operators.push(ring.operator(hop, &url).with(with_env(spec, "HEAP_MIB", 32)).apply(&lab.cluster).await?);
    }
    ring.send().await?;
    assert_eq!(lab.host.metrics().await?.sum("hibernal_swap_outs_total"), 0.0, "there was room for all");

    // Operators that may not be swapped take the memory, a little at a time.
    let pinned = with_env(json!({"priority": "BestEffort", "idle": {"policy": "Never"}}), "HEAP_MIB", 8);
    let mut stages = Vec::new();
    let mut crowd = Vec::new();
    while stages.last() != Some(&[false; 3]) {
        ensure!(crowd.len() < 24, "the three were resident as follows: {stages:?}");
        let (_, newcomers) = lab.ring(&format!("crowd{}", crowd.len()), &[Guest::Rust(0)], pinned.clone()).await?;
        crowd.extend(newcomers);
        // Eviction starts at 90%. Going on before it is over would rightly make the host evict two at once.
        let metrics = eventually("the host to be within its budget", async || {
            let size = lab.host.proc_number("status", "VmRSS:")? >> 10;
            ensure!(size < BUDGET_MIB * 9 / 10, "it takes {size} MiB");
            lab.host.metrics().await
        });
        let metrics = metrics.await?;
        let resident = |hop: usize| metrics.resident(&operators[hop]);
        stages.push([resident(0)?, resident(1)?, resident(2)?]);
    }
    stages.dedup();
    // On a slow machine two may leave between one look and the next, but never out of turn.
    let order = [[true, true, true], [true, false, true], [false, false, true], [false, false, false]];
    let mut rest = order.iter();
    assert!(stages.len() >= 3 && stages.iter().all(|stage| rest.any(|due| due == stage)), "{stages:?}");

    // The three no longer fit together, and still do their work.
    ring.send().await?;
    let metrics = lab.host.metrics().await?;
    for operator in &crowd {
        assert_eq!(metrics.swap_outs(operator)?, 0, "{} has the policy Never", operator.namespace);
    }
    lab.undisturbed(&[operators, crowd].concat()).await
}

#[tokio::test]
async fn a_go_operator_works_through_a_heap_that_is_twice_the_budget() -> Result<()> {
    const HEAP_MIB: u64 = 128;
    let mut lab = Lab::prepare().await?;
    lab.host.args.push(format!("--memory-budget={}Mi", HEAP_MIB / 2).into());
    lab.restart_host().await?;

    // The operator checks its whole heap at every change.
    let spec = with_env(json!({"idle": {"policy": "Fixed", "after": "1h"}}), "HEAP_MIB", HEAP_MIB);
    let (mut ring, operators) = lab.ring("ring", &[Guest::Go(0)], spec).await?;
    ring.send().await?;
    let peak_mib = lab.host.proc_number("status", "VmHWM:")? >> 10;
    assert!(peak_mib < HEAP_MIB, "the host took {peak_mib} MiB");
    lab.undisturbed(&operators).await
}
