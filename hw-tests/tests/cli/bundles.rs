//! Pushing, rolling back and removing bundles.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_bundle::{Builder, SigningKey, parse_manifests};
use hibernal_hw_tests::{Guest, Ring, compiled, digest, dist, files_under};
use serde_json::json;

use crate::device::{Device, isolated};
use crate::guests::{padded, running, saying, stored, trapping};
use crate::uploads::Protocol;

#[tokio::test]
async fn a_pushed_bundle_reconciles_upgrades_and_rolls_back() -> Result<()> {
    isolated(async || {
        let device = Device::start(&[]).await?;
        let (admin, cluster) = (&device.admin, &device.cluster);
        let mut ring = Ring::create(cluster, "ring", 1).await?;
        let operator = ring.operator(0, "");
        let release = async |version: u32, module: &[u8]| {
            let metadata = json!({"name": "settings", "namespace": "ring"});
            let data = json!({"version": version.to_string()});
            let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
            device
                .bundle("fleet", "ring", version, module, &[settings, stored(operator.clone(), module).manifest()])
                .await
        };
        let runs = async |version: u64, module: &[u8]| {
            let settings = cluster.kubectl(&["get", "-n=ring", "cm/settings", "-o=jsonpath={.data.version}"]).await?;
            let found = (device.installed("ring").await?, settings, device.module_of("ring", "ring-0").await?);
            ensure!(found == (Some(version), version.to_string(), digest(module)), "{found:?}");
            Ok(())
        };

        let (first, second) = (Guest::Rust(0).module()?, saying("second"));
        device.host.seed_code(&dist("operators/ring-rust.wasm")?).await?;
        let version_1 = release(1, &first).await?;
        admin.run(&["push", &version_1]).await?.says("bundle/ring version 1 installed")?;
        ring.send().await?;
        let before = cluster.get(&operator.manifest()).await?;
        admin.run(&["push", &version_1]).await?.says("was installed already")?;
        assert_eq!(cluster.get(&operator.manifest()).await?, before);

        // A push whose client vanished before it applied anything is taken up by the next.
        let (version_2, api) = (release(2, &second).await?, Protocol::new(cluster.client(), "default"));
        let waiting = api.settled(&api.send("Bundle", &fs::read(&version_2)?).await?).await?;
        assert!(waiting["phase"] == "AwaitingManifests" && waiting["secondsLeft"].as_u64() > Some(0), "{waiting}");
        admin.run(&["push", &version_2]).await?.says("version 2 installed")?;
        admin.run(&["push", &version_1]).await?.fails("older")?;
        runs(2, &second).await?;

        // A module that does not stay up is taken back, with the rest of its bundle.
        admin.run(&["push", &release(3, &trapping("broken")).await?]).await?.fails("ring-0")?;
        runs(2, &second).await?;

        admin.run(&["rollback", "bundle/ring"]).await?.says("rolled back to version 1")?;
        runs(1, &first).await?;
        ring.send().await?;

        admin.run(&["rm", "bundle/ring"]).await?.says("bundle/ring deleted")?;
        assert!(cluster.get(&operator.manifest()).await.is_err());
        assert_eq!(device.installed("ring").await?, None);
        admin.run(&["rm", "bundle/other"]).await?.fails("not found")?;

        refused_bundles_change_nothing(&device).await
    })
    .await
}

