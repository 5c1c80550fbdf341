//! The CLI, bundles and modules on three nodes, one of which dies.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_hw_tests::{Host, Operator, digest, eventually, files_under};
use serde_json::{Value, json};

use crate::device::{ADDRESS, BASE_PATH, Device, PORT, isolated, until};
use crate::guests::{running, saying};

/// The nodes `a`, `b` and `c`. The first serves the management API, and no other can compile.
struct Site {
    device: Device,
    b: Host,
    c: Host,
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_works_from_any_node_and_outlives_the_first() -> Result<()> {
    isolated(async || {
        let mut site = Site::start().await?;
        let first = site.bundle(1).await?;
        assert_eq!(sideload(&site.c, &first).await?["ok"], true);
        site.device.admin.run(&["push", &site.bundle(2).await?]).await?.ok()?;
        let nodes = site.shows("version 2").await?;
        assert_eq!(nodes, ["a", "b", "c"], "the operators are spread");
        let pushed = saying("pushed");
        site.device.admin.run(&["push", "--upload-only", &site.device.file("pushed.wasm", &pushed)?]).await?.ok()?;
        site.device.admin.run(&["logs", "nothing"]).await?.fails("no operator")?;
        strangers_are_not_answered(&site).await?;
        code_is_copied_only_if_a_trusted_key_signed_it(&site, &pushed).await?;

        // It dies in the middle of an install, once the other nodes know of that.
        let third = site.bundle(3).await?;
        fs::copy(third, site.device.host.dir().join("stick/third.hib"))?;
        let operator = &operators(3)[0];
        until("the install to begin", async || {
            Ok(site.device.cluster.get(&operator.manifest()).await?["spec"]["module"] == operator.spec["module"])
        })
        .await?;
        site.device.host.kill();
        eventually("another node to finish it", async || {
            ensure!(site.device.installed("site").await? == Some(3), "not yet");
            Ok(())
        })
        .await?;
        site.b.logged("resuming the interrupted change").await?;
        assert_eq!(site.shows("version 3").await?, ["b", "c"]);
        assert!(site.b.data_dir().join(format!("modules/{}.wasm", &digest(&pushed)[7..])).exists());

        site.device.admin.run(&["rollback", "bundle/site"]).await?.ok()?;
        site.shows("version 2").await?;
        let replay = sideload(&site.c, &first).await?;
        assert!(replay["reason"].as_str().is_some_and(|reason| reason.contains("older than version 2")), "{replay}");

        // What it had left unfinished is not taken up again.
        site.device.host.launch()?;
        let record = site.device.host.data_dir().join("bundles/site/record.json");
        until("the first node to catch up", async || {
            let record: Value = serde_json::from_slice(&fs::read(&record)?)?;
            Ok(record["current"]["version"] == 2 && record["pending"].is_null())
        })
        .await?;
        assert!(!site.device.host.log().contains("resuming"));
        Ok(())
    })
    .await
}

fn module(version: u32) -> Vec<u8> {
    saying(&format!("version {version}"))
}

fn operators(version: u32) -> [Operator; 3] {
    ["one", "two", "three"].map(|name| running("default", name, &module(version)))
}

/// Another node, which trusts the scratch key `key` and has too little memory to compile.
fn small_node(device: &Device, name: &str, key: &str, flags: &[&str]) -> Result<Host> {
    let mut host = Host::new(&device.cluster)?;
    host.node_name = name.into();
    host.args = vec!["--trust".into(), device.path(&format!("{key}.pub")).into(), "--compile-memory=1Mi".into()];
    host.args.extend(flags.iter().map(Into::into));
    add_stick(&mut host)?;
    host.launch()?;
    Ok(host)
}

fn add_stick(host: &mut Host) -> Result<()> {
    let stick = host.dir().join("stick");
    fs::create_dir(&stick)?;
    host.args.extend(["--sideload-dir".into(), stick.into()]);
    Ok(())
}

async fn sideload(host: &Host, bundle: &str) -> Result<Value> {
    let file = host.dir().join(format!("stick/{:08x}.hib", fastrand::u32(..)));
    fs::copy(bundle, &file)?;
    let result = file.with_added_extension("result");
    eventually("a stick's result", async || Ok(serde_json::from_slice(&fs::read(&result)?)?)).await
}

impl Site {
    async fn start() -> Result<Self> {
        let mut device = Device::prepare().await?;
        device.host.node_name = "a".into();
        device.host.args.push(format!("--manage-addr={ADDRESS}:{PORT}").into());
        add_stick(&mut device.host)?;
        device.restart().await?;
        let b = small_node(&device, "b", "fleet", &[&format!("--manage-addr={ADDRESS}:{}", PORT + 1)])?;
        // This one is reached only through the others.
        let c = small_node(&device, "c", "fleet", &[])?;
        let site = Self { device, b, c };
        for node in ["b", "c"] {
            eventually("a node to listen", async || site.door(node).await).await?;
        }
        Ok(site)
    }

