//! What a released version wrote, as `hw-tests/fixtures/33794a9` has it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use hibernal_config::{Config, Role};
use hibernal_hw_tests::{Operator, Ring, output, repository};
use serde_json::json;

use crate::server::Server;
use crate::support::{DEMO, Site, assert_has};

fn released(name: &str) -> PathBuf {
    repository().join("hw-tests/fixtures/33794a9").join(name)
}

async fn site() -> Result<Site> {
    let mut site = Site::new().await?;
    site.flag("--trust", released("signing.pub"));
    Ok(site)
}

#[test]
fn a_device_configuration_loses_nothing() -> Result<()> {
    let (path, value) = (released("hibernal.yaml"), serde_saphyr::from_str::<serde_json::Value>);
    let (config, text) = (Config::read(&path)?, fs::read_to_string(path)?);
    assert_eq!((&*config.name, config.role), ("shed", Role::Single));
    assert_eq!(value(&config.to_yaml())?, value(&text)?);
    Ok(())
}

/// The datastore is new, so the bundle is installed again from the data directory alone.
#[tokio::test]
async fn a_data_directory_keeps_its_modules_and_its_bundles_history() -> Result<()> {
    let mut site = site().await?;
    let mut unpack = Command::new("tar");
    unpack.arg("-xf").arg(released("data.tar.gz")).arg("-C").arg(site.host.data_dir());
    output(unpack).await?;
    site.flag("--disk-class", "flash");
    site.restart().await?;

    site.event("BundleRestored", "bundle site, which is brought to version 2 again").await?;
    let sleeper = Operator::new(DEMO, "sleeper", "");
    sleeper.ready(&site.cluster).await?;
    site.host.swapped(&[sleeper]).await?;
    assert_eq!(site.configured("settings").await?, Some(2));
    assert_has(site.sideload(&fs::read(released("site-1.hib"))?, false).await?, "older than version 2");
    Ok(())
}

#[tokio::test]
async fn a_channels_bundle_installs_and_its_module_reconciles_swaps_and_wakes() -> Result<()> {
    let mut site = site().await?;
    let server = Server::files(&site.go_online()?, released(""), usize::MAX).await?;
    site.flag("--channel", server.url("channel"));
    site.restart().await?;
    site.event("BundleInstalled", "version 1 of ring").await?;

    let channel = hibernal_bundle::channel::Channel::parse(&fs::read(released("channel/channel.json"))?);
    let bundle = File::open(released("channel").join(&channel.map_err(anyhow::Error::msg)?.bundles[0].url))?;
    let module = hibernal_bundle::inspect(bundle)?.index.modules.pop().context("the bundle has no module")?;
    let mut ring = Ring::create(&site.cluster, "ring", 1).await?;
    let mut operator = ring.operator(0, "").with(json!({"idle": {"policy": "Fixed", "after": "1s"}}));
    operator.spec["module"] = json!({"digest": module.digest});
    let operator = operator.apply(&site.cluster).await?;
    ring.send().await?;
    site.host.swapped(std::slice::from_ref(&operator)).await?;
    ring.send().await?;
    assert_eq!(operator.status(&site.cluster).await?.restarts, 0);
    Ok(())
}
