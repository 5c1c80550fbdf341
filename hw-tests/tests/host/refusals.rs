//! An operator that cannot run says why, and starts once the cause is gone.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use anyhow::Result;
use hibernal_hw_tests::{Guest, Operator, digest, probe_module};
use serde_json::json;

use crate::support::{Lab, NAMESPACE, secret};

#[tokio::test]
async fn a_bad_module_gives_ready_false_with_the_cause() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, bystanders) = lab.ring("ring", &[Guest::Rust(0)], json!({})).await?;
    let (host, good) = (&lab.host, probe_module()?);

    let core = wat::parse_str(
        r#"(module (import "elsewhere" "launch" (func)) (memory (export "memory") 1) (func (export "_start")))"#,
    )?;
    let component =
        wat::parse_str(r#"(component (import "example:elsewhere/rockets" (instance (export "launch" (func)))))"#)?;
    let oversized = host.add_file("oversized.wasm", &good)?;
    File::options().write(true).open(host.module_dir().join("oversized.wasm"))?.set_len(8 << 30)?;
    let outside = host.dir().join("outside.wasm");
    fs::write(&outside, &good)?;
    symlink(&outside, host.module_dir().join("link.wasm"))?;
    let inside = |path: &str| json!({"url": format!("file://{}/{path}", host.module_dir().display())});

    let cases = [
        ("truncated", json!({"url": host.add_file("cut.wasm", &good[..good.len() / 2])?}), "is truncated"),
        ("text", json!({"url": host.add_file("text.wasm", b"#!/bin/sh\necho hello\n")?}), "not a WebAssembly module"),
        ("empty", json!({"url": host.add_file("empty.wasm", b"")?}), "not a WebAssembly module"),
        ("core-import", json!({"url": host.add_file("core.wasm", &core)?}), "launch"),
        ("component-import", json!({"url": host.add_file("component.wasm", &component)?}), "example:elsewhere/rockets"),
        (
            "wrong-digest",
            json!({"url": host.add_file("good.wasm", &good)?, "digest": digest(b"other")}),
            &digest(&good),
        ),
        ("outside", json!({"url": format!("file://{}", outside.display())}), "--module-dir"),
        ("dot-dot", inside("../outside.wasm"), "--module-dir"),
        ("symlink", inside("link.wasm"), "--module-dir"),
        ("absent", inside("absent.wasm"), "absent.wasm"),
        ("oversized", json!({"url": oversized}), "the limit is 512 MiB"),
    ];
    let mut refused = Vec::new();
    for (name, module, cause) in &cases {
        let operator = Operator::new(NAMESPACE, name, "").with(json!({"module": module}));
        refused.push((operator.apply(&lab.cluster).await?, cause));
    }
    for (operator, cause) in &refused {
        let status = operator.reaches(&lab.cluster, cause, |status| status.message.contains(*cause)).await?;
        assert_eq!(status.ready, Some(false), "{}: {status:?}", operator.name);
    }

    let url = host.add_module("mended.wasm", &good).await?;
    let mended = refused.remove(0).0.with(json!({"module": {"url": url, "digest": digest(&good)}}));
    mended.apply(&lab.cluster).await?.ready(&lab.cluster).await?;
    ring.send().await?;
    lab.undisturbed(&bystanders).await
}

#[tokio::test]
async fn a_missing_secret_gives_ready_false_until_it_exists() -> Result<()> {
    let lab = Lab::start().await?;
    let as_variable = json!({"env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "later", "key": "key"}}}]});
    let as_file = json!({
        "volumes": [{"name": "keys", "secret": {"secretName": "later"}}],
        "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    });
    let probes = [
        lab.probe("variable", &["env KEY"], as_variable).await?,
        lab.probe("file", &["read /keys/key"], as_file).await?,
    ];
    for probe in &probes {
        let status = probe.not_ready(&lab.cluster, "Secret").await?;
        assert!(status.message.contains("later"), "{status:?}");
    }

    lab.cluster.apply(&secret("later", json!({"key": "arrived"}))).await?;
    for probe in &probes {
        probe.ready(&lab.cluster).await?;
        assert_eq!(lab.answer(probe, 0).await?, "arrived");
    }
    Ok(())
}

#[tokio::test]
async fn a_module_of_256_mib_runs() -> Result<()> {
    let lab = Lab::start().await?;
    let mut module = probe_module()?;
    let padded = module.len() as u64 + 6 + (256 << 20);
    // A custom section with an empty name, whose length of 2^28 bytes is in LEB128.
    module.extend([0, 0x80, 0x80, 0x80, 0x80, 0x01]);
    let url = lab.host.add_file("large.wasm", &module)?;
    File::options().write(true).open(lab.host.module_dir().join("large.wasm"))?.set_len(padded)?;

    let large =
        Operator::new(NAMESPACE, "large", &url).with(json!({"args": ["echo fits"]})).apply(&lab.cluster).await?;
    large.ready(&lab.cluster).await?;
    assert_eq!(lab.answer(&large, 0).await?, "fits");
    Ok(())
}
