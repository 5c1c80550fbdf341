//! What every device must do, emulated or real. It needs nothing but a kubeconfig and a signing key.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, digest, eventually_within};
use serde_json::Value;

use crate::workstation::Workstation;

/// How long one step may take on an emulated processor that shares a loaded machine.
pub const SLOW: Duration = Duration::from_secs(900);

/// Repeats `attempt` until it succeeds, gently enough for an emulated device, and logs how long that took.
pub async fn patiently<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = std::time::Instant::now();
    let paced = async || {
        let result = attempt().await;
        if result.is_err() {
            tokio::time::sleep((start.elapsed() / 20).clamp(Duration::from_secs(2), Duration::from_secs(10))).await;
        }
        result
    };
    let value = eventually_within(SLOW, what, paced).await?;
    println!("{:4} s  {what}", start.elapsed().as_secs());
    Ok(value)
}

/// Makes `ring.hib`, with native code for `targets`. Its version is the time, so a device always takes it.
pub async fn bundle(workstation: &Workstation, key: &str, targets: &str) -> Result<()> {
    bundle_with("hibernal", workstation, key, targets).await
}

/// The same with another `cli`.
pub async fn bundle_with(cli: &str, workstation: &Workstation, key: &str, targets: &str) -> Result<()> {
    let module = Guest::Rust(0).module()?;
    workstation.write("ring.yaml", include_str!("ring.yaml").replace("DIGEST", &digest(&module)))?;
    workstation.write("ring.wasm", module)?;
    let version = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let flags = format!("--name hibernal-test --version {version} --module ring.wasm --precompile {targets}");
    workstation.run(&format!("{cli} bundle create --key {key} --out ring.hib {flags} ring.yaml")).await.map(drop)
}

/// Waits until the device serves its own resource to kubectl.
pub async fn answers(workstation: &Workstation) -> Result<()> {
    // Discovery at every try would slow the boot down.
    let raw = "kubectl get --raw /apis/hibernal.dev/v1alpha1/wasmoperators --request-timeout 30s";
    patiently("the API server has WasmOperators", async || workstation.run(raw).await).await?;
    patiently("kubectl get wasmoperators", async || workstation.run("kubectl get wasmoperators").await).await.map(drop)
}

/// Waits until the CLI reaches the daemon.
pub async fn managed(workstation: &Workstation) -> Result<()> {
    patiently("the management API answers", async || workstation.run("hibernal ls bundles").await).await.map(drop)
}

/// Sees the installed ring operator reconcile, swap out, wake for a change, and log.
pub async fn works(workstation: &Workstation) -> Result<()> {
    patiently("the operator is Ready", async || listing(workstation).await).await?;
    reconciles(workstation).await?;
    let asleep = patiently("the operator is swapped out", async || {
        let row = listing(workstation).await?;
        ensure!(row["live"]["swapOuts"].as_u64() > row["live"]["swapIns"].as_u64(), "{row}");
        Ok(row)
    })
    .await?;
    reconciles(workstation).await?;
    let woken = patiently("the operator is listed", async || listing(workstation).await).await?;
    ensure!(woken["live"]["swapIns"].as_u64() > asleep["live"]["swapIns"].as_u64(), "it did not wake: {woken}");
    ensure!(woken["restarts"] == asleep["restarts"], "it was restarted: {woken}");
    let log = patiently("hibernal logs", async || workstation.run("hibernal logs ring -n hibernal-test").await).await?;
    ensure!(log.contains(&Guest::Rust(0).marker()), "its log is {log:?}");
    Ok(())
}

/// The operator's row in `hibernal ls`, if it is Ready and the daemon knows it.
async fn listing(workstation: &Workstation) -> Result<Value> {
    let rows: Vec<Value> = serde_json::from_str(&workstation.run("hibernal ls -n hibernal-test -o json").await?)?;
    let row = rows.into_iter().next().context("there is no operator")?;
    ensure!(row["ready"] == true && row["live"].is_object(), "{row}");
    Ok(row)
}

pub async fn reconciles(workstation: &Workstation) -> Result<()> {
    let nonce = fastrand::u32(..).to_string();
    let kind = "apiVersion: ring.hibernal.dev/v1\nkind: TestResource";
    workstation.write("token.yaml", format!("{kind}\nmetadata: {{name: token}}\nspec: {{nonce: {nonce}}}"))?;
    patiently("the operator copies a change", async || {
        workstation.run("kubectl apply --server-side --validate=false -n hibernal-test -f token.yaml").await?;
        let copied =
            workstation.run("kubectl get testresource token -n hibernal-test-out -o jsonpath={.spec.nonce}").await?;
        ensure!(copied == nonce, "it has copied {copied}, not {nonce}");
        Ok(())
    })
    .await
}

/// Installs `ring.hib` over the network, sees it work, and removes it.
pub async fn works_when_pushed(workstation: &Workstation) -> Result<()> {
    managed(workstation).await?;
    workstation.run("hibernal push ring.hib").await?;
    works(workstation).await?;
    workstation.run("hibernal rm bundle/hibernal-test").await?;
    workstation.refuses("kubectl get wasmoperator ring -n hibernal-test", "not found").await
}
