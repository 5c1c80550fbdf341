//! The release archive.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, Process, dist, output};

use crate::device::{Device, isolated, text};

/// systemd does not run here, so the test expands the unit's command line itself.
#[tokio::test]
async fn the_units_command_joins_a_cluster_and_takes_a_push() -> Result<()> {
    isolated(async || {
        let device = Device::prepare().await?;
        let prefix = device.host.dir();
        let mut unpack = Command::new("tar");
        unpack.arg("-xf").arg(dist(&format!(
            "hibernal-{}-linux-{}.tar.gz",
            env!("CARGO_PKG_VERSION"),
            env::consts::ARCH
        ))?);
        unpack.args(["--strip-components=1", "-C"]).arg(prefix);
        output(unpack).await?;
        fs::copy(device.cluster.kubeconfig(), prefix.join("kubeconfig"))?;

        let unit = fs::read_to_string(prefix.join("lib/systemd/system/hibernald.service"))?.replace("\\\n", "");
        let setting = |name: &str| unit.lines().find_map(|line| line.strip_prefix(name)).context(name.to_owned());
        let users = fs::read_to_string(prefix.join("lib/sysusers.d/hibernal.conf"))?;
        ensure!(users.starts_with(&format!("u {} ", setting("User=")?)));
        let mut daemon = Command::new("sh");
        daemon.args(["-c", &format!("exec {}", setting("ExecStart=")?.replace("/usr/local", text(prefix)))]);
        daemon.envs(setting("Environment=")?.replace("%H", "node").split(' ').filter_map(|pair| pair.split_once('=')));
        daemon.env("CREDENTIALS_DIRECTORY", prefix).env("STATE_DIRECTORY", device.host.data_dir());
        // A cluster without a kubelet has no Node to give the address.
        daemon.env("MANAGE_ADDR", format!("{}:9480", crate::device::ADDRESS));
        let log = prefix.join("unit.log");
        let _running = Process::spawn(daemon, &log)?;
        device.managed().await.with_context(|| fs::read_to_string(&log).unwrap_or_default())?;

        let module = device.file("ring.wasm", Guest::Rust(0).module()?)?;
        device.host.seed_code(module.as_ref()).await?;
        let mut push = Command::new(prefix.join("bin/hibernal"));
        push.args(["push", &module, "--env=IN_NAMESPACE=a", "--env=OUT_NAMESPACE=b"]);
        push.env("KUBECONFIG", device.cluster.kubeconfig());
        ensure!(output(push).await?.contains("created"));
        Ok(())
    })
    .await
}
