//! A Service leads to a guest's port. Kubernetes refuses loopback endpoints, so each test has a network of its own.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use hibernal_hw_tests::{ADDRESS, eventually, isolated};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Lab, NAMESPACE, fixed, millis};

fn named(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}})
}

fn service(name: &str) -> Value {
    named("v1", "Service", NAMESPACE, name)
}

fn slice(namespace: &str, name: &str) -> Value {
    named("discovery.k8s.io/v1", "EndpointSlice", namespace, name)
}

fn endpoints(name: &str) -> Value {
    named("v1", "Endpoints", NAMESPACE, name)
}

async fn body(mut stream: impl AsyncRead + AsyncWrite + Unpin, path: &str) -> Result<String> {
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    Ok(response.split_once("\r\n\r\n").context("there was no response")?.1.into())
}

pub async fn get(address: SocketAddr, path: &str) -> Result<String> {
    body(TcpStream::connect(address).await?, path).await
}

async fn gone(lab: &Lab, object: &Value) -> Result<()> {
    let absent = async || lab.cluster.get(object).await.err().map(drop).context("it is still there");
    eventually(&format!("the {} to go", object["kind"]), absent).await
}

fn listening(port: Value) -> Value {
    let mut spec = fixed(millis(200));
    spec["network"] = json!({"listen": [port]});
    spec
}

#[tokio::test]
async fn two_operators_serve_the_same_port_from_swap_and_their_services_follow_them() -> Result<()> {
    isolated(async || {
        let mut lab = Lab::prepare().await?;
        lab.host.args.push("--listen-resync=1s".into());
        lab.restart_host().await?;
        let spec = listening(json!({"port": 8080}));
        let one = lab.probe("one", &["serve 8080 first"], spec.clone()).await?;
        let two = lab.probe("two", &["serve 8080 second"], spec.clone()).await?;
        let (first, second) =
            (lab.cluster.endpoint(NAMESPACE, "one", 8080).await?, lab.cluster.endpoint(NAMESPACE, "two", 8080).await?);
        assert!(first.ip().to_string() == ADDRESS && first.port() != second.port());
        let subset = &lab.cluster.get(&endpoints("one")).await?["subsets"][0];
        assert!(subset["addresses"][0]["ip"] == ADDRESS && subset["ports"][0]["port"] == first.port(), "{subset}");
        let before = lab.host.swapped(&[one.clone(), two.clone()]).await?;
        assert_eq!(get(first, "/").await?, "first");
        let after = lab.host.metrics().await?;
        assert!(after.swap_ins(&one)? > before.swap_ins(&one)? && after.swap_ins(&two)? == before.swap_ins(&two)?);
        assert_eq!(try_join_all((0..100).map(|_| get(second, "/"))).await?, ["second"; 100]);

        // Past its limit, an operator's callers are turned away, and its neighbour's are not.
        let idle = try_join_all((0..140).map(|_| TcpStream::connect(first))).await?;
        eventually("connections to be refused", async || {
            ensure!(lab.host.metrics().await?.of("hibernal_listen_refusals_total", &one)? >= 12.0);
            Ok(())
        })
        .await?;
        assert!(get(first, "/").await.is_err());
        assert_eq!(get(second, "/").await?, "second");
        drop(idle);
        eventually("room again", async || get(first, "/").await).await?;

        // Neither a restart of the guest nor one of the daemon moves the port or writes anything.
        let written = lab.cluster.get(&slice(NAMESPACE, "two")).await?;
        let two = lab.probe("two", &["serve 8080 third"], spec.clone()).await?;
        two.ready(&lab.cluster).await?;
        assert_eq!(get(second, "/").await?, "third");
        lab.restart_host().await?;
        assert_eq!(eventually("the port to open again", async || get(second, "/").await).await?, "third");
        assert_eq!(lab.cluster.get(&slice(NAMESPACE, "two")).await?, written);
        lab.cluster.delete(&service("two")).await?;
        assert_eq!(lab.cluster.endpoint(NAMESPACE, "two", 8080).await?, second);

        let two = two.with(json!({"suspend": true})).apply(&lab.cluster).await?;
        gone(&lab, &slice(NAMESPACE, "two")).await?;
        gone(&lab, &endpoints("two")).await?;
        assert!(TcpStream::connect(second).await.is_err() && lab.cluster.get(&service("two")).await.is_ok());
        let two = two.with(json!({"suspend": false})).apply(&lab.cluster).await?;
        assert_eq!(get(lab.cluster.endpoint(NAMESPACE, "two", 8080).await?, "/").await?, "third");
        lab.cluster.delete(&two.manifest()).await?;
        lab.probe("one", &[], json!({})).await?;
        for object in [service("one"), slice(NAMESPACE, "one"), service("two"), slice(NAMESPACE, "two")] {
            gone(&lab, &object).await?;
        }

        let mut foreign = service("taken");
        foreign["spec"] = json!({"ports": [{"port": 53}]});
        let foreign = lab.cluster.apply(&foreign).await?;
        lab.probe("taken", &[], spec).await?.not_ready(&lab.cluster, "ServiceConflict").await?;
        assert_eq!(lab.cluster.get(&foreign).await?, foreign);
        Ok(())
    })
    .await
}

