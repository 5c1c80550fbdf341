//! The management API as a citizen of the cluster: off by default, healthy in discovery, and shut to all but the
//! API server.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_hw_tests::{Authority, FRONT_PROXY_USER, Identity, NODE_NAME, Operator, eventually, output};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::device::{ADDRESS, BASE_PATH, Device, GROUP, OTHER_ADDRESS, PORT, isolated, until};
use crate::guests::saying;

const API_SERVICE: &str = "apiservice/v1alpha1.manage.hibernal.dev";
const OFF: &str = "--manage-addr";

#[tokio::test]
async fn the_api_registers_itself_and_admits_only_the_api_server() -> Result<()> {
    isolated(async || {
        let mut device = Device::prepare().await?;
        it_is_off_without_an_address(&mut device).await?;

        device.host.args.push(format!("--manage-addr=0.0.0.0:{PORT}").into());
        device.host.launch()?;
        it_follows_the_node(&device).await?;
        discovery_is_healthy(&device).await?;
        only_the_front_proxy_is_admitted(&device).await?;
        it_writes_only_to_repair(&device).await?;
        it_leaves_no_dead_registration(&mut device).await
    })
    .await
}

async fn it_is_off_without_an_address(device: &mut Device) -> Result<()> {
    device.admin.run(&["ls"]).await?.fails("has hibernald ever run")?;
    device.host.restart(&device.cluster).await?;
    let mut sockets = Command::new("ss");
    sockets.args(["--no-header", "--listening", "--tcp", "--udp", "--numeric", "--processes"]);
    let sockets = output(sockets).await?;
    let own: Vec<_> = sockets.lines().filter(|line| line.contains("hibernald")).collect();
    assert!(matches!(own[..], [only] if only.contains(&device.host.metrics_addr().to_string())), "{sockets}");

    let url = device.host.add_file("plain.wasm", &saying("plain"))?;
    Operator::new("default", "plain", &url).apply(&device.cluster).await?.ready(&device.cluster).await?;
    let (admin, module) = (&device.admin, device.file("other.wasm", saying("other"))?);
    for args in [&["top"][..], &["logs", "plain"], &["push", &module], &["rm", "bundle/a", "--ignore-not-found"]] {
        admin.run(args).await?.fails(OFF)?;
    }
    for args in [&["ls"][..], &["describe", "plain"]] {
        let run = admin.run(args).await?;
        assert!(run.stderr.contains(OFF), "{run:?}");
        run.says("True")?;
    }
    admin.run(&["restart", "plain"]).await?.says("restarted")?;
    admin.run(&["rm", "plain"]).await?.says("deleted")
}

async fn it_follows_the_node(device: &Device) -> Result<()> {
    device.host.logged("has an address on this machine").await?;
    device.cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}})).await?;
    for address in [OTHER_ADDRESS, ADDRESS] {
        // The first is not this machine's, as when a lease has ended.
        let addresses = ["192.0.2.99", address].map(|address| json!({"type": "InternalIP", "address": address}));
        let patch = format!("--patch={}", json!({"status": {"addresses": addresses}}));
        device.cluster.kubectl(&["patch", "node", NODE_NAME, "--subresource=status", "--type=merge", &patch]).await?;
        until("the endpoint to move", async || {
            let slice = ["get", "-n=kube-system", "endpointslice/hibernal-manage", "-o=jsonpath={..addresses[0]}"];
            let endpoints = ["get", "-n=kube-system", "endpoints/hibernal-manage", "-o=jsonpath={..ip}"];
            Ok(device.cluster.kubectl(&slice).await? == address && device.cluster.kubectl(&endpoints).await? == address)
        })
        .await?;
        device.managed().await?;
    }
    Ok(())
}

async fn discovery_is_healthy(device: &Device) -> Result<()> {
    // kubectl fails if any group's discovery does.
    let resources = async |filter: &str| {
        let all = device.cluster.kubectl(&["api-resources", "-o=name", "--namespaced", filter]).await?;
        anyhow::Ok(all.lines().filter(|name| name.ends_with(GROUP)).collect::<Vec<_>>().join(" "))
    };
    until("discovery", async || Ok(resources("--verbs=list").await? == format!("instances.{GROUP}"))).await?;
    // These are what the namespace controller has to empty.
    assert_eq!(resources("--verbs=delete").await?, "");
    device.cluster.kubectl(&["get", &format!("instances.{GROUP},bundles.{GROUP}"), "-A"]).await?;
    device.cluster.kubectl(&["explain", "wasmoperator.spec"]).await.map(drop)
}

