//! `kill -9` at each step of an install. An admission webhook holds the daemon at the step that is to be hit.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_hw_tests::{Authority, eventually, files_under};
use http::Response;
use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::server::Server;
use crate::support::{DEMO, Site, assert_has, config, module_path, padded, sleeper, stored};

const INSTALLER: &str = "system:serviceaccount:hibernal-system:hibernal-installer";

/// Sees each of the installer's writes in [`DEMO`], as `[dry ]OPERATION name[ version]`.
struct Webhook {
    rules: Arc<Mutex<Rules>>,
    holding: Arc<Notify>,
    _server: Server,
}

#[derive(Default)]
struct Rules {
    /// This write never gets an answer, once.
    hold: Option<String>,
    /// This write is always denied.
    deny: Option<String>,
}

impl Webhook {
    async fn install(site: &Site) -> Result<Self> {
        let (rules, holding) = (Arc::new(Mutex::new(Rules::default())), Arc::new(Notify::new()));
        let (authority, shared) = (Authority::new("webhook")?, (rules.clone(), holding.clone()));
        let server = Server::start(&authority, Ipv4Addr::LOCALHOST, move |request| {
            let (rules, holding) = shared.clone();
            async move {
                let mut review: Value = serde_json::from_slice(request.body()).expect("a review is JSON");
                let write = describe(&review["request"]);
                if rules.lock().hold.take_if(|hold| *hold == write).is_some() {
                    holding.notify_one();
                    std::future::pending::<()>().await;
                }
                let allowed = rules.lock().deny.as_ref() != Some(&write);
                review["response"] = json!({"uid": review["request"]["uid"], "allowed": allowed});
                Response::builder().header("content-type", "application/json").body(review.to_string().into()).unwrap()
            }
        })
        .await?;
        let trusted = BASE64_STANDARD.encode(authority.identity().certificate);
        let resources = ["configmaps", "wasmoperators"];
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "steps"},
            "webhooks": [{
                "name": "steps.hibernal.test",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": 30,
                "clientConfig": {"url": server.url(""), "caBundle": trusted},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": DEMO}},
                "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": resources}],
            }],
        });
        site.cluster.apply(&configuration).await?;
        eventually("the webhook to be called", async || {
            site.cluster.apply(&config("probe", fastrand::u64(..))).await?;
            ensure!(!server.requests().is_empty(), "it has had no request");
            Ok(())
        })
        .await?;
        Ok(Self { rules, holding, _server: server })
    }

    /// Plugs `bundle` in, and kills the daemon while it waits for the answer to `write`.
    async fn kill_at(&self, site: &mut Site, bundle: &[u8], write: &str) -> Result<()> {
        self.rules.lock().hold = Some(write.to_owned());
        site.plug("next.hib", bundle)?;
        eventually(write, async || {
            self.holding.notified().await;
            Ok(())
        })
        .await?;
        kill_and_unplug(site)
    }
}

fn describe(request: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    if request["userInfo"]["username"] != INSTALLER {
        return String::new();
    }
    let dry = if request["dryRun"] == true { "dry" } else { "" };
    let version = text(&request["object"]["metadata"]["annotations"]["bundle.hibernal.dev/demo"]);
    [dry.to_owned(), text(&request["operation"]), text(&request["name"]), version].join(" ").trim().to_owned()
}

/// The stick goes too, so that only the journal can finish the install.
fn kill_and_unplug(site: &mut Site) -> Result<()> {
    site.host.kill();
    Ok(fs::remove_file(site.stick.join("next.hib"))?)
}

/// Two operators on one module, shared settings, and a ConfigMap that only this version has.
async fn release(site: &Site, version: u64, module: &[u8]) -> Result<Vec<u8>> {
    let configs = [config("settings", version), config(&format!("only-{version}"), version)];
    let operators = ["a", "b"].map(|name| stored(name, module).manifest());
    site.workstation.bundle("demo", version, &[module], &[configs, operators].concat()).await
}

fn module(version: u64) -> Vec<u8> {
    sleeper(&format!("v{version}"))
}