    /// Where a node listens for the others.
    async fn door(&self, node: &str) -> Result<SocketAddr> {
        let metadata = json!({"name": format!("hibernald-{node}"), "namespace": "hibernal-system"});
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
        let lease = self.device.cluster.get(&lease).await?;
        let card = lease["metadata"]["annotations"]["hibernal.dev/card"].as_str().context("no card")?;
        Ok(serde_json::from_value(serde_json::from_str::<Value>(card)?["door"]["address"].take())?)
    }

    /// A bundle with precompiled code.
    async fn bundle(&self, version: u32) -> Result<String> {
        let manifests = operators(version).map(|operator| operator.manifest());
        let precompile = ["--precompile", std::env::consts::ARCH];
        self.device.bundle_with("fleet", ("site", version), &module(version), &manifests, &precompile).await
    }

    /// Checks that each operator's log has `line`, and gives the nodes that `top` shows.
    async fn shows(&self, line: &str) -> Result<Vec<String>> {
        eventually("every operator's log and figures", async || {
            for operator in operators(0) {
                self.device.admin.run(&["logs", &operator.name]).await?.says(line)?;
            }
            let rows = self.device.admin.run(&["top", "-o", "json"]).await?.json()?;
            let rows = rows.as_array().context("a list")?.iter().filter(|row| row["name"] != "pushed");
            let mut nodes: Vec<_> = rows.filter_map(|row| Some(row["node"].as_str()?.to_owned())).collect();
            ensure!(nodes.len() == 3, "top shows {nodes:?}");
            nodes.sort();
            nodes.dedup();
            Ok(nodes)
        })
        .await
    }
}

/// Not even the cluster's administrator gets an answer from the port between nodes.
async fn strangers_are_not_answered(site: &Site) -> Result<()> {
    let admin = site.device.cluster.client_authority().client("admin", Some("system:masters"))?;
    let mut config = kube::Config::new(format!("https://{}", site.door("c").await?).parse()?);
    (config.accept_invalid_certs, config.default_retry) = (true, false);
    let anonymous = config.clone();
    config.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(admin.certificate));
    config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(admin.key).into());
    for config in [anonymous, config] {
        let answer =
            kube::Client::try_from(config)?.request_text(http::Request::get("/delivery/stock").body(Vec::new())?).await;
        assert!(matches!(answer, Err(kube::Error::Service(_) | kube::Error::HyperError(_))), "{answer:?}");
    }
    let unknown = site.device.cluster.kubectl(&["get", "--raw", &format!("{BASE_PATH}/hosts/d/backup")]).await;
    ensure!(format!("{unknown:?}").contains("is not in the cluster"), "{unknown:?}");
    let passed_on = site.device.cluster.kubectl(&["get", "--raw", &format!("{BASE_PATH}/hosts/c/backup")]).await;
    ensure!(format!("{passed_on:?}").contains("is not a Hibernal appliance"), "{passed_on:?}");
    Ok(())
}

async fn code_is_copied_only_if_a_trusted_key_signed_it(site: &Site, pushed: &[u8]) -> Result<()> {
    site.device.admin.run(&["keygen", "--out", &site.device.path("other")]).await?.ok()?;
    let pinned = running("default", "pushed", pushed).with(json!({"nodeSelector": {"kubernetes.io/hostname": "a"}}));
    pinned.clone().apply(&site.device.cluster).await?.ready(&site.device.cluster).await?;
    let mut late = small_node(&site.device, "d", "other", &[])?;
    late.logged("that this node does not trust").await?;
    until("a late node to copy the modules", async || Ok(files_under(&late.data_dir().join("modules")).len() == 3))
        .await?;
    assert!(files_under(&late.data_dir().join("code")).is_empty());
    assert_eq!(files_under(&site.b.data_dir().join("code")).len(), 2, "what a node compiled stays there");
    site.device.cluster.delete(&pinned.manifest()).await?;
    late.terminate().await?;
    site.device.cluster.kubectl(&["delete", "lease", "-n=hibernal-system", "hibernald-d"]).await.map(drop)
}
