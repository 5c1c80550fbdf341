//! The workstation's commands, with no cluster.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use hibernal_hw_tests::digest;

use crate::support::{Workstation, assert_has, sleeper};

const CREATE: &str = "bundle create --key site.key --name demo --version 7";
const OPERATOR: &str = "\
apiVersion: hibernal.dev/v1alpha1
kind: WasmOperator
metadata: {name: ring, namespace: demo}
spec:
  idle:
    policy: Never
";

#[tokio::test]
async fn a_key_is_private_and_never_overwritten() -> Result<()> {
    let workstation = Workstation::new().await?;
    let key = fs::read(workstation.path("site.key"))?;
    assert_eq!(fs::metadata(workstation.path("site.key"))?.permissions().mode() & 0o777, 0o600);
    assert_has(workstation.refusal("keygen --out site").await?, "site.key exists");
    workstation.write("a.wasm", sleeper("a"))?;
    assert_has(
        workstation.refusal(&format!("{CREATE} --module a.wasm --out ./site.key")).await?,
        "is one of the inputs",
    );
    assert_eq!(fs::read(workstation.path("site.key"))?, key);
    Ok(())
}

#[tokio::test]
async fn verify_lists_a_trusted_bundle_and_refuses_others() -> Result<()> {
    let workstation = Workstation::new().await?;
    workstation.hibernal("keygen --out other.v2").await?;
    let modules = [sleeper("a"), sleeper("b")];
    workstation.write("a.wasm", &modules[0])?;
    workstation.write("b.wasm", &modules[1])?;
    workstation.write("ring.yaml", format!("{OPERATOR}  module: {{digest: {}}}\n", digest(&modules[1])))?;
    workstation.hibernal(&format!("{CREATE} --out demo.hib --module a.wasm b.wasm ring.yaml")).await?;

    let listing = workstation.hibernal("bundle verify --trust other.v2.pub --trust site.pub demo.hib").await?;
    for part in ["demo version 7", &digest(&modules[0]), &digest(&modules[1]), "WasmOperator demo/ring"] {
        assert_has(&listing, part);
    }
    assert_has(workstation.refusal("bundle verify --trust other.v2.pub demo.hib").await?, "not trusted");
    assert_has(workstation.refusal("bundle verify demo.hib").await?, "no signing key is trusted");
    Ok(())
}

#[tokio::test]
async fn manifests_from_windows_give_the_same_bundle() -> Result<()> {
    let workstation = Workstation::new().await?;
    let module = sleeper("a");
    workstation.write("a.wasm", &module)?;
    workstation.write("clean.yaml", format!("{OPERATOR}  module: {{digest: {}}}\n", digest(&module)))?;
    // This one also leaves the module for the CLI to fill in.
    let windows = format!("\u{feff}---\n---\n{OPERATOR}---\n# the end\n").replace('\n', "\r\n");
    workstation.write("windows.yaml", windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())?;
    for name in ["clean", "windows"] {
        workstation.hibernal(&format!("{CREATE} --out {name}.hib --module a.wasm {name}.yaml")).await?;
    }
    assert!(fs::read(workstation.path("clean.hib"))? == fs::read(workstation.path("windows.hib"))?);
    Ok(())
}

#[tokio::test]
async fn a_mistake_names_its_file_and_leaves_the_old_bundle() -> Result<()> {
    let workstation = Workstation::new().await?;
    workstation.write("a.wasm", sleeper("a"))?;
    workstation.write("page.wasm", "<html>")?;
    workstation.write("ring.yaml", OPERATOR)?;
    workstation.write("typo.yaml", OPERATOR.replace("policy", "polcy"))?;
    workstation.write("short.yaml", format!("{OPERATOR}  module: {{digest: abc}}\n"))?;
    workstation.write("empty.yaml", "")?;
    workstation.write("demo.hib", "the old bundle")?;
    for (inputs, file, cause) in [
        ("--module a.wasm typo.yaml", "typo.yaml", r#"unknown field "spec.idle.polcy""#),
        ("--module a.wasm short.yaml", "short.yaml", "is not a digest"),
        ("--module a.wasm ring.yaml short.yaml", "short.yaml", "replaces its namesake in ring.yaml"),
        ("--module a.wasm absent.yaml", "absent.yaml", "No such file"),
        ("--module a.wasm empty.yaml", "empty.yaml", "no objects"),
        ("--module page.wasm ring.yaml", "page.wasm", "not a WebAssembly"),
        ("ring.yaml", "ring.yaml", "needs a digest or a url"),
    ] {
        let said = workstation.refusal(&format!("{CREATE} --out demo.hib {inputs}")).await?;
        assert_has(&said, file);
        assert_has(&said, cause);
    }
    assert_eq!(fs::read(workstation.path("demo.hib"))?, b"the old bundle");
    Ok(())
}
