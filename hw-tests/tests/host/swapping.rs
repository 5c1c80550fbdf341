//! Operators leave memory and come back without noticing.

use std::mem;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, Ring, eventually};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{Lab, fixed, millis, seconds, with_env};

const MIB: u64 = 1 << 20;

#[tokio::test]
async fn a_ring_of_twenty_rust_operators_and_one_go_swaps_out_and_carries_on() -> Result<()> {
    let lab = Lab::start().await?;
    let mut guests: Vec<Guest> = (0..20).map(Guest::Rust).collect();
    guests.insert(10, Guest::Go(0));
    let (mut ring, operators) = lab.ring("ring", &guests, fixed(seconds(1))).await?;
    for (guest, operator) in guests.iter().zip(&operators) {
        lab.printed(operator, &guest.marker()).await?;
    }

    let asleep = lab.host.swapped(&operators).await?;
    lab.undisturbed(&operators).await?;
    ring.send().await?;

    let awake = lab.host.metrics().await?;
    for operator in &operators {
        assert!(awake.swap_ins(operator)? > asleep.swap_ins(operator)?, "{} was not restored", operator.name);
    }
    lab.undisturbed(&operators).await
}

#[tokio::test]
async fn ballast_is_intact_after_fifty_swaps_and_is_not_written_again() -> Result<()> {
    let lab = Lab::start().await?;
    let spec = with_env(fixed(millis(100)), "HEAP_MIB", 3);
    for (name, guest) in [("rust", Guest::Rust(0)), ("go", Guest::Go(0))] {
        let (mut ring, operators) = lab.ring(name, &[guest], spec.clone()).await?;
        let first = lab.host.swapped(&operators).await?.swap_ins(&operators[0])?;
        let written_before = bytes_written(&lab)?;
        for _ in 0..50 {
            lab.host.swapped(&operators).await?;
            // The operator checks its ballast before it passes the change on, and exits if it is damaged.
            ring.send().await?;
        }
        assert!(lab.host.metrics().await?.swap_ins(&operators[0])? >= first + 50);
        lab.undisturbed(&operators).await?;
        let per_swap = (bytes_written(&lab)? - written_before) / 50;
        assert!(per_swap < MIB, "{name} wrote {per_swap} bytes a swap, although its 3 MiB of ballast never changed");
    }
    Ok(())
}

#[tokio::test]
async fn a_thousand_changes_around_the_swap_deadline_all_arrive() -> Result<()> {
    let lab = Lab::start().await?;
    let mut random = fastrand::Rng::with_seed(1);
    let rust = [Guest::Rust(0), Guest::Rust(1)];
    for (name, guests, changes) in [("rust", &rust[..], 1000), ("go", &[Guest::Go(0)], 150)] {
        let (mut ring, operators) = lab.ring(name, guests, fixed(seconds(3600))).await?;
        // The deadline must be longer than a lap on this machine, or no change could come before it.
        let after = 2 * median_lap(&mut ring).await? + millis(20);
        for operator in &operators {
            operator.clone().with(fixed(after)).apply(&lab.cluster).await?.ready(&lab.cluster).await?;
        }

        // The longest pause adapts until about one change in three finds the first operator swapped. The others then
        // come before its swap-out or during it.
        let (mut longest, mut swaps) = (2 * after, 0);
        for change in 0..changes {
            sleep(longest.mul_f64(random.f64())).await;
            ring.send().await.with_context(|| format!("change {change}"))?;
            let before = mem::replace(&mut swaps, lab.host.metrics().await?.swap_ins(&operators[0])?);
            longest = longest.mul_f64(if swaps > before { 0.9 } else { 1.05 }).clamp(after / 4, after + seconds(2));
        }
        assert!((changes / 10..changes * 9 / 10).contains(&swaps), "{name} swapped {swaps} times in {changes} changes");
        lab.undisturbed(&operators).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_event_during_a_swap_out_is_not_lost() -> Result<()> {
    let lab = Lab::start().await?;
    // So much ballast takes a while to write. The change is sent once the store has begun to grow.
    let spec = with_env(fixed(seconds(1)), "HEAP_MIB", 96);
    for attempt in 0..5 {
        let size_before = lab.swap_size();
        let (mut ring, operators) = lab.ring(&format!("attempt{attempt}"), &[Guest::Rust(0)], spec.clone()).await?;
        tokio::time::timeout(hibernal_hw_tests::PATIENCE, async {
            while lab.swap_size() < size_before + MIB {
                sleep(millis(2)).await;
            }
        })
        .await
        .context("the swap-out never began")?;
        ring.begin().await?;
        let overlapped = lab.host.metrics().await?.swap_outs(&operators[0])? == 0;
        ring.arrival().await?;

        lab.host.swapped(&operators).await?;
        ring.send().await?;
        lab.undisturbed(&operators).await?;
        if overlapped {
            return Ok(());
        }
        lab.host.swapped(&operators).await?;
    }
    panic!("every swap-out had ended before the event was stored");
}

#[tokio::test]
async fn swapping_frees_memory_and_deleting_frees_the_disk() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, operators) =
        lab.ring("ring", &[Guest::Rust(0)], with_env(fixed(seconds(2)), "HEAP_MIB", 32)).await?;
    lab.host.swapped(&operators).await?;
    assert!(lab.swap_size() >= 32 * MIB);
    let asleep = lab.host.pss()?;
    ring.send().await?;
    let awake = lab.host.pss()?;
    assert!(awake > asleep + 24 * MIB, "the host holds {awake} bytes awake and {asleep} asleep");

    lab.host.swapped(&operators).await?;
    lab.cluster.delete(&operators[0].manifest()).await?;
    eventually("the store to shrink", async || {
        let size = lab.swap_size();
        ensure!(size < 8 * MIB, "it takes {size} bytes");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_never_policy_keeps_an_operator_in_memory() -> Result<()> {
    let lab = Lab::start().await?;
    let mut ring = Ring::create(&lab.cluster, "ring", 2).await?;
    let url = lab.host.add_guest(Guest::Rust(0)).await?;
    let never = json!({"idle": {"policy": "Never", "after": "10ms"}});
    let stays = ring.operator(0, &url).with(never).apply(&lab.cluster).await?;
    let leaves = ring.operator(1, &url).with(fixed(seconds(3))).apply(&lab.cluster).await?;
    ring.send().await?;

    let metrics = lab.host.swapped(&[leaves]).await?;
    assert!(metrics.resident(&stays)?);
    assert_eq!((metrics.swap_outs(&stays)?, metrics.swap_ins(&stays)?), (0, 0));
    Ok(())
}

async fn median_lap(ring: &mut Ring) -> Result<Duration> {
    let mut laps = Vec::new();
    for _ in 0..11 {
        laps.push(ring.send().await?);
    }
    laps.sort();
    Ok(laps[laps.len() / 2])
}

/// All that the host has passed to write calls, sockets included.
fn bytes_written(lab: &Lab) -> Result<u64> {
    lab.host.proc_number("io", "wchar:")
}
