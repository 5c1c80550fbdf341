//! An administrator's day: push a module, look at it, restart it, roll it back, report on it and remove it.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Operator, Port, digest, eventually, output};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::device::{BASE_PATH, Device, isolated};
use crate::guests::{printing, running, saying, trapping};

#[tokio::test]
async fn an_operator_is_managed_with_only_a_kubeconfig() -> Result<()> {
    isolated(async || {
        let device = Device::start(&[]).await?;
        modules_are_pushed_and_rolled_back(&device).await?;
        a_swapped_operator_is_seen_without_waking(&device).await?;
        several_contexts_each_get_a_result(&device).await?;
        logs_are_followed_and_inert(&device).await?;
        a_support_bundle_holds_no_secret(&device).await?;

        let admin = &device.admin;
        let removed = admin.run(&["rm", "absent", "greeter"]).await?.fails("operator/absent: not found")?;
        assert_eq!(removed.stdout, "operator/greeter deleted\n");
        admin.run(&["rm", "greeter", "--ignore-not-found"]).await?.says("was not there")?;
        admin.run(&["describe", "greeter"]).await?.fails("not found").map(drop)
    })
    .await
}

/// Waits until the operator's log has `line` this many times.
async fn logged(device: &Device, name: &str, line: &str, times: usize) -> Result<String> {
    eventually(&format!("{line:?} in the log"), async || {
        let log = device.admin.run(&["logs", name]).await?.ok()?;
        ensure!(log.matches(line).count() >= times, "the log is {log:?}");
        Ok(log)
    })
    .await
}

async fn modules_are_pushed_and_rolled_back(device: &Device) -> Result<()> {
    let admin = &device.admin;
    let (first, second) = (saying("first module"), saying("second module"));
    let push = async |module: &[u8]| admin.run(&["push", &device.file("greeter.wasm", module)?]).await;

    push(&first).await?.says("operator/greeter created")?;
    logged(device, "greeter", "first module", 1).await?;
    admin.run(&["rollback", "greeter"]).await?.fails("no push has replaced its module")?;
    push(&second).await?.says("operator/greeter updated")?;
    push(&second).await?.says("already")?;

    push(&trapping("broken")).await?.fails("the previous module is back")?;
    assert_eq!(device.module_of("default", "greeter").await?, digest(&second));
    // Neither the repeated push nor the failed one has displaced the module to go back to.
    admin.run(&["rollback", "greeter"]).await?.says(&digest(&first)[7..19])?;
    assert_eq!(device.module_of("default", "greeter").await?, digest(&first));

    let starts = logged(device, "greeter", "first module", 1).await?.matches("first module").count();
    admin.run(&["restart", "greeter"]).await?.says("operator/greeter restarted")?;
    logged(device, "greeter", "first module", starts + 1).await.map(drop)
}

