//! The same manifests, given to kubectl and to `bundle create`.

use std::fs;

use anyhow::Result;
use hibernal_bundle::Manifest;
use hibernal_hw_tests::{ControlPlane, output};
use serde_json::{Value, json};

use crate::support::{Workstation, assert_has, case, object, sleeper};

const HEAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n";
const JSON: &str =
    r#"{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"a": "\ud83d\ude00\/"}}"#;

/// `text`, as editors and shells save it.
pub fn saved(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.into(),
        text.replace('\n', "  \n").trim_end().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into(),
    ]
}

fn samples() -> Result<Vec<Vec<u8>>> {
    let other = HEAD.replace("name: a", "name: b");
    let bodies = [
        "x: [yes, No, on, OFF, y, n, ~, null, Null, '', 'yes', true, =, 2026-01-02, 2026-01-02T03:04:05Z, 1:30, 1.2.3]",
        "x: [0644, 0o17, 0x1F, 0b11, 1_000, +1, -0, 08, 1e3, 1.0, .5, 1., 1.10, 1e-7, 9007199254740993]",
        "x: {1: a, 1.5: b, true: c, 'on': d, no: e, 0x10: f}",
        "x: [!!str 1, !!int '2', !!float 3, !!binary aGk=, !custom text]",
        "base: &base {a: 1, b: 2}\nx: {<<: *base, b: 3}\nz: [*base, *base]",
        "x: {a: 1, a: 2}\nz: 1\nz: 2",
        "x: |+\n  kept\n\nz: >-\n  folded\n  text\nw: \"a\\tb\\u00e9\u{a0}\"\nv: a #comment\nu: a#b",
        "x: [\n1,\n2,\n]\nz:\n- a\n-   b",
        "x: 'a\n  b'\nz:\ta",
        "x:\n\ta: 1",
        "x: {{ .Values.x }}",
        "x: *absent",
        "x: .inf",
    ];
    let mut texts = Vec::from(bodies.map(|body| format!("{HEAD}{body}\n")));
    texts.extend([
        format!("---\n# Source: a\n---\n{HEAD}--- # next\n{other}...\n"),
        format!("{JSON}\n{}", JSON.replace(r#""name": "a""#, r#""name": "b""#)),
        JSON.replace(", ", ",\n\t"),
        format!(r#"{{"apiVersion": "v1", "kind": "List", "items": [{{"apiVersion": "v1", "kind": "List", "items": [{JSON}]}}]}}"#),
        r#"{"apiVersion": "v1", "kind": "ConfigMapList", "items": [{"metadata": {"name": "a"}}]}"#.into(),
        format!("{HEAD}---\n{{apiVersion: v1, kind: List, items: []}}"),
        "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: 'Grüße: a b'}}".into(),
        format!("{HEAD}  namespace: given\n  labels:\n  annotations:\n"),
        "apiVersion: v1\nmetadata: {name: a}".into(),
        format!("[{JSON}]"),
        "# nothing".into(),
        fs::read_to_string(case("duplicate-label/rendered.yaml"))?,
    ]);
    let ordinary = format!("{HEAD}data:\n  motd: Grüße\n---\n{other}");
    Ok(texts.into_iter().map(Vec::from).chain(saved(&ordinary)).chain(saved(JSON)).collect())
}

/// Fields that are null or empty mean nothing in metadata, and kubectl drops some.
fn tidy(mut objects: Vec<Value>) -> Vec<Value> {
    objects
        .iter_mut()
        .filter_map(|it| it["metadata"].as_object_mut())
        .for_each(|it| it.retain(|_, value| !value.is_null()));
    objects
}

#[tokio::test]
async fn a_file_means_to_us_what_it_means_to_kubectl() -> Result<()> {
    let (cluster, workstation, mut differences) = (ControlPlane::start().await?, Workstation::new().await?, Vec::new());
    let mut accepted = 0;
    for sample in samples()? {
        let file = workstation.write("sample.yaml", &sample)?;
        let words =
            ["create", "--dry-run=client", "--validate=false", "-n=given", "-o=json", "-f", &file.to_string_lossy()];
        let theirs = match cluster.kubectl(&words).await {
            Ok(printed) => {
                Some(tidy(serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<_, _>>()?))
            }
            Err(_) => None,
        };
        let create =
            "bundle create --key site.key --out out.hib --name a --version 1 -n given --skip-field-check sample.yaml";
        let ours = match workstation.hibernal(create).await {
            Ok(_) => {
                let bundle = hibernal_bundle::inspect(fs::File::open(workstation.path("out.hib"))?)?;
                Some(tidy(bundle.manifests.iter().map(Manifest::value).cloned().collect()))
            }
            Err(error) => {
                assert_has(error.to_string(), "exit status: 1");
                None
            }
        };
        accepted += usize::from(theirs.is_some());
        if ours != theirs {
            let [ours, theirs] = [ours, theirs].map(|it| json!(it));
            differences.push(format!("{}\nkubectl: {theirs}\nwe:      {ours}", String::from_utf8_lossy(&sample)));
        }
    }
    assert!(differences.is_empty() && accepted > 20, "kubectl read {accepted}:\n{}", differences.join("\n\n"));
    Ok(())
}

#[tokio::test]
async fn a_no_break_space_is_named_with_its_file_and_line() -> Result<()> {
    let workstation = Workstation::new().await?;
    let mut create = workstation.command("bundle create --key site.key --out out.hib --name a --version 1")?;
    create.arg(case("pasted-no-break-space/pasted.yaml"));
    assert_has(output(create).await.unwrap_err().to_string(), "pasted.yaml: line 4 has a no-break space");
    Ok(())
}

#[tokio::test]
async fn helms_hooks_are_left_out_of_bundles_and_of_converted_manifests() -> Result<()> {
    let workstation = Workstation::new().await?;
    let pod = json!({"spec": {"containers": [{"name": "a", "image": "a"}]}});
    let deployment = object("apps/v1", "Deployment", "kept", json!({"spec": {"template": pod}}));
    let hook = object("batch/v1", "Job", "wipe", json!({"metadata": {"annotations": {"helm.sh/hook": "pre-delete"}}}));
    workstation.write("a.wasm", sleeper("a"))?;
    workstation.write("chart.yaml", format!("{deployment}\n{hook}"))?;
    for words in ["bundle create --key site.key --out out.hib --name a --version 1", "convert --module a.wasm"] {
        let printed = workstation.hibernal(&format!("{words} chart.yaml")).await?;
        assert!(printed.contains("kept") && !printed.contains("wipe"), "{printed}");
    }
    Ok(())
}
