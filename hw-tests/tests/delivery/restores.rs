//! A datastore that has gone back in time. A second cluster stands for what happened after the backup.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{ControlPlane, eventually};

use crate::support::{DEMO, Site, config, sleeper, stored};

async fn switch_datastore(site: &mut Site, other: &mut ControlPlane) -> Result<()> {
    site.host.kill();
    std::mem::swap(&mut site.cluster, other);
    site.host.kubeconfig = site.cluster.kubeconfig().into();
    site.restart().await
}

#[tokio::test]
async fn installs_that_the_datastore_lost_come_back_and_deletions_by_hand_stay() -> Result<()> {
    let (mut site, mut other) = (Site::start().await?, ControlPlane::start().await?);
    other.namespace(DEMO).await?;
    let (old, new) = (sleeper("v1"), sleeper("v2"));
    let first = [stored("a", &old).manifest(), config("settings", 1), config("dropped", 1)];
    site.sideload(&site.workstation.bundle("demo", 1, &[&old], &first).await?, true).await?;
    // Its name sorts last, so it is the last to be mended.
    site.sideload(&site.workstation.bundle("other", 1, &[], &[config("unwanted", 1)]).await?, true).await?;
    site.cluster.delete(&config("unwanted", 1)).await?;

    // With no backup, the datastore is empty.
    switch_datastore(&mut site, &mut other).await?;
    site.event("BundleRestored", "bundle other, which is brought to version 1 again").await?;
    site.runs("a", &old).await?;
    ensure!(site.configured("dropped").await? == Some(1) && site.configured("unwanted").await? == Some(1));

    let second = [stored("a", &new).manifest(), config("settings", 2)];
    site.sideload(&site.workstation.bundle("demo", 2, &[&new], &second).await?, true).await?;
    site.sideload(&site.workstation.bundle("recent", 1, &[], &[config("recent", 1)]).await?, true).await?;

    switch_datastore(&mut site, &mut other).await?;
    eventually("the last bundle to be back", async || {
        ensure!(site.configured("recent").await? == Some(1));
        Ok(())
    })
    .await?;
    site.runs("a", &new).await?;
    ensure!(site.configured("settings").await? == Some(2));
    ensure!(site.configured("dropped").await?.is_none(), "an object of the old version is left");
    ensure!(site.configured("unwanted").await?.is_none(), "an object that was deleted by hand is back");
    Ok(())
}

#[tokio::test]
async fn a_zeroed_record_mends_itself_and_allows_no_replay() -> Result<()> {
    let site = Site::start().await?;
    let bundle = async |version| site.workstation.bundle("demo", version, &[], &[config("settings", version)]).await;
    site.sideload(&bundle(2).await?, true).await?;
    let record = site.host.data_dir().join("bundles/demo/record.json");
    std::fs::write(&record, vec![0; record.metadata()?.len() as usize])?;
    site.sideload(&bundle(1).await?, false).await?;
    site.sideload(&bundle(3).await?, true).await?;
    ensure!(site.configured("settings").await? == Some(3) && std::fs::read(record)?.starts_with(b"{"));
    Ok(())
}
