//! One control plane for the whole run, and a namespace, relay and gateway for each test.

mod events;
mod scene;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_gateway::Timing;
use hibernal_hw_tests::{ControlPlane, ControlPlaneOptions, PATIENCE, eventually};
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub use hibernal_hw_tests::Relay;

pub use self::{
    events::{Events, JSON, PROTOBUF, contains, summary, version},
    scene::{Scene, call, connect, exchange, get},
};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static CLUSTER: Mutex<Option<Arc<ControlPlane>>> = Mutex::new(None);

/// Held by tests that read or compact etcd's history.
pub static HISTORY: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Short upstream watches: the server sends a bookmark two seconds before each ends.
pub fn brief_legs() -> Timing {
    Timing { reauthorise_every: Duration::from_secs(4), ..Timing::default() }
}

/// The shared control plane. Secrets bypass its watch cache, so that compaction makes their versions expire.
pub fn cluster() -> Arc<ControlPlane> {
    extern "C" fn stop() {
        CLUSTER.lock().take();
    }
    let start = || {
        // SAFETY: `stop` takes no arguments and lives as long as the process.
        unsafe { libc::atexit(stop) };
        let apiserver_flags =
            ["--watch-cache-sizes=secrets#0", "--feature-gates=CBORServingAndStorage=true"].map(String::from).into();
        let options = ControlPlaneOptions { apiserver_flags, needs_etcd: true, ..Default::default() };
        Arc::new(RUNTIME.block_on(ControlPlane::start_with(options)).unwrap())
    };
    CLUSTER.lock().get_or_insert_with(start).clone()
}

/// Runs a future to its end, or fails it for taking too long.
pub fn block_on<T>(test: impl Future<Output = Result<T>>) -> Result<T> {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE * 2, test).await.context("the test hung")? })
}

/// Runs a test in a scene of its own on the shared control plane.
pub fn run(timing: Timing, test: impl AsyncFnOnce(&ControlPlane, Scene) -> Result<()>) -> Result<()> {
    let cluster = cluster();
    block_on(async { test(&cluster, Scene::new(&cluster, timing).await?).await })
}

/// Like [`run`], but every task that the test spawns is on the calling thread.
pub fn run_on_one_thread(test: impl AsyncFnOnce(&ControlPlane, &Scene) -> Result<()>) -> Result<()> {
    let cluster = cluster();
    let scene = block_on(Scene::new(&cluster, Timing::default()))?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(test(&cluster, &scene))
}

/// Waits until `condition` holds.
pub async fn until(what: &str, condition: impl Fn() -> bool) -> Result<()> {
    eventually(what, async || condition().then_some(()).context("it has not happened")).await
}

/// Discards etcd's history before `revision`.
pub async fn compact(cluster: &ControlPlane, revision: u64) -> Result<()> {
    let etcd = cluster.etcd_url().context("this test needs etcd: set HIBERNAL_CONTROL_PLANE=kube-apiserver")?;
    let body = json!({"revision": revision}).to_string();
    let client = Client::builder(TokioExecutor::new()).build_http();
    let response = client.request(Request::post(format!("{etcd}/v3/kv/compaction")).body(body)?).await?;
    anyhow::ensure!(response.status().is_success(), "etcd answered {}", response.status());
    Ok(())
}

/// A ConfigMap or Secret that holds `text`.
pub fn object(resource: &str, namespace: &str, name: &str, labels: Value, text: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": if resource == "secrets" { "Secret" } else { "ConfigMap" },
        "metadata": {"namespace": namespace, "name": name, "labels": labels},
        "data": {"text": BASE64_STANDARD.encode(text)},
    })
}

/// Checks that `status` is a whole `v1` `Status` that reports this failure.
#[track_caller]
pub fn assert_failure(status: &Value, code: u16, reason: &str) {
    let found = ["apiVersion", "kind", "status", "reason", "code"].map(|field| &status[field]);
    assert_eq!(json!(found), json!(["v1", "Status", "Failure", reason, code]), "{status}");
    assert!(status["metadata"].is_object() && status["message"].is_string(), "{status}");
}