/// A configuration whose webhooks match nothing. The first calls the operator, and the second another Service.
fn webhooks() -> Value {
    let hook = |service: &str| {
        json!({
            "name": format!("{service}.hibernal.test"), "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"service": {"name": service, "namespace": NAMESPACE}},
        })
    };
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "hooks"}, "webhooks": [hook("secure"), hook("other")],
    })
}

fn converted_definition() -> Value {
    let webhook =
        json!({"conversionReviewVersions": ["v1"], "clientConfig": webhooks()["webhooks"][0]["clientConfig"]});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "things.hibernal.test", "labels": {"hibernal.dev/inject-ca": "true"}},
        "spec": {
            "group": "hibernal.test", "scope": "Cluster", "names": {"kind": "Thing", "plural": "things"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}],
            "conversion": {"strategy": "Webhook", "webhook": webhook},
        },
    })
}

/// Calls the operator as the API server would with `config`, and returns the certificate that it showed.
async fn call(address: SocketAddr, config: &Value) -> Result<CertificateDer<'static>> {
    let bundle = BASE64_STANDARD.decode(config["caBundle"].as_str().context("there is no caBundle")?)?;
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&bundle).flatten());
    let tls = rustls::ClientConfig::builder_with_provider(hibernal_tls::provider());
    let tls = Arc::new(tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth());
    let name = format!("secure.{NAMESPACE}.svc").try_into()?;
    let stream = tokio_rustls::TlsConnector::from(tls).connect(name, TcpStream::connect(address).await?).await?;
    let shown = stream.get_ref().1.peer_certificates().context("it showed no certificate")?[0].clone();
    ensure!(body(stream, "/").await? == "hello");
    Ok(shown)
}

#[tokio::test]
async fn certificates_are_injected_and_renewed_with_no_failed_call() -> Result<()> {
    isolated(async || {
        let mut lab = Lab::prepare().await?;
        lab.host.args.push("--listen-certificate-life=24s".into());
        lab.restart_host().await?;
        lab.cluster.apply(&converted_definition()).await?;
        let spec = listening(json!({"port": 9443, "servicePort": 443, "tls": true}));
        let operator = lab.probe("secure", &["serve 9443 hello"], spec).await?;
        operator.ready(&lab.cluster).await?;
        let address = lab.cluster.endpoint(NAMESPACE, "secure", 443).await?;
        lab.cluster.apply(&webhooks()).await?;

        let hooked = async || call(address, &lab.cluster.get(&webhooks()).await?["webhooks"][0]["clientConfig"]).await;
        let first = eventually("the caBundle", hooked).await?;
        let renewed = eventually("a new certificate", async || match hooked().await {
            Ok(shown) if shown == first => anyhow::bail!("it is still the first"),
            outcome => Ok(outcome),
        });
        renewed.await?.context("a call failed while the certificate was renewed")?;
        assert!(lab.cluster.get(&webhooks()).await?["webhooks"][1]["clientConfig"]["caBundle"].is_null());
        let definition = lab.cluster.get(&converted_definition()).await?;
        call(address, &definition["spec"]["conversion"]["webhook"]["clientConfig"]).await?;

        let before = lab.host.swapped(std::slice::from_ref(&operator)).await?.swap_ins(&operator)?;
        assert!(get(address, "/").await.is_err());
        assert_eq!(lab.host.metrics().await?.swap_ins(&operator)?, before, "a caller without TLS woke it");
        assert_eq!(operator.status(&lab.cluster).await?.restarts, 0);
        Ok(())
    })
    .await
}
