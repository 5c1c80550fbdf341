//! An update whose wasmtime is another, from a channel and from a stick.

use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytes::Bytes;
use hibernal_hw_tests::{ControlPlane, Operator, digest, eventually, files_under};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;

use crate::appliance::Appliance;
use crate::stub;
use crate::workstation::Workstation;

/// Waits for ever, and is compiled in no time.
const SLEEPER: &str = r#"(module
    (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
    (memory (export "memory") 1)
    (func (export "_start")
        (i32.store (i32.const 16) (i32.const 1))
        (i64.store (i32.const 24) (i64.const 3600000000000))
        (loop (drop (call $poll (i32.const 0) (i32.const 64) (i32.const 1) (i32.const 128))) (br 0))))"#;

/// Serves a folder on loopback, and gives its URL.
async fn serve(folder: PathBuf) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let folder = folder.clone();
            let answer = service_fn(move |request: http::Request<_>| {
                let file = fs::read(folder.join(&request.uri().path()[1..])).unwrap_or_default();
                std::future::ready(Ok::<_, Infallible>(http::Response::new(Full::new(Bytes::from(file)))))
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
        }
    });
    Ok(url)
}

#[tokio::test]
async fn a_node_gets_code_for_the_next_engine_first_or_names_the_operators_that_lack_it() -> Result<()> {
    let (cluster, workstation) = (ControlPlane::start().await?, Workstation::new().await?);
    let mut node = Appliance::new(&cluster, "shed", true)?;
    workstation.run("mkdir stick stable").await?;
    node.host.args = ["--allow-destination=127.0.0.1", "--channel-interval=1s"].map(Into::into).into();
    node.host.args.extend(["--channel".into(), serve(workstation.path("stable")).await?.into()]);
    node.host.args.extend(["--trust".into(), workstation.path("fleet/signing.pub").into()]);
    node.host.args.extend(["--sideload-dir".into(), workstation.path("stick").into()]);
    node.host.restart(&cluster).await?;

    let module = wat::parse_str(SLEEPER)?;
    cluster.namespace("site").await?;
    cluster.service_account("site", "default").await?;
    let operator =
        Operator { spec: json!({"module": {"digest": digest(&module)}}), ..Operator::new("site", "pump", "") };
    workstation.write("pump.wasm", module)?;
    workstation.write("pump.yaml", operator.manifest().to_string())?;
    let create = "hibernal bundle create --key fleet/signing.key --name pump --version 1 --module pump.wasm pump.yaml";
    workstation.run(&format!("{create} --out stick/pump.hib")).await?;
    eventually("the install", async || workstation.run("grep '\"ok\": true' stick/pump.hib.result").await).await?;
    let has_code = |engine: &str| {
        files_under(&node.host.data_dir().join("code")).iter().any(|file| file.to_string_lossy().contains(engine))
    };
    let target = std::env::consts::ARCH;
    let engine = |name: &str| format!("[ $1 != engine-id ] || {{ echo {target}.{name}; exit; }}");

    // A small module is compiled on the device.
    node.next_hibernald(&engine("second"))?;
    stub::make(&workstation, "next", "2.0.0 x86_64 1.34.0", "fleet").await?;
    workstation.run("hibernal publish next.raucb stable").await?;
    node.says(&cluster, "Restarting", "2.0.0").await?;
    ensure!(has_code(".second."));
    node.comes_back(Ok(())).await?;
    node.says(&cluster, "Idle", "").await?;

    // The device's compiler is the one that is confined, and this one has too little memory.
    let starved = "case $* in *--confine*) echo out of memory >&2; exit 71 ;; esac";
    let next = node.next_hibernald(&format!("{}\n{starved}", engine("third")))?;
    stub::make(&workstation, "next", "3.0.0 x86_64 1.34.0", "fleet").await?;
    workstation.run("mv next.raucb stick/NEXT.RAUCB").await?;
    let os = node.says(&cluster, "Blocked", &format!("no code for its engine {target}.third for site/pump")).await?;
    ensure!(os["message"].to_string().contains("out of memory") && !node.is_switching(), "{os}");
    workstation
        .run(&format!("{create} --out stick/again.hib --precompile {target} --hibernald '{}'", next.display()))
        .await?;
    node.says(&cluster, "Restarting", "3.0.0").await?;
    ensure!(has_code(".third."));
    Ok(())
}
