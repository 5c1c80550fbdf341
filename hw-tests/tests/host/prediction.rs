//! The default policy swaps when that pays.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Operator, Ring};
use serde_json::json;
use tokio::time::{Instant, interval, sleep, sleep_until};

use crate::support::{Lab, millis, seconds};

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

    // After a restart one event gives the phase. Only a host that remembered the period can predict the next.
    lab.host.terminate().await?;
    lab.restart_host().await?;
    lab.host.swapped(&operators).await?;
    sleep(seconds(2)).await;
    event = Instant::now();
    ring.send().await?;
    assert_eq!(next_period(&lab, &mut ring, &operators[0], &mut event).await?, (true, true));
    Ok(())
}

/// Sends a change 20 s after the last `event`. Says whether the operator slept meanwhile, and was back in time.
async fn next_period(lab: &Lab, ring: &mut Ring, operator: &Operator, event: &mut Instant) -> Result<(bool, bool)> {
    *event += seconds(20);
    sleep_until(*event - seconds(5)).await;
    let slept = !lab.host.metrics().await?.resident(operator)?;
    sleep_until(*event - millis(20)).await;
    let awaited = lab.host.metrics().await?.resident(operator)?;
    sleep_until(*event).await;
    ring.send().await?;
    Ok((slept, awaited))
}