/// Starts the daemon, and checks that `version` ends up installed whole and that no guest of `other` ever starts.
async fn comes_up_as(site: &mut Site, version: u64, other: u64) -> Result<()> {
    let earlier = site.host.log().len();
    site.restart().await?;
    eventually("the install to end", async || {
        let record: Value = serde_json::from_slice(&fs::read(site.host.data_dir().join("bundles/demo/record.json"))?)?;
        let started = site.host.log()[earlier..].matches(&format!("guest v{version} started")).count();
        ensure!(
            record["pending"].is_null() && started >= 2,
            "{started} guests have started, and the record is {record}"
        );
        Ok(())
    })
    .await?;
    site.runs("a", &module(version)).await?;
    site.runs("b", &module(version)).await?;
    assert_eq!(site.configured("settings").await?, Some(version));
    assert_eq!(site.configured(&format!("only-{version}")).await?, Some(version));
    assert_eq!(site.configured(&format!("only-{other}")).await?, None);
    assert!(!site.host.log()[earlier..].contains(&format!("guest v{other} started")), "version {other} ran too");
    Ok(())
}

async fn site_at_version_1() -> Result<(Site, Webhook)> {
    let site = Site::start().await?;
    site.sideload(&release(&site, 1, &module(1)).await?, true).await?;
    let webhook = Webhook::install(&site).await?;
    Ok((site, webhook))
}

#[tokio::test]
async fn an_install_that_was_journalled_is_finished() -> Result<()> {
    let (mut site, webhook) = site_at_version_1().await?;
    let writes = ["UPDATE settings 2", "CREATE only-3 3", "UPDATE a 4", "UPDATE b 5", "DELETE only-5"];
    for (version, write) in (2..).zip(writes) {
        let bundle = release(&site, version, &module(version)).await?;
        webhook.kill_at(&mut site, &bundle, write).await?;
        comes_up_as(&mut site, version, version - 1).await?;
    }

    // While it waits for the new operators to stay Ready.
    site.plug("next.hib", &release(&site, 7, &module(7)).await?)?;
    site.host.logged("guest v7 started").await?;
    kill_and_unplug(&mut site)?;
    comes_up_as(&mut site, 7, 6).await?;
    assert_has(site.sideload(&release(&site, 6, &module(6)).await?, false).await?, "older than version 7");
    Ok(())
}

#[tokio::test]
async fn an_install_that_was_not_journalled_or_had_failed_is_undone() -> Result<()> {
    let (mut site, webhook) = site_at_version_1().await?;
    let bundle = release(&site, 2, &module(2)).await?;
    webhook.kill_at(&mut site, &bundle, "dry UPDATE b 2").await?;
    comes_up_as(&mut site, 1, 2).await?;

    // Between the dry run and the journal. A FIFO in the module's place holds the daemon when it looks whether it has that module.
    let large = padded(module(2), 1 << 20);
    let in_the_way = module_path(&site.host.data_dir(), &large);
    rustix::fs::mknodat(CWD, &in_the_way, FileType::Fifo, Mode::RWXU, 0)?;
    site.plug("next.hib", &release(&site, 2, &large).await?)?;
    let flags = OFlags::WRONLY | OFlags::NONBLOCK;
    let writer = eventually("the import", async || Ok(rustix::fs::open(&in_the_way, flags, Mode::empty())?)).await?;
    kill_and_unplug(&mut site)?;
    drop(writer);
    fs::remove_file(in_the_way)?;
    fs::write(site.host.data_dir().join("incoming/half"), &large[..1000])?;
    comes_up_as(&mut site, 1, 2).await?;
    assert!(files_under(&site.host.data_dir().join("incoming")).is_empty());

    // The last object is denied, so the daemon takes back the three before it.
    webhook.rules.lock().deny = Some("UPDATE b 2".into());
    for write in ["UPDATE settings 1", "DELETE only-2", "UPDATE a 1"] {
        webhook.kill_at(&mut site, &bundle, write).await?;
        comes_up_as(&mut site, 1, 2).await?;
    }
    site.event("BundleUndone", "denied the request").await
}

#[tokio::test]
async fn an_install_outlasts_the_api_server() -> Result<()> {
    let (mut site, webhook) = site_at_version_1().await?;
    webhook.rules.lock().hold = Some("UPDATE b 2".into());
    site.plug("next.hib", &release(&site, 2, &module(2)).await?)?;
    tokio::time::timeout(hibernal_hw_tests::PATIENCE, webhook.holding.notified()).await?;
    site.cluster.restart().await?;
    site.result("next.hib", true).await?;
    site.runs("b", &module(2)).await
}