async fn a_swapped_operator_is_seen_without_waking(device: &Device) -> Result<()> {
    let (admin, module) = (&device.admin, saying("sleepy"));
    device.cluster.namespace("other").await?;
    admin.run(&["push", "--upload-only", &device.file("sleepy.wasm", &module)?]).await?.says(&digest(&module))?;
    let operator = running("other", "sleepy", &module).with(json!({"idle": {"policy": "Fixed", "after": "200ms"}}));
    let operator = operator.apply(&device.cluster).await?;
    operator.ready(&device.cluster).await?;
    let swap_ins = device.host.swapped(std::slice::from_ref(&operator)).await?.swap_ins(&operator)?;

    let described = admin.run(&["describe", "-n", "other", "sleepy", "-o", "json"]).await?.json()?;
    let live = &described["live"];
    assert_eq!((&described["ready"], &live["phase"]), (&json!(true), &json!("Swapped")), "{described:#}");
    assert!(live["swappedBytes"].as_u64() > Some(0) && live["reason"] != "", "{live:#}");
    // The guest sleeps for an hour.
    assert!((3_000_000..=3_600_000).contains(&live["nextWakeMillis"].as_u64().context("a next wake")?), "{live:#}");
    admin.run(&["describe", "-n", "other", "sleepy"]).await?.says("in 59m")?;
    admin.run(&["logs", "-n", "other", "sleepy"]).await?.says("sleepy")?;

    let row = |table: &str, first: &str| {
        let line = table.lines().find(|line| line.starts_with(first)).unwrap_or_default();
        line.split_whitespace().take(4).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(row(&admin.run(&["ls", "-A"]).await?.ok()?, "other"), "other sleepy True Swapped");
    assert_eq!(row(&admin.run(&["top", "-A"]).await?.ok()?, "other"), "other sleepy Swapped 0m");
    assert!(!admin.run(&["ls"]).await?.ok()?.contains("sleepy"));
    admin.run(&["-n", "other", "ls", "-o", "yaml"]).await?.says("name: sleepy")?;
    assert_eq!(device.host.metrics().await?.swap_ins(&operator)?, swap_ins);
    Ok(())
}

async fn several_contexts_each_get_a_result(device: &Device) -> Result<()> {
    let unused = Port::reserve()?;
    let fleet = device.admin.edited(|kubeconfig| {
        let mut dead = kubeconfig["clusters"][0].clone();
        dead["name"] = "dead".into();
        dead["cluster"]["server"] = format!("https://{}", unused.address()).into();
        kubeconfig["clusters"] = json!([kubeconfig["clusters"][0], dead]);
        kubeconfig["contexts"] = json!([
            {"name": "dead", "context": {"cluster": "dead", "user": "admin"}},
            {"name": "north", "context": {"cluster": "test", "user": "admin"}},
            {"name": "south", "context": {"cluster": "test", "user": "admin", "namespace": "other"}},
        ]);
    })?;
    let module = device.file("fleet.wasm", saying("fleet"))?;
    let pushed = fleet.run(&["push", &module, "--all-contexts", "-o", "json"]).await?.fails("dead: operator/fleet")?;
    let results: Vec<Value> = serde_json::from_str(&pushed.stdout)?;
    let outcomes: Vec<_> = results.iter().map(|result| format!("{} {}", result["context"], result["ok"])).collect();
    assert_eq!(outcomes, [r#""dead" false"#, r#""north" true"#, r#""south" true"#]);

    let logs = fleet.run(&["logs", "fleet", "--context", "north,south"]).await?.ok()?;
    assert!(logs.contains("north: fleet\n") && logs.contains("south: fleet\n"), "{logs}");
    let table = fleet.run(&["ls", "--all-contexts"]).await?.fails("dead: cannot reach")?.stdout;
    assert!(table.starts_with("CONTEXT") && table.contains("\nnorth ") && table.contains("\nsouth "), "{table}");
    Ok(())
}

async fn logs_are_followed_and_inert(device: &Device) -> Result<()> {
    let admin = &device.admin;
    let output = b"\x1b]0;title\x07\x1b[2J \xc2\x9b1m \x9b2m over\rwrite\x08 \xe2\x80\xaeevil gr\xc3\xb6\xc3\x9fe\n";
    admin.run(&["push", "--no-wait", &device.file("noisy.wasm", printing(output, 100))?]).await?.ok()?;
    let through_cli = logged(device, "noisy", "größe", 3).await?;
    let path = format!("{BASE_PATH}/namespaces/default/instances/noisy/log");
    for log in [through_cli, device.cluster.kubectl(&["get", "--raw", &path]).await?] {
        assert!(log.contains("title") && !log.contains(|it: char| (it.is_control() && it != '\n') || it == '\u{202e}'));
    }
    assert_eq!(admin.run(&["logs", "noisy", "--tail", "2"]).await?.ok()?.lines().count(), 2);
    assert_eq!(admin.run(&["logs", "noisy", "--tail", "0"]).await?.ok()?, "");
    admin.run(&["logs", "absent"]).await?.fails("no operator \"absent\"")?;

    let follow = async || {
        let mut child = admin.command(&["logs", "-f", "--tail=0", "noisy"])?.spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("a pipe")?).lines();
        for _ in 0..3 {
            ensure!(lines.next_line().await?.is_some_and(|line| line.ends_with("größe")));
        }
        Ok((child, lines))
    };
    let (leaves, reader) = follow().await?;
    drop(reader);
    let left = leaves.wait_with_output().await?;
    assert_eq!((left.status.code(), left.stderr), (Some(141), Vec::new()));

    let (mut stays, _reader) = follow().await?;
    admin.run(&["rm", "noisy"]).await?.ok()?;
    assert!(eventually("the log to end", async || Ok(stays.wait().await?)).await?.success());
    Ok(())
}

async fn a_support_bundle_holds_no_secret(device: &Device) -> Result<()> {
    let (admin, module) = (&device.admin, saying("connecting with HUSH-literal"));
    admin.run(&["push", "--upload-only", &device.file("leaky.wasm", &module)?]).await?.ok()?;
    device.cluster.kubectl(&["create", "secret", "generic", "db", "--from-literal=password=HUSH-stored"]).await?;
    let operator = running("default", "leaky", &module).with(json!({
        "args": ["--token=HUSH-argument"],
        "env": [
            {"name": "LITERAL", "value": "HUSH-literal"},
            {"name": "STORED", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}},
        ],
    }));
    // kubectl copies the whole manifest into an annotation.
    device.cluster.kubectl(&["apply", "-f", &device.file("leaky.json", operator.manifest().to_string())?]).await?;
    logged(device, "leaky", "HUSH-literal", 1).await?;

    // Its status and Events quote what it printed, which could have come from any Secret.
    let url = device.host.add_file("crashing.wasm", &trapping("the password is HUSH-printed"))?;
    let crashing = Operator::new("other", "crashing", &url).apply(&device.cluster).await?;
    crashing.not_ready(&device.cluster, "HUSH-printed").await?;

    for (name, flags, part) in [
        ("all.tar.gz", "-A", "Trapped"),
        ("new/plain.tar.gz", "--request-timeout=70s", "Trapped"),
        ("logs.tar.gz", "--logs", "connecting with [redacted]"),
    ] {
        let archive = device.path(name);
        admin.run(&["support-bundle", "--out", &archive, flags]).await?.says(name)?;
        let mut tar = Command::new("tar");
        tar.args(["-xzOf", &archive]);
        let content = output(tar).await?;
        assert!(!content.contains("HUSH") && !content.contains("left out"), "{content}");
        assert!(["LITERAL", "swapOuts", "gitVersion", part].iter().all(|part| content.contains(part)), "{content}");
        admin.run(&["support-bundle", "--out", &archive]).await?.fails("exists")?;
    }
    Ok(())
}
