//! Native code in bundles.

use std::fs;
use std::process::Command;

use anyhow::Result;
use hibernal_bundle::{Builder, SigningKey};
use hibernal_hw_tests::{Guest, Ring, compiled, dist, files_under, output};

use crate::support::{Site, assert_has, from_store, hex_digest, sleeper, stored};

async fn engine_id() -> Result<String> {
    let mut command = Command::new(dist("hibernald")?);
    command.arg("engine-id");
    Ok(output(command).await?.trim().to_owned())
}

/// A site with too little memory to compile anything, as a small board has for a Go module.
async fn small_board() -> Result<Site> {
    let mut site = Site::new().await?;
    site.flag("--compile-memory", "1Mi");
    site.restart().await?;
    Ok(site)
}

#[tokio::test]
async fn a_go_operator_starts_from_bundled_code_and_the_bundle_streams() -> Result<()> {
    let site = small_board().await?;
    let mut ring = Ring::create(&site.cluster, "ring", 1).await?;
    // Not `bundle create --precompile`, which would compile for minutes what the tests' cache holds.
    let (path, mut builder, mut bundle) = (dist("operators/ring-go.wasm")?, Builder::default(), Vec::new());
    let module = builder.module(&path)?;
    builder.code(module, &engine_id().await?, &compiled(&path).await?)?;
    let operator = from_store(ring.operator(0, ""), &Guest::Go(0).module()?);
    let mut suspended = operator.manifest();
    suspended["spec"]["suspend"] = true.into();
    builder.manifests([suspended.try_into().map_err(anyhow::Error::msg)?]);
    builder.write("ring", 1, &SigningKey::read(&site.workstation.path("site.key"))?, &mut bundle)?;

    // It arrives suspended, so that the peak is the install's alone. Writing 5 resets the peak to the present size.
    fs::write(format!("/proc/{}/clear_refs", site.host.pid()?), "5")?;
    let before = site.host.proc_number("status", "VmHWM:")?;
    site.sideload(&bundle, true).await?;
    let grown = site.host.proc_number("status", "VmHWM:")? - before;
    println!("installing {} bytes raised the daemon's peak memory by {grown} KiB", bundle.len());
    assert!(grown < 32 << 10, "the peak rose by {grown} KiB");

    operator.with(serde_json::json!({"suspend": false})).apply(&site.cluster).await?;
    ring.send().await?;
    assert!(!site.host.log().contains("compiling"));
    Ok(())
}

#[tokio::test]
async fn only_code_for_the_running_engine_is_taken() -> Result<()> {
    let mut site = small_board().await?;
    let create = async |site: &Site, name: &str, targets: &str| {
        site.workstation.write("a.wasm", sleeper(name))?;
        site.workstation.write("a.yaml", stored(name, &sleeper(name)).manifest().to_string())?;
        let words = "bundle create --key site.key --out a.hib --version 1 --module a.wasm a.yaml";
        let listing = site.workstation.hibernal(&format!("{words} --name {name} --precompile {targets}")).await?;
        anyhow::Ok((fs::read(site.workstation.path("a.hib"))?, listing))
    };
    let (both, listing) = create(&site, "both", "x86_64,aarch64").await?;
    assert_eq!(listing.matches("  code ").count(), 2, "{listing}");
    site.sideload(&both, true).await?;
    let code = site.host.data_dir().join("code");
    assert_eq!(
        files_under(&code),
        [code.join(format!("{}-{}.cwasm", hex_digest(&sleeper("both")), engine_id().await?))]
    );
    assert!(!site.host.log().contains("compiling"));

    // With another processor's code the board says why it cannot run the module, and a larger one compiles it.
    let other = if cfg!(target_arch = "x86_64") { "aarch64" } else { "x86_64" };
    let (foreign, _) = create(&site, "foreign", other).await?;
    assert_has(site.sideload(&foreign, false).await?, "memory");
    assert_eq!(files_under(&code).len(), 1);
    site.host.args.truncate(site.host.args.len() - 2);
    site.restart().await?;
    site.sideload(&foreign, true).await?;
    site.runs("foreign", &sleeper("foreign")).await
}
