//! `hibernal fleet import` and `fleet ls`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_config::{Config, Seed};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::workstation::Workstation;

async fn list(workstation: &Workstation, flags: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_str(&workstation.run(&format!("hibernal fleet ls -o json {flags}")).await?)?)
}

#[tokio::test]
async fn an_imported_device_is_selected_and_flashed_with_its_row() -> Result<()> {
    let workstation = Workstation::new().await?;
    let rows = "name,address,labels.site,values.port\nshed,192.0.2.7/24,north,0080\nbarn,,south,\"a\n\"\"b\"\": #\"\n";
    workstation.write_on_windows("sites.csv", rows)?;
    assert_eq!(workstation.run("hibernal fleet import sites.csv").await?, "2 new, 0 changed, 0 unchanged");
    workstation.write("bad.csv", "name,address\nloft,\nshed,nowhere")?;
    workstation.refuses("hibernal fleet import bad.csv", "line 3: address").await?;
    let listed = list(&workstation, "--offline -l 'site notin (south)'").await?;
    assert_eq!((listed.len(), &listed[0]["values"]), (1, &json!({"port": "0080"})));

    for (name, value, has_address) in [("shed", "0080", true), ("barn", "a\n\"b\": #", false)] {
        workstation.run(&format!("mkdir {name}; hibernal configure {name} --name {name} --label tier=1")).await?;
        let config = Config::read(&workstation.path(&format!("{name}/hibernal.yaml")))?;
        assert_eq!(
            (&*config.values["port"], config.network.address.is_some(), config.labels.len()),
            (value, has_address, 2)
        );
    }
    assert_eq!(list(&workstation, "--offline -l tier=1").await?.len(), 2);
    workstation.refuses("hibernal top -l site=west", "no device of the fleet has the labels").await
}

/// Answers as a healthy device would, whichever it is asked about.
async fn serve(listener: TcpListener, tls: rustls::ServerConfig) -> Result<()> {
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    let answer = async |request: http::Request<hyper::body::Incoming>| {
        let list = |items| json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items});
        let body = match request.uri().path().rsplit('/').next() {
            Some("bundles") => list(
                json!([{"apiVersion": "v1", "kind": "Bundle", "metadata": {}, "status": {"name": "site", "version": 7, "earlier": [], "busy": false}}]),
            ),
            Some("wasmoperators") => list(json!([])),
            _ => json!({"metadata": {}, "spec": {}, "status": {"os": {"version": "1.2.0", "phase": "Idle"}}}),
        };
        // A distant site.
        tokio::time::sleep(Duration::from_millis(200)).await;
        Ok::<_, Infallible>(http::Response::new(body.to_string()))
    };
    loop {
        let handshake = acceptor.accept(listener.accept().await?.0);
        tokio::spawn(async move {
            let (stream, service) = (TokioIo::new(handshake.await?), hyper::service::service_fn(answer));
            anyhow::Ok(hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await?)
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it is timed, and so is for `make test-fleet`"]
async fn five_hundred_devices_are_listed_within_15_s_though_a_tenth_are_silent() -> Result<()> {
    let (workstation, seed) = (Workstation::new().await?, Seed::generate("mock", SystemTime::now())?);
    let (live, silent) = (TcpListener::bind("127.0.0.1:0").await?, TcpListener::bind("127.0.0.1:0").await?);
    let (addresses, until) =
        ([silent.local_addr()?, live.local_addr()?], SystemTime::now() + Duration::from_secs(3600));
    let (own, user) = (
        seed.authority("server-ca")?.server(&["mock".into()], until)?,
        seed.authority("client-ca")?.client("a", None, until)?,
    );
    let clients = hibernal_tls::client_verifier(seed.file("client-ca.crt")?.as_bytes())?;
    let server = tokio::spawn(serve(live, hibernal_tls::server(&own.certificate, &own.key, Some(clients))?));
    let login = json!({"client-certificate-data": BASE64_STANDARD.encode(user.certificate), "client-key-data": BASE64_STANDARD.encode(user.key)});
    let (mut clusters, mut users, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
    for number in 0..500 {
        let (name, server) = (format!("site-{number}"), format!("https://{}", addresses[usize::from(number % 10 > 0)]));
        std::fs::create_dir_all(workstation.path(&format!("fleet/devices/{name}")))?;
        let record = Config { seed: Some(seed.clone()), ..Config::named(&name) };
        workstation.write(&format!("fleet/devices/{name}/hibernal.yaml"), record.to_yaml())?;
        let authority = BASE64_STANDARD.encode(seed.file("server-ca.crt")?);
        clusters.push(json!({"name": name, "cluster": {"server": server, "tls-server-name": "mock", "certificate-authority-data": authority}}));
        users.push(json!({"name": name, "user": login}));
        contexts.push(json!({"name": name, "context": {"cluster": name, "user": name}}));
    }
    workstation
        .write("fleet/kubeconfig", json!({"clusters": clusters, "users": users, "contexts": contexts}).to_string())?;

    let began = Instant::now();
    let (rows, took) = (list(&workstation, "").await?, began.elapsed());
    println!("500 devices were listed in {took:.1?}");
    let count = |rows: &[Value], field: &str, value: Value| rows.iter().filter(|row| row[field] == value).count();
    assert_eq!((count(&rows, "health", json!("ok")), count(&rows, "online", json!(false))), (450, 50), "{}", rows[1]);
    assert!(took < Duration::from_secs(15));
    server.abort();
    let remembered = list(&workstation, "--offline").await?;
    assert_eq!(
        (count(&remembered, "bundles", json!({"site": 7})), count(&remembered, "lastSeen", Value::Null)),
        (450, 50)
    );
    Ok(())
}
