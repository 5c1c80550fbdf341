//! The default policy swaps when that pays.

use anyhow::{Result, bail};
use hibernal_hw_tests::Guest;
use serde_json::json;
use tokio::time::{Instant, interval, sleep_until};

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
async fn a_periodic_operator_is_restored_before_its_event() -> Result<()> {
    let period = seconds(20);
    let lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0)], json!({})).await?;
    let resident = async || lab.host.metrics().await?.resident(&operators[0]);

    let mut event = Instant::now();
    let mut history = Vec::new();
    for _ in 0..10 {
        event += period;
        sleep_until(event - period / 4).await;
        let slept = !resident().await?;
        sleep_until(event - millis(20)).await;
        let awaited = resident().await?;
        sleep_until(event).await;
        ring.send().await?;

        history.push((slept, awaited));
        // Twice running, because a watch renewal could wake it at the right moment by chance.
        if history.ends_with(&[(true, true); 2]) {
            return lab.undisturbed(&operators).await;
        }
    }
    bail!("(swapped 5 s before the event, resident just before it) was {history:?}")
}
