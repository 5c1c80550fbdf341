//! A channel that the device polls.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Ring, eventually, files_under};

use crate::server::Server;
use crate::support::{Site, Workstation, assert_has, config, from_store};

async fn publish(site: &Site, bundle: &[u8]) -> Result<String> {
    site.workstation.write("next.hib", bundle)?;
    site.workstation.hibernal("publish next.hib stable").await
}

/// Waits for two more polls, so that one has begun and ended from now on.
async fn polled(server: &Server) -> Result<()> {
    let polls = || server.requests().iter().filter(|request| request.contains("channel.json")).count();
    let before = polls();
    eventually("two polls", async || {
        ensure!(polls() >= before + 2, "{:?}", server.requests());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_device_follows_its_channel_through_an_outage_and_past_a_forgery() -> Result<()> {
    let mut site = Site::new().await?;
    let server = Server::files(&site.go_online()?, site.workstation.path(""), usize::MAX).await?;
    site.flag("--channel", server.url("stable"));
    site.flag("--channel-interval", "1s");
    let mut ring = Ring::create(&site.cluster, "ring", 1).await?;
    let mut releases = Vec::new();
    for id in 0..2 {
        let (module, version) = (site.ring_module(Guest::Rust(id)).await?, u64::from(id) + 1);
        let operator = from_store(ring.operator(0, ""), &module).manifest();
        releases.push(site.workstation.bundle("ring", version, &[&module], &[operator]).await?);
    }

    publish(&site, &Workstation::new().await?.bundle("forged", 1, &[], &[config("forged", 1)]).await?).await?;
    publish(&site, &releases[0]).await?;
    site.restart().await?;
    site.event("BundleInstalled", "version 1 of ring").await?;
    ring.send().await?;
    site.event("BundleRefused", "not trusted").await?;
    assert_eq!(site.configured("forged").await?, None);

    server.set_offline(true);
    publish(&site, &releases[1]).await?;
    site.event("ChannelFailed", "stable/channel.json").await?;
    ring.send().await?;
    server.set_offline(false);
    site.event("BundleInstalled", "version 2 of ring").await?;
    site.host.logged(&Guest::Rust(1).marker()).await?;
    ring.send().await?;

    polled(&server).await?;
    let downloads = server.requests().iter().filter(|request| request.contains(".hib")).count();
    assert_eq!(downloads, 3, "each bundle is downloaded once: {:?}", server.requests());
    assert!(files_under(&site.host.data_dir().join("downloads")).is_empty());
    assert_has(publish(&site, &releases[0]).await.unwrap_err().to_string(), "offers version 2 of ring already");
    let typo = site.workstation.command("publish next.hib stabel")?.stdin(std::process::Stdio::null()).output()?;
    assert_has(
        String::from_utf8(typo.stderr)?,
        "starts a new channel in stabel, which no device polls until it is told to. Did you mean stable?",
    );
    Ok(())
}