async fn refused_bundles_change_nothing(device: &Device) -> Result<()> {
    let admin = &device.admin;
    let modules = || files_under(&device.host.data_dir().join("modules")).len();
    let before = modules();
    let module = padded(saying("refused"), 1 << 20);
    let mut manifest = running("default", "refused", &module).manifest();

    admin.run(&["keygen", "--out", &device.path("stranger")]).await?.ok()?;
    let foreign = device.bundle("stranger", "refused", 1, &module, &[manifest.clone()]).await?;
    admin.run(&["push", &foreign]).await?.fails("not trusted")?;
    let (api, foreign) = (Protocol::new(device.cluster.client(), "default"), fs::read(foreign)?);
    let name = api.begin("Bundle", &digest(&foreign), foreign.len() as u64).await?;
    assert_eq!(api.chunk(&name, 0, &foreign[..256 << 10]).await?["phase"], "Failed", "its start is enough to tell");

    let whole = fs::read(device.bundle("fleet", "refused", 1, &module, &[manifest.clone()]).await?)?;
    admin.run(&["push", &device.file("cut.hib", &whole[..whole.len() / 2])?]).await?.fails("cannot push")?;

    manifest["metadata"]["labels"] = json!({"not a label": "x"});
    let invalid = device.bundle("fleet", "refused", 2, &module, &[manifest.clone()]).await?;
    admin.run(&["push", &invalid]).await?.fails("not a label")?;

    assert_eq!((modules(), device.installed("refused").await?), (before, None));
    assert!(device.cluster.get(&manifest).await.is_err());
    Ok(())
}

/// A line of `/proc/PID/status`, in KiB.
fn kib(pid: u32, field: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"));
    Ok(value.with_context(|| format!("no {field}"))?.trim().parse()?)
}

#[tokio::test]
async fn a_precompiled_go_operator_streams_in_and_starts_without_compiling() -> Result<()> {
    let module = dist("operators/ring-go.wasm")?;
    let code = compiled(&module).await?;
    isolated(async || {
        let device = Device::start(&[]).await?;
        let mut ring = Ring::create(&device.cluster, "ring", 1).await?;
        // Suspended, so that the daemon's growth is the push's and not the running operator's.
        let operator = stored(ring.operator(0, ""), &fs::read(&module)?).with(json!({"suspend": true}));

        let mut builder = Builder::default();
        let entry = code.file_name().and_then(|name| name.to_str()).context("a name")?;
        let engine = entry.trim_end_matches(".cwasm").split_once('-').context("an engine")?.1;
        let digest = builder.module(&module)?;
        builder.code(digest, engine, &code)?;
        builder.manifests(parse_manifests(device.file("operator.yaml", operator.manifest().to_string())?.as_ref())?);
        let bundle = device.path("go.hib");
        builder.write("go", 1, &SigningKey::read(device.path("fleet.key").as_ref())?, fs::File::create(&bundle)?)?;

        let pid = device.host.pid()?;
        // Resets the kernel's record of the peak, which unlike sampling misses nothing.
        fs::write(format!("/proc/{pid}/clear_refs"), "5")?;
        let before = kib(pid, "VmRSS")?;
        device.admin.run(&["push", &bundle]).await?.says("installed")?;
        let growth = kib(pid, "VmHWM")?.saturating_sub(before);
        let mib = |path: &std::path::Path| path.metadata().map(|metadata| metadata.len() >> 20);
        let (packed, unpacked) = (mib(bundle.as_ref())?, mib(&module)? + mib(&code)?);
        println!("pushing {packed} MiB ({unpacked} MiB unpacked) raised the daemon's peak RSS by {growth} KiB");
        assert!(growth < 32 << 10, "the daemon grew by {growth} KiB");

        let patch = ["patch", "-n=ring", "wop/ring-0", "--type=merge", r#"-p={"spec":{"suspend":false}}"#];
        device.cluster.kubectl(&patch).await?;
        ring.send().await?;
        assert_eq!(children_cpu_time(pid)?, Duration::ZERO, "the daemon ran a compiler");
        Ok(())
    })
    .await
}

/// The CPU time of the children that `pid` has waited for, to the second. Only compilers are its children.
fn children_cpu_time(pid: u32) -> Result<Duration> {
    const TICKS_PER_SECOND: u64 = 100;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let mut after_name = stat.rsplit_once(") ").context("a process name")?.1.split(' ');
    Ok(Duration::from_secs(after_name.nth(13).context("cutime")?.parse::<u64>()? / TICKS_PER_SECOND))
}
