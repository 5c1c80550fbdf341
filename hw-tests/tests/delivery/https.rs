//! `https://` modules.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use hibernal_hw_tests::{Authority, Guest, Operator, Ring, digest, eventually};
use http::{Response, StatusCode, header};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::server::{Server, status};
use crate::support::{DEMO, Site, assert_has, hex_digest, padded, sleeper};

fn fetching(name: &str, url: &str, module: &[u8]) -> Operator {
    Operator::new(DEMO, name, url).with(json!({"module": {"digest": digest(module)}}))
}

#[tokio::test]
async fn a_module_arrives_over_a_link_that_keeps_dropping_and_then_runs_offline() -> Result<()> {
    let mut site = Site::new().await?;
    let module = site.ring_module(Guest::Rust(0)).await?;
    let server = Server::files(&site.go_online()?, site.workstation.path(""), module.len() / 4 + 1).await?;
    site.restart().await?;
    let mut ring = Ring::create(&site.cluster, "ring", 2).await?;
    for hop in 0..2 {
        let operator = ring.operator(hop, &server.url(&Guest::Rust(0).file_name()));
        operator.with(json!({"module": {"digest": digest(&module)}})).apply(&site.cluster).await?;
    }
    eventually("the first resumption", async || {
        ensure!(server.requests().len() >= 2, "{:?}", server.requests());
        Ok(())
    })
    .await?;
    site.restart().await?;
    ring.send().await?;
    let requests = server.requests();
    let from_the_start = requests.iter().filter(|request| request.ends_with("whole")).count();
    assert!(from_the_start == 1 && requests.len() >= 4, "{requests:?}");

    server.set_offline(true);
    site.restart().await?;
    ring.send().await.map(drop)
}

#[tokio::test]
async fn each_failed_download_says_why() -> Result<()> {
    let mut site = Site::new().await?;
    let (authority, module) = (site.go_online()?, sleeper("a"));
    site.restart().await?;
    let other_address = Server::start(&authority, [127, 0, 0, 2].into(), async |_| status(StatusCode::OK)).await?;
    let stranger = Server::files(&Authority::new("stranger")?, site.workstation.path(""), usize::MAX).await?;
    let (away, body) = (other_address.url("a.wasm"), Bytes::from(module.clone()));
    let server = Server::start(&authority, Ipv4Addr::LOCALHOST, move |request| {
        let redirect = |to: &str| Response::builder().status(302).header(header::LOCATION, to).body(Bytes::new());
        let host = request.headers()[header::HOST].to_str().unwrap();
        let response = match request.uri().path() {
            "/a.wasm" => Ok(Response::new(body.clone())),
            "/moved" => redirect("/a.wasm"),
            "/away" => redirect(&away),
            "/circle" => redirect("/circle"),
            "/plain" => redirect(&format!("http://{host}/a.wasm")),
            "/huge" => Response::builder().header(header::CONTENT_LENGTH, 1u64 << 40).body(body.clone()),
            "/busy" => Ok(status(StatusCode::SERVICE_UNAVAILABLE)),
            _ => Ok(status(StatusCode::NOT_FOUND)),
        };
        std::future::ready(response.unwrap())
    })
    .await?;

    let cases = [
        (server.url("a.wasm"), "not the expected"),
        (server.url("absent?token=hush"), "404"),
        (server.url("away"), "127.0.0.2, which is a loopback address"),
        (server.url("circle"), "redirects more than"),
        (server.url("plain"), "not HTTPS"),
        (server.url("huge"), "too large"),
        (server.url("busy"), "503"),
        (stranger.url("a.wasm"), "UnknownIssuer"),
        (other_address.url("a.wasm"), "--allow-destination"),
        (server.url("a.wasm").replace("https", "http"), "must begin with"),
    ];
    let mut operators = Vec::new();
    for (n, (url, _)) in cases.iter().enumerate() {
        operators.push(fetching(&format!("case-{n}"), url, url.as_bytes()).apply(&site.cluster).await?);
    }
    for (operator, (_, cause)) in operators.iter().zip(&cases) {
        assert!(!operator.not_ready(&site.cluster, cause).await?.message.contains("hush"));
    }
    let undigested = Operator::new(DEMO, "undigested", &server.url("a.wasm")).apply(&site.cluster).await?;
    undigested.not_ready(&site.cluster, "digest is required").await?;
    assert!(other_address.requests().is_empty() && !site.has_module(&module));

    // The start of another file is in the way, and this server knows neither lengths nor ranges.
    fs::write(site.host.data_dir().join(format!("downloads/{}.part", hex_digest(&module))), "stale")?;
    fetching("a", &server.url("moved"), &module).apply(&site.cluster).await?;
    site.runs("a", &module).await
}

#[tokio::test]
async fn loopback_is_refused_by_default_and_a_proxy_is_used() -> Result<()> {
    let mut site = Site::start().await?;
    let module = padded(sleeper("a"), 4096);
    site.workstation.write("a.wasm", &module)?;
    let server = Server::files(&site.go_online()?, site.workstation.path(""), usize::MAX).await?;
    let target = format!("localhost:{}", server.address.port());
    let operator = fetching("a", &format!("https://{target}/a.wasm"), &module).apply(&site.cluster).await?;
    assert_has(operator.not_ready(&site.cluster, "loopback").await?.message, "localhost is at");
    assert!(server.requests().is_empty());

    // It leads to the one server, whatever it is asked for.
    let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    site.host.env = vec![
        ("HTTPS_PROXY".into(), format!("http://{}", proxy.local_addr()?).into()),
        ("NO_PROXY".into(), "127.0.0.1".into()),
    ];
    let asked = Arc::new(Mutex::new(String::new()));
    let (record, address) = (asked.clone(), server.address);
    tokio::spawn(async move {
        while let Ok((client, _)) = proxy.accept().await {
            let record = record.clone();
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while client.read_line(&mut head).await? > 2 {}
                *record.lock() = head;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(address).await?).await
            });
        }
    });
    // Bytes that a power cut has spoiled.
    fs::write(site.host.data_dir().join(format!("downloads/{}.part", hex_digest(&module))), [0; 100])?;
    site.restart().await?;
    site.runs("a", &module).await?;
    assert_has(&*asked.lock(), &format!("CONNECT {target} "));
    assert_eq!(server.requests(), ["/a.wasm bytes=100-", "/a.wasm whole"]);
    Ok(())
}
