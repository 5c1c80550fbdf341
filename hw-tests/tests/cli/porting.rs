//! Go operators that know nothing of Hibernal, from `build` and `convert` to sleeping and waking; see `fixtures/`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Operator, digest, eventually, files_under, http_get, repository};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::device::{Device, isolated, text, until};
use crate::workstation::Workstation;

/// A fixture on a device of its own.
struct Ported {
    device: Device,
    operator: Operator,
    module: String,
    manifests: String,
}

impl Ported {
    async fn prepare(name: &str) -> Result<Self> {
        let (workstation, source) = (Workstation::new()?, repository().join("hw-tests/fixtures").join(name));
        let contents = || Vec::from_iter(files_under(&source).into_iter().map(|file| fs::read(file).ok()));
        let before = contents();
        workstation.run(".", &["build", "--package", ".", "--out", "built.wasm", text(&source)]).await?.ok()?;
        ensure!(contents() == before, "building changed the source");

        let device = Device::start(&["--disk-class=ssd"]).await?;
        let built = fs::read(workstation.path("built.wasm"))?;
        let url = device.host.add_module("operator.wasm", &built).await?;
        let module = text(&device.host.module_dir().join("operator.wasm")).to_owned();
        let converted =
            device.admin.run(&["convert", "--module", &module, text(&source.join("manifests.yaml"))]).await?;
        ensure!(converted.stderr.contains("left out image") && converted.stderr.contains("egress"), "{converted:?}");
        let printed = converted.ok()?;
        ensure!(printed.contains(&url) && printed.contains(&digest(&built)), "{printed}");
        let manifests = device.file("converted.yaml", printed)?;
        Ok(Self { device, operator: Operator::new(name, name, ""), module, manifests })
    }

    fn config_map(&self, name: &str, labels: Value, data: Value) -> Value {
        let metadata = json!({"name": name, "namespace": self.operator.namespace, "labels": labels});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    }

    async fn annotation(&self, object: &Value, key: &str) -> Result<String> {
        eventually(&format!("the annotation {key}"), async || {
            let found = self.device.cluster.get(object).await?;
            Ok(found["metadata"]["annotations"][key].as_str().context("there is none")?.to_owned())
        })
        .await
    }

    fn lease(&self) -> Value {
        let metadata = json!({"name": self.operator.name, "namespace": self.operator.namespace});
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata})
    }

    /// Writes the Lease as a Pod of the same operator would.
    async fn give_lease_to(&self, holder: &str) -> Result<()> {
        let mut lease = self.lease();
        lease["spec"] = json!({"holderIdentity": holder, "leaseDurationSeconds": 3600});
        self.device.cluster.apply(&lease).await.map(drop)
    }

    /// Waits until it sleeps, and gives the number of its wakes so far.
    async fn asleep(&self) -> Result<u64> {
        self.device.host.swapped(std::slice::from_ref(&self.operator)).await?.swap_ins(&self.operator)
    }

    /// Waits for one unbroken sleep in which its Lease is renewed twice, with `meanwhile` repeated throughout.
    async fn sleeps_through_its_election(&self, meanwhile: impl AsyncFn() -> Result<()>) -> Result<()> {
        let (mut sleep, mut renewals) = (None, Vec::new());
        eventually("two renewals in one sleep", async || {
            meanwhile().await?;
            let renewed = self.device.cluster.get(&self.lease()).await?["spec"]["renewTime"].take();
            let metrics = self.device.host.metrics().await?;
            let now = (!metrics.resident(&self.operator)?).then_some(metrics.swap_ins(&self.operator)?);
            if now.is_none() || std::mem::replace(&mut sleep, now) != now {
                renewals.clear();
            }
            renewals.push(renewed);
            renewals.dedup();
            ensure!(renewals.len() > 2, "{}", self.describe().await?);
            Ok(())
        })
        .await
    }

    async fn describe(&self) -> Result<String> {
        self.device.admin.run(&["describe", &self.operator.name, "-n", &self.operator.namespace]).await?.ok()
    }
}

