//! A guest that misbehaves affects only itself, and its status says what happened.

use std::time::{Duration, Instant};

use anyhow::Result;
use hibernal_hw_tests::{Guest, Operator, Ring};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{Lab, NAMESPACE, fixed, millis, seconds};

#[tokio::test]
async fn the_ring_works_beside_a_spinner_a_hog_a_flooder_and_a_crash_loop() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, operators) =
        lab.ring("ring", &[Guest::Rust(0), Guest::Go(0), Guest::Rust(1)], fixed(millis(200))).await?;

    let start = Instant::now();
    let spinner = lab.probe("spinner", &["spin"], json!({})).await?;
    let flooder = lab.probe("flooder", &["flood"], json!({})).await?;
    let hog = lab.probe("hog", &["hog"], json!({"resources": {"limits": {"memory": "32Mi"}}})).await?;
    let crasher = lab.probe("crasher", &["trap"], json!({})).await?;
    // A core module that never calls the host at all.
    let tight = wat::parse_str(r#"(module (memory (export "memory") 1) (func (export "_start") (loop (br 0))))"#)?;
    let tight =
        Operator::new(NAMESPACE, "tight", &lab.host.add_file("tight.wasm", &tight)?).apply(&lab.cluster).await?;
    spinner.not_ready(&lab.cluster, "spinning").await?;
    tight.not_ready(&lab.cluster, "spinning").await?;
    lab.printed(&flooder, "flood flood").await?;
    hog.not_ready(&lab.cluster, "memory").await?;
    crasher.not_ready(&lab.cluster, "trap").await?;

    for _ in 0..5 {
        lab.host.swapped(&operators).await?;
        ring.send().await?;
    }
    lab.undisturbed(&operators).await?;

    let restarts = crasher.reaches(&lab.cluster, "two restarts", |status| status.restarts >= 2).await?.restarts;
    let elapsed = start.elapsed().as_secs();
    assert!(restarts <= 4 + u64::from(elapsed.max(1).ilog2()), "{restarts} restarts in {elapsed} s is no backoff");
    let logged = lab.host.log().len() as u64;
    assert!(logged < (elapsed + 10) * (100 << 10), "the host logged {logged} bytes in {elapsed} s");
    let peak = lab.host.proc_number("status", "VmHWM:")? >> 10;
    assert!(peak < 400, "the host's memory peaked at {peak} MiB");

    // Runaways can be stopped, too.
    for runaway in [spinner, flooder, tight] {
        let runaway = runaway.with(json!({"suspend": true})).apply(&lab.cluster).await?;
        runaway.not_ready(&lab.cluster, "suspend").await?;
    }
    let share = cpu_share(&lab, seconds(2)).await?;
    assert!(share < 0.25, "with every runaway suspended, the host still used {share:.2} of a core");
    Ok(())
}

#[tokio::test]
async fn a_cpu_limit_holds_a_spinning_guest_to_its_share() -> Result<()> {
    let lab = Lab::start().await?;
    let probe =
        lab.probe("spinner", &["echo begun", "spin"], json!({"resources": {"limits": {"cpu": "100m"}}})).await?;
    lab.answer(&probe, 0).await?;
    let share = cpu_share(&lab, seconds(8)).await?;
    assert!((0.01..0.16).contains(&share), "with a limit of 0.1 it used {share:.3} of a core");
    assert_eq!(probe.status(&lab.cluster).await?.restarts, 0);
    Ok(())
}

#[tokio::test]
async fn a_guests_sockets_are_capped() -> Result<()> {
    let lab = Lab::start().await?;
    let greedy = lab.probe("greedy", &["sockets 20000", "request GET /version"], json!({})).await?;
    let held: u32 = lab.answer(&greedy, 0).await?.parse()?;
    assert!((16..=1024).contains(&held), "it held {held} sockets");
    // Closing them made room again.
    assert!(lab.answer(&greedy, 1).await?.starts_with("200 "));
    Ok(())
}

#[tokio::test]
async fn a_guest_that_ends_shows_why_and_is_restarted() -> Result<()> {
    let lab = Lab::start().await?;
    let failing = lab.probe("failing", &["exit 1"], json!({})).await?;
    let finished = lab.probe("finished", &["exit 0"], json!({})).await?;

    let ring = Ring::create(&lab.cluster, "ring", 2).await?;
    let go = ring.operator(0, &lab.host.add_guest(Guest::Go(0)).await?);
    let go = go.with(json!({"args": ["--metrics-bind-address=nope"]})).apply(&lab.cluster).await?;
    let rust = ring.operator(1, &lab.host.add_guest(Guest::Rust(0)).await?);
    let rust = rust.with(json!({"env": [{"name": "HEAP_MIB", "value": "lots"}]})).apply(&lab.cluster).await?;

    // A failed start prints its own error.
    lab.printed(&go, "failed to start metrics server").await?;
    lab.printed(&rust, r#"HEAP_MIB must be a whole number, and is "lots""#).await?;
    for operator in [failing, finished, go, rust] {
        operator.not_ready(&lab.cluster, "exit").await?;
        operator.reaches(&lab.cluster, "a restart", |status| status.restarts > 0).await?;
    }
    Ok(())
}

/// The share of a core that the host uses during the next `span`.
async fn cpu_share(lab: &Lab, span: Duration) -> Result<f64> {
    let used = || -> Result<f64> {
        let stat = lab.proc_file("stat")?;
        // User and system time are fields 14 and 15. The name in field 2 has no spaces here.
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    };
    let (start, before) = (Instant::now(), used()?);
    sleep(span).await;
    Ok((used()? - before) / start.elapsed().as_secs_f64())
}
