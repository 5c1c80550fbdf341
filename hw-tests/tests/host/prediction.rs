//! The default policy swaps when that pays.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Operator, Ring};
use serde_json::json;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout_at};

use crate::support::{Lab, seconds};

#[tokio::test]
async fn a_ring_that_is_busy_every_second_does_not_thrash() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0), Guest::Rust(1), Guest::Go(0)], json!({})).await?;
    let mut tick = interval(seconds(1));
    for _ in 0..30 {
        tick.tick().await;
        ring.send().await?;
    }
    let metrics = lab.host.metrics().await?;
    for operator in &operators {
        let swaps = metrics.swap_outs(operator)?;
        assert!(swaps <= 3, "{} swapped out {swaps} times during 30 changes", operator.name);
    }

    // It was a choice: once the ring is quiet, the same policy swaps it.
    lab.host.swapped(&operators).await?;
    lab.undisturbed(&operators).await
}

#[tokio::test]
async fn a_periodic_operator_is_restored_before_its_event_even_after_a_restart() -> Result<()> {
    let mut lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0)], json!({})).await?;

    let mut event = Instant::now();
    let mut history = Vec::new();
    // Twice running, because a watch renewal could wake it at the right moment by chance.
    while !history.ends_with(&[(true, true); 2]) {
        ensure!(history.len() < 10, "(swapped between events, resident just before one) was {history:?}");
        history.push(next_period(&lab, &mut ring, &operators[0], &mut event).await?);
    }
    lab.undisturbed(&operators).await?;

    // After a restart one event gives the phase. Only a host that remembered the period can predict the next. A stalled
    // machine can miss one moment, so this is tried again, each time from a new start.
    history.clear();
    while history.last() != Some(&(true, true)) {
        ensure!(history.len() < 4, "after restarts it was {history:?}");
        lab.host.terminate().await?;
        lab.restart_host().await?;
        lab.host.swapped(&operators).await?;
        sleep(seconds(2)).await;
        event = Instant::now();
        ring.send().await?;
        history.push(next_period(&lab, &mut ring, &operators[0], &mut event).await?);
    }
    Ok(())
}

/// Sends a change 20 s after the last `event`. Says whether the operator slept meanwhile, and was back in time.
async fn next_period(lab: &Lab, ring: &mut Ring, operator: &Operator, event: &mut Instant) -> Result<(bool, bool)> {
    *event += seconds(20);
    let slept = timeout_at(*event - seconds(2), lab.host.swapped(std::slice::from_ref(operator))).await.is_ok();
    sleep_until(*event).await;
    let awaited = lab.host.metrics().await?.resident(operator)?;
    ring.send().await?;
    Ok((slept, awaited))
}