/// A client that connects straight to the daemon's port, and says that it speaks for `user` in `group`.
fn direct(identity: Option<Identity>, user: &str, group: &str) -> Result<kube::Client> {
    let mut config = kube::Config::new(format!("https://{ADDRESS}:{PORT}").parse()?);
    (config.accept_invalid_certs, config.default_retry) = (true, false);
    config.headers = vec![("x-remote-user".parse()?, user.parse()?), ("x-remote-group".parse()?, group.parse()?)];
    if let Some(identity) = identity {
        config.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(identity.certificate));
        config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(identity.key).into());
    }
    Ok(config.try_into()?)
}

async fn list(client: &kube::Client) -> kube::Result<Value> {
    client.request(http::Request::get(format!("{BASE_PATH}/instances")).body(Vec::new()).expect("valid")).await
}

async fn only_the_front_proxy_is_admitted(device: &Device) -> Result<()> {
    let (cluster, next) = (&device.cluster, Authority::new("request-header-ca")?);
    let proxy = || cluster.front_proxy_authority().client(FRONT_PROXY_USER, None);
    let as_admin = |identity| direct(identity, "admin", "system:masters");
    for (who, identity) in [
        ("no certificate", None),
        ("an administrator's", Some(cluster.client_authority().client(FRONT_PROXY_USER, Some("system:masters"))?)),
        ("another name", Some(cluster.front_proxy_authority().client("other", None)?)),
        ("another authority", Some(next.client(FRONT_PROXY_USER, None)?)),
    ] {
        let answer = list(&as_admin(identity)?).await;
        assert!(matches!(answer, Err(kube::Error::Service(_) | kube::Error::HyperError(_))), "{who}: {answer:?}");
    }
    let answer = list(&direct(Some(proxy()?), "nobody", "none")?).await;
    assert!(matches!(&answer, Err(kube::Error::Api(status)) if status.code == 403), "{answer:?}");

    // Connections that never speak do not keep the front proxy out.
    let _silent = futures::future::try_join_all((0..100).map(|_| TcpStream::connect((ADDRESS, PORT)))).await?;
    list(&as_admin(Some(proxy()?))?).await?;

    let trust = async |authorities: String| {
        let patch = format!("--patch={}", json!({"data": {"requestheader-client-ca-file": authorities}}));
        cluster.kubectl(&["patch", "-n=kube-system", "cm/extension-apiserver-authentication", &patch]).await
    };
    let current = cluster.front_proxy_authority().identity().certificate;
    let rotated = as_admin(Some(next.client(FRONT_PROXY_USER, None)?))?;
    trust(current.clone() + &next.identity().certificate).await?;
    eventually("a new authority to be trusted", async || Ok(list(&rotated).await?)).await?;
    trust(current).await?;
    eventually("its open connection to be closed", async || list(&rotated).await.err().context("it is served")).await?;
    device.managed().await
}

async fn it_writes_only_to_repair(device: &Device) -> Result<()> {
    let requests = async |verb: &str| {
        let metrics = hibernal_hw_tests::Metrics(device.cluster.kubectl(&["get", "--raw", "/metrics"]).await?);
        let count = |resource| {
            let labels = [("resource", resource), ("verb", verb), ("code", "200")];
            metrics.value("apiserver_request_total", &labels).unwrap_or(0.0)
        };
        anyhow::Ok(["endpointslices", "endpoints", "services", "apiservices"].map(count))
    };
    let (reads, writes) = (requests("GET").await?[0], requests("APPLY").await?);
    ensure!(writes[0] > 0.0, "the API server does not count the slice's earlier writes");
    until("three more checks", async || Ok(requests("GET").await?[0] >= reads + 3.0)).await?;
    assert_eq!(requests("APPLY").await?, writes);

    device
        .cluster
        .kubectl(&["delete", "--wait=false", "-n=kube-system", "service/hibernal-manage", API_SERVICE])
        .await?;
    eventually("the repair", async || device.cluster.kubectl(&["get", API_SERVICE]).await).await?;
    device.managed().await
}

async fn it_leaves_no_dead_registration(device: &mut Device) -> Result<()> {
    assert!(device.host.terminate().await?.success());
    for object in [API_SERVICE, "endpoints/hibernal-manage"] {
        assert!(device.cluster.kubectl(&["get", "-n=kube-system", object]).await.is_err(), "{object}");
    }

    device.restart().await?;
    device.host.kill();
    device.admin.run(&["top"]).await?.fails("does not answer")?;
    device.host.args.pop();
    device.host.launch()?;
    eventually("the leftover to go", async || device.admin.run(&["top"]).await?.fails(OFF)).await.map(drop)
}