#[tokio::test]
async fn a_controller_on_an_old_client_go_sleeps_through_its_loops_and_never_leads_beside_a_pod() -> Result<()> {
    isolated(async || {
        let tally = Ported::prepare("tally").await?;
        let (Ported { operator, .. }, cluster) = (&tally, &tally.device.cluster);
        let counted = |name, data| tally.config_map(name, json!({"tally": "yes"}), data);
        cluster.namespace("tally").await?;
        tally.give_lease_to("pod").await?;
        cluster.kubectl(&["apply", "-f", &tally.manifests]).await?;
        let first = cluster.apply(&counted("first", json!({"a": "1", "b": "2"}))).await?;
        operator.not_ready(cluster, "503").await?;
        tally.device.host.logged("attempting to acquire").await?;
        ensure!(cluster.get(&first).await? == first, "it worked while a Pod led");

        tally.give_lease_to("").await?;
        operator.ready(cluster).await?;
        ensure!(tally.annotation(&first, "keys").await? == "2");
        tally.sleeps_through_its_election(async || Ok(())).await?;

        // Its loop has no timer for this, and would be most of a minute late if it were only thinned.
        let alarm = Timestamp::now() + SignedDuration::from_secs(20);
        let timed = cluster.apply(&counted("timed", json!({"alarm": alarm.to_string()}))).await?;
        ensure!(tally.annotation(&timed, "keys").await? == "1");
        let described = tally.describe().await?;
        ensure!(described.contains("Next timer:") && described.contains("/configmaps"), "{described}");
        until("the loop to be named", async || Ok(tally.describe().await?.contains("a loop of 1.0s in main.run")))
            .await?;
        let late = tally.annotation(&timed, "rang").await?.parse::<Timestamp>()?.duration_since(alarm);
        ensure!(late < SignedDuration::from_secs(20), "it rang {late} late");
        ensure!(operator.status(cluster).await?.restarts == 0 && !tally.device.host.log().contains("to update lock"));

        tally.asleep().await?;
        tally.give_lease_to("pod").await?;
        operator.reaches(cluster, "a restart", |status| status.restarts == 1).await?;
        operator.not_ready(cluster, "503").await?;
        ensure!(cluster.get(&tally.lease()).await?["spec"]["holderIdentity"] == "pod");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_controller_runtime_operator_answers_its_webhook_from_swap_and_sleeps_through_scrapes() -> Result<()> {
    isolated(async || {
        let stamper = Ported::prepare("stamper").await?;
        let (device, cluster) = (&stamper.device, &stamper.device.cluster);
        let (key, bundle) = (device.path("fleet.key"), device.path("stamper.hib"));
        let mut create = vec!["bundle", "create", "--key", &key, "--out", &bundle, "--name=stamper", "--version=1"];
        create.extend(["--module", &stamper.module, &stamper.manifests]);
        device.admin.run(&create).await?.ok()?;
        fs::remove_file(&stamper.module)?;
        device.admin.run(&["push", &bundle]).await?.says("installed")?;

        let address = cluster.endpoint("stamper", "stamper-metrics", 8080).await?;
        let scrape = async || {
            let metrics = http_get(address, "/metrics").await?;
            let line =
                metrics.lines().find(|line| line.starts_with("controller_runtime_webhook_requests_total{code=\"200\""));
            anyhow::Ok(line.and_then(|line| line.rsplit(' ').next()).context(metrics.clone())?.parse::<u64>()?)
        };
        for name in ["first", "second"] {
            // Scrapes that reach a guest keep it awake a little, so these come no faster than Prometheus's fastest.
            let paced = async || {
                tokio::time::sleep(Duration::from_secs(1)).await;
                scrape().await.map(drop)
            };
            stamper.sleeps_through_its_election(paced).await?;
            let (before, wakes) = (scrape().await?, stamper.asleep().await?);
            let object = stamper.config_map(name, json!({"stamp": "me"}), json!({}));
            let created = eventually("the webhook", async || cluster.apply(&object).await).await?;
            ensure!(created["metadata"]["annotations"]["admitted"] == "yes", "{created}");
            stamper.annotation(&object, "reconciled").await?;
            ensure!(stamper.asleep().await? > wakes && scrape().await? > before, "a scrape got an old reply");
        }
        ensure!(stamper.operator.ready(cluster).await?.restarts == 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_library_that_cannot_build_is_named_and_one_that_knows_only_the_older_port_works() -> Result<()> {
    let workstation = Workstation::new()?;
    for (file, content) in [
        ("app/go.mod", "module app\ngo 1.22\nrequire lib.test v1.2.3\nreplace lib.test => ../lib\n"),
        ("app/good/main.go", "package main\nimport \"lib.test/term\"\nfunc main() { term.Check() }\n"),
        ("app/bad/main.go", "package main\nimport _ \"lib.test\"\nfunc main() {}\n"),
        ("lib/go.mod", "module lib.test\n"),
        ("lib/lib.go", "package lib\nimport _ \"lib.test/raw\"\n"),
        ("lib/raw/raw.go", "package raw\nimport \"syscall\"\nvar _ = syscall.Mount\n"),
        ("lib/term/term.go", "package term\nfunc Check() { check() }\n"),
        ("lib/term/term_js.go", "package term\nfunc check() {}\n"),
    ] {
        fs::create_dir_all(workstation.path(file).parent().context("a folder")?)?;
        fs::write(workstation.path(file), content)?;
    }
    let build = async |package| workstation.run("app", &["build", "--package", package, "--out", "../app.wasm"]).await;
    build("./bad")
        .await?
        .fails("lib.test/raw (lib.test v1.2.3)")?
        .fails("app/bad\n    -> lib.test\n    -> lib.test/raw")?;
    ensure!(!workstation.path("app.wasm").exists());
    build("./good").await?.says("app.wasm")
}
