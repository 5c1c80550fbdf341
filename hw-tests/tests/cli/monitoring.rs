//! What is seen of a device from afar: its metrics in a real Prometheus, and a crashed operator's last lines.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use hibernal_hw_tests::{NODE_NAME, Port, Process, eventually, http_get, output, repository, tool};
use regex::Regex;

use crate::device::{Device, GROUP, isolated, until};
use crate::guests::{saying, trapping};

#[tokio::test]
async fn the_alert_rules_pass_promtool() -> Result<()> {
    let mut promtool = Command::new(tool("promtool").await?);
    promtool.args(["test", "rules", "alerts-test.yaml"]).current_dir(repository().join("provisioning/monitoring"));
    output(promtool).await.map(drop)
}

#[tokio::test]
async fn prometheus_scrapes_every_metric_that_the_rules_and_the_dashboard_use() -> Result<()> {
    let prometheus = tool("prometheus").await?;
    isolated(async || {
        let (device, port) = (Device::start(&["--disk-class=flash"]).await?, Port::reserve()?);
        device.admin.run(&["push", &device.file("greeter.wasm", saying("hello"))?]).await?.ok()?;
        device.cluster.grant("viewer", None, GROUP, "hosts/metrics", &["get"]).await?;
        let viewer = device.user("viewer")?.edited(|kubeconfig| {
            (kubeconfig["contexts"][0]["name"], kubeconfig["current-context"]) = (NODE_NAME.into(), NODE_NAME.into());
        })?;
        let config = viewer.run(&["monitoring", "--out", &device.path("monitoring")]).await?.ok()?;
        fs::write(config.trim(), fs::read_to_string(config.trim())?.replace(": 1m", ": 2s").replace(": 30s", ": 2s"))?;
        let mut command = Command::new(&prometheus);
        command.arg(format!("--config.file={}", config.trim())).arg(format!("--web.listen-address={}", port.address()));
        command.arg(format!("--storage.tsdb.path={}", device.path("series")));
        let _running = Process::spawn(command, device.path("prometheus.log").as_ref())?;

        let read = |name| fs::read_to_string(device.path(&format!("monitoring/hibernal-{name}")));
        let (alerts, dashboard) = (read("alerts.yaml")?, read("dashboard.json")?);
        serde_json::from_str::<serde_json::Value>(&dashboard)?;
        let (names, shipped) = (Regex::new(r"(hibernal|process)_\w+")?, alerts + &dashboard);
        // Only an appliance has that one.
        for name in
            names.find_iter(&shipped).map(|name| name.as_str()).filter(|name| *name != "hibernal_os_rolled_back")
        {
            let query = format!("/api/v1/query?query={name}");
            until(name, async || Ok(http_get(port.address(), &query).await?.contains(NODE_NAME))).await?;
        }
        ensure!(http_get(port.address(), "/api/v1/rules").await?.contains("HibernalDeviceDown"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_crashed_operators_last_lines_outlast_the_daemon() -> Result<()> {
    isolated(async || {
        let mut device = Device::start(&[]).await?;
        device.admin.run(&["push", "--no-wait", &device.file("crasher.wasm", trapping("last words"))?]).await?.ok()?;
        let saved = device.host.data_dir().join("logs");
        let is_saved = |file: fs::DirEntry| !file.file_name().as_encoded_bytes().starts_with(b".");
        until("the log to be saved", async || Ok(fs::read_dir(&saved)?.flatten().any(is_saved))).await?;
        device.restart().await?;
        eventually("the saved lines", async || {
            let log = device.admin.run(&["logs", "crasher"]).await?.ok()?;
            ensure!(
                log.split_once("before hibernald restarted").is_some_and(|(old, _)| old.contains("last words")),
                "{log}"
            );
            Ok(())
        })
        .await?;
        device.admin.run(&["rm", "crasher"]).await?.ok()?;
        until("the file to go", async || Ok(fs::read_dir(&saved)?.count() == 0)).await
    })
    .await
}
