//! A swapped operator keeps its appointments, and sleeps through its housekeeping.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use hibernal_hw_tests::Guest;
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use crate::support::{Lab, fixed, millis, seconds, with_env};

/// Room for a busy test machine. A requeue that was mistaken for a ticker would be up to a minute late.
const TOLERANCE: Duration = seconds(3);

#[tokio::test]
async fn a_swapped_operators_requeue_fires_on_time() -> Result<()> {
    let lab = Lab::start().await?;
    lab.host.add_guest(Guest::Go(0)).await?;
    lab.host.add_guest(Guest::Rust(0)).await?;
    tokio::try_join!(
        requeues_on_time(&lab, "rust-default", Guest::Rust(0), json!({}), seconds(20)),
        requeues_on_time(&lab, "go-default", Guest::Go(0), json!({}), seconds(20)),
        // A period shorter than Go's longest housekeeping ticker must not be taken for one.
        requeues_on_time(&lab, "rust-short", Guest::Rust(0), fixed(seconds(1)), seconds(5)),
        requeues_on_time(&lab, "go-short", Guest::Go(0), fixed(seconds(1)), seconds(5)),
    )?;
    Ok(())
}

/// Every requeue must be on time, and two of them must find the operator swapped.
async fn requeues_on_time(lab: &Lab, name: &str, guest: Guest, spec: Value, period: Duration) -> Result<()> {
    let (mut ring, operators) = lab.ring(name, &[guest], with_env(spec, "REQUEUE_SECS", period.as_secs())).await?;
    let mut reconciled = ring.arrival().await?;
    let mut from_swap = 0;
    for _ in 0..8 {
        ring.remove_at(1).await?;
        sleep_until((reconciled + period * 3 / 4).into()).await;
        from_swap += u32::from(!lab.host.metrics().await?.resident(&operators[0])?);

        let previous = reconciled;
        while reconciled == previous && previous.elapsed() < period + TOLERANCE {
            sleep(millis(50)).await;
            reconciled = ring.arrival().await?;
        }
        let gap = reconciled - previous;
        assert!(reconciled != previous, "{name} did not requeue within {:?}", period + TOLERANCE);
        assert!(gap.abs_diff(period) < TOLERANCE, "{name} requeued after {gap:?}, not {period:?}");
        if from_swap == 2 {
            return lab.undisturbed(&operators).await;
        }
    }
    bail!("{name} was swapped before only {from_swap} of its requeues")
}

#[tokio::test]
async fn a_go_guest_sleeps_through_its_tickers_unless_slack_is_zero() -> Result<()> {
    let lab = Lab::start().await?;
    let mut no_slack = fixed(seconds(1));
    no_slack["idle"]["maxTimerSlack"] = json!("0s");
    let (mut ring, sleepers) = lab.ring("slack", &[Guest::Go(0)], fixed(seconds(1))).await?;
    let (_exact_ring, exacts) = lab.ring("exact", &[Guest::Go(0)], no_slack).await?;
    let (sleeper, exact) = (&sleepers[0], &exacts[0]);

    // The manager's tickers have periods of 500 ms and 10 s. The host knows one for a ticker once it has repeated.
    let before = lab.host.swapped(&sleepers).await?;
    let (start, mut samples, mut sleeper_awake, mut exact_awake) = (Instant::now(), 0, 0, 0);
    while start.elapsed() < seconds(32) {
        let metrics = lab.host.metrics().await?;
        samples += 1;
        sleeper_awake += u64::from(metrics.resident(sleeper)?);
        exact_awake += u64::from(metrics.resident(exact)?);
        sleep(millis(130)).await;
    }
    let after = lab.host.metrics().await?;

    let wakes = after.swap_ins(sleeper)? - before.swap_ins(sleeper)?;
    assert!(wakes <= 2, "it woke {wakes} times in 32 s");
    assert!(sleeper_awake * 10 <= samples, "it was resident in {sleeper_awake} of {samples} samples");
    let wakes = after.swap_ins(exact)? - before.swap_ins(exact)?;
    assert!(wakes >= 20 || exact_awake * 2 > samples, "with no slack it still slept through its ticker");

    assert!(ring.send().await? < seconds(10), "slack delayed an event");
    lab.undisturbed(&sleepers).await
}
