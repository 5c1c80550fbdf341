//! The device's half of a push, a rollback and a removal, driven as a library so that the caller can fail on cue.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_api::manage::Outcome;
use hibernal_bundle::{Contents, Trust};
use hibernal_hw_tests::eventually;
use hibernal_installer::{Caller, Clients, Events, History, Installer, Policy};
use hibernal_modules::{Modules, Peers, Settings};
use serde_json::{Value, json};

use crate::support::{DEMO, Site, assert_has, config};

struct Device {
    site: Site,
    installer: Arc<Installer>,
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
        let (data_dir, trust) = (site.workstation.path(""), Trust::read(&[site.workstation.path("site.pub")])?);
        let (history, clients) = (History::new(&data_dir, "library"), Clients::new(site.cluster.config()));
        let settings = Settings { data_dir, trust, quota: u64::MAX, ..Settings::default() };
        let modules = Modules::open(settings, clients.daemon()?, Peers::default(), history.bundled())?;
        let events = Events::new(clients.clone(), "library");
        let policy = Policy { timeout: Duration::from_secs(60), runs_pods: true, ..Policy::default() };
        Ok(Self { installer: Installer::start(history, modules, clients, events, policy), site })
    }

    async fn begin(&self, user: &str, name: &str, version: u64, objects: &[Value]) -> Result<Contents> {
        let path = self
            .site
            .workstation
            .write("push.hib", self.site.workstation.bundle(name, version, &[], objects).await?)?;
        self.installer.begin_push(&path, caller(user)).await?;
        Ok(hibernal_bundle::inspect(File::open(path)?)?)
    }

    /// Applies these objects as `ada`, and finishes her push.
    async fn finish(&self, contents: &Contents) -> Result<Outcome> {
        hibernal_apply::apply(&self.site.cluster.client_for("ada", None).await?, contents).await?;
        self.installer.finish_push(&contents.index.name, &caller("ada"))?;
        self.outcome(&contents.index.name).await
    }

    async fn push(&self, name: &str, version: u64, objects: &[Value]) -> Result<()> {
        let outcome = self.finish(&self.begin("ada", name, version, objects).await?).await?;
        ensure!(outcome.ok, "{outcome:?}");
        Ok(())
    }

    async fn outcome(&self, name: &str) -> Result<Outcome> {
        eventually("the change to end", async || {
            let status = self.installer.bundle(name)?;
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
    assert_has(device.installer.finish_push("demo", &caller("eve")).unwrap_err().to_string(), "is being changed");
    // She starts again after her link has dropped, and it drops once more.
    let mut contents = device.begin("ada", "demo", 2, &second).await?;
    contents.manifests.truncate(1);

    let outcome = device.finish(&contents).await?;
    assert_has(outcome.reason, "version 1 stays: the push ended before ConfigMap demo/two was applied");
    assert_eq!([device.site.configured("one").await?, device.site.configured("two").await?], [Some(1); 2]);
    assert_eq!(device.installer.bundle("demo")?.version, Some(1));
    Ok(())
}

#[tokio::test]
async fn callers_keep_their_own_rights_and_bundles_their_own_objects() -> Result<()> {
    let device = Device::start().await?;
    let Device { site, installer } = &device;
    device.push("demo", 1, &[config("settings", 1), config("shared", 1)]).await?;
    device.push("demo", 2, &[config("settings", 2), config("shared", 1), config("new", 2)]).await?;
    device.push("other", 1, &[config("shared", 1)]).await?;

    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a", "namespace": DEMO}});
    let before = installer.bundle("demo")?;
    for refusal in [
        device.begin("ada", "demo", 3, &[account]).await.unwrap_err().to_string(),
        device.begin("eve", "demo", 3, &[config("settings", 3)]).await.unwrap_err().to_string(),
        installer.rollback("demo", None, caller("eve")).await.unwrap_err().to_string(),
        installer.remove("demo", caller("eve")).await.unwrap_err().to_string(),
    ] {
        assert_has(refusal, "is forbidden");
    }
    assert_eq!(installer.bundle("demo")?, before);

    assert_eq!(installer.rollback("demo", None, caller("ada")).await?, 1);
    assert_eq!(device.outcome("demo").await?.reason, "rolled back to version 1 of demo");
    assert_eq!([site.configured("settings").await?, site.configured("new").await?], [Some(1), None]);
    installer.remove("demo", caller("ada")).await?;
    assert_eq!([site.configured("settings").await?, site.configured("shared").await?], [None, Some(1)]);
    installer.remove("other", caller("ada")).await?;
    assert_eq!(site.configured("shared").await?, None);
    Ok(())
}
