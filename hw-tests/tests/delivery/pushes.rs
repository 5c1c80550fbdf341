//! The device's half of a push, a rollback and a removal, driven as a library so that the caller can fail on cue.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_bundle::{Contents, Trust};
use hibernal_delivery::{Caller, Delivery, Outcome, Settings};
use hibernal_hw_tests::eventually;
use serde_json::{Value, json};

use crate::support::{DEMO, Site, assert_has, config};

struct Device {
    site: Site,
    delivery: Arc<Delivery>,
}

fn caller(user: &str) -> Caller {
    Caller { user: user.into(), groups: vec!["system:authenticated".into()], ..Caller::default() }
}

impl Device {
    /// `ada` may change ConfigMaps in [`DEMO`], and `eve` may do nothing.
    async fn start() -> Result<Self> {
        let site = Site::start().await?;
        let verbs = ["get", "create", "patch", "update", "delete"];
        site.cluster.grant("ada", Some(DEMO), "", "configmaps", &verbs).await?;
        let settings = Settings {
            data_dir: site.desk.path(""),
            node_name: "library".into(),
            trust: Trust::read(&[site.desk.path("site.pub")])?,
            engine_id: String::new(),
            sideload_dir: None,
            channel: None,
            channel_interval: Duration::MAX,
            allowed_destinations: Vec::new(),
            certificate_authorities: Vec::new(),
            plain_http_registries: Vec::new(),
            quota: u64::MAX,
            install_timeout: Duration::from_secs(60),
        };
        Ok(Self { delivery: Delivery::start(settings, site.cluster.config(), None)?, site })
    }

    async fn begin(&self, user: &str, name: &str, version: u64, objects: &[Value]) -> Result<Contents> {
        let path = self.site.desk.write("push.hib", self.site.desk.bundle(name, version, &[], objects).await?)?;
        self.delivery.begin_push(&path, caller(user)).await?;
        Ok(hibernal_bundle::inspect(File::open(path)?)?)
    }

    /// Applies these objects as `ada`, and finishes her push.
    async fn finish(&self, contents: &Contents) -> Result<Outcome> {
        hibernal_delivery::apply(&self.site.cluster.client_for("ada", None).await?, contents).await?;
        self.delivery.finish_push(&contents.index.name, &caller("ada"))?;
        self.outcome(&contents.index.name).await
    }

    async fn push(&self, name: &str, version: u64, objects: &[Value]) -> Result<()> {
        let outcome = self.finish(&self.begin("ada", name, version, objects).await?).await?;
        ensure!(outcome.ok, "{outcome:?}");
        Ok(())
    }

    async fn outcome(&self, name: &str) -> Result<Outcome> {
        eventually("the change to end", async || {
            let status = self.delivery.bundle(name)?;
            status.last.filter(|_| !status.busy).context("it is under way")
        })
        .await
    }
}

#[tokio::test]
async fn a_push_that_ends_half_way_is_undone_and_the_daemon_applies_nothing() -> Result<()> {
    let device = Device::start().await?;
    device.push("demo", 1, &[config("one", 1), config("two", 1)]).await?;
    let second = [config("one", 2), config("two", 2)];
    device.begin("ada", "demo", 2, &second).await?;
    assert_has(device.delivery.finish_push("demo", &caller("eve")).unwrap_err().to_string(), "is being changed");
    // She starts again after her link has dropped, and it drops once more.
    let mut contents = device.begin("ada", "demo", 2, &second).await?;
    contents.manifests.truncate(1);

    let outcome = device.finish(&contents).await?;
    assert_has(outcome.reason, "version 1 stays: the push ended before ConfigMap demo/two was applied");
    assert_eq!([device.site.configured("one").await?, device.site.configured("two").await?], [Some(1); 2]);
    assert_eq!(device.delivery.bundle("demo")?.version, Some(1));
    Ok(())
}

#[tokio::test]
async fn callers_keep_their_own_rights_and_bundles_their_own_objects() -> Result<()> {
    let device = Device::start().await?;
    let Device { site, delivery } = &device;
    device.push("demo", 1, &[config("settings", 1), config("shared", 1)]).await?;
    device.push("demo", 2, &[config("settings", 2), config("shared", 1), config("new", 2)]).await?;
    device.push("other", 1, &[config("shared", 1)]).await?;

    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a", "namespace": DEMO}});
    let before = delivery.bundle("demo")?;
    for refusal in [
        device.begin("ada", "demo", 3, &[account]).await.unwrap_err().to_string(),
        device.begin("eve", "demo", 3, &[config("settings", 3)]).await.unwrap_err().to_string(),
        delivery.rollback("demo", None, caller("eve")).await.unwrap_err().to_string(),
        delivery.remove("demo", caller("eve")).await.unwrap_err().to_string(),
    ] {
        assert_has(refusal, "is forbidden");
    }
    assert_eq!(delivery.bundle("demo")?, before);

    assert_eq!(delivery.rollback("demo", None, caller("ada")).await?, 1);
    assert_eq!(device.outcome("demo").await?.reason, "rolled back to version 1 of demo");
    assert_eq!([site.configured("settings").await?, site.configured("new").await?], [Some(1), None]);
    delivery.remove("demo", caller("ada")).await?;
    assert_eq!([site.configured("settings").await?, site.configured("shared").await?], [None, Some(1)]);
    delivery.remove("other", caller("ada")).await?;
    assert_eq!(site.configured("shared").await?, None);
    Ok(())
}
