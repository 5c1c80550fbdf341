//! Manifests as people and their editors save them.

use hibernal_bundle::{Builder, Error, Manifest, SigningKey, parse_manifests};
use serde_json::json;

const CONFIG: &str = "\
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, namespace: demo}
data:
  motd: |
    Grüße
    from the cabinet
";
const ACCOUNT: &str = "apiVersion: v1\nkind: ServiceAccount\nmetadata:\n  name: ring\n";

fn parse(bytes: impl AsRef<[u8]>) -> Result<Vec<Manifest>, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("site.yaml");
    std::fs::write(&path, bytes).unwrap();
    parse_manifests(&path)
}

fn bundle(manifests: Vec<Manifest>) -> Result<Vec<u8>, Error> {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    builder.manifests(manifests);
    builder.write("demo", 1, &SigningKey::from_seed([1; 32]), &mut bytes)?;
    Ok(bytes)
}

#[test]
fn every_way_to_save_them_gives_the_same_bundle() {
    let clean = format!("{CONFIG}---\n{ACCOUNT}");
    let objects = parse(&clean).unwrap();
    assert_eq!(objects[0].value()["data"], json!({"motd": "Grüße\nfrom the cabinet\n"}));
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let exported = format!("{clean}  uid: 1-2\n  resourceVersion: \"7\"\n  creationTimestamp: null\nstatus: {{}}\n");
    let saves: [(&str, Vec<u8>); 10] = [
        ("CRLF", clean.replace('\n', "\r\n").into()),
        ("BOM", format!("\u{feff}{clean}").into()),
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("no last newline", clean.trim_end().into()),
        (
            "empty documents",
            format!("---\n---\n# none\n---\n{CONFIG}...\n---\nnull\n---\n{{}}\n---\n{ACCOUNT}---\n").into(),
        ),
        ("joined files", format!("\u{feff}{CONFIG}---\n\u{feff}{ACCOUNT}").into()),
        ("exported", exported.into()),
        ("JSON list", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string().into()),
        (
            "other key order",
            format!("{CONFIG}---\nmetadata: {{name: ring}}\nkind: ServiceAccount\napiVersion: v1").into(),
        ),
    ];
    let expected = bundle(objects).unwrap();
    for (name, bytes) in saves {
        let objects = parse(bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(bundle(objects).unwrap() == expected, "{name}");
    }
}

#[test]
fn scalars_mean_what_they_do_to_kubectl() {
    let objects =
        parse(format!("{ACCOUNT}spec: {{mode: 0644, suspend: yes, text: \"0644\", day: 2026-01-02}}")).unwrap();
    assert_eq!(objects[0].value()["spec"], json!({"mode": 420, "suspend": true, "text": "0644", "day": "2026-01-02"}));
}

#[test]
fn errors_name_the_file_and_the_cause() {
    let laughs = (1..12).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", "))
    });
    let cases: [(Vec<u8>, &str); 11] = [
        (b"kind: A\ndata: gr\xfc\xdfe\n".into(), "line 2 is not UTF-8"),
        (ACCOUNT.encode_utf16().flat_map(u16::to_le_bytes).collect(), "line 1 is not UTF-8"),
        (format!("{CONFIG}{ACCOUNT}").into(), "line 8"),
        (format!("{CONFIG}---\nkind: Secret\n").into(), "object 2: apiVersion is missing"),
        (ACCOUNT.replace("name: ring", "name: 7").into(), "metadata.name must be a string"),
        (ACCOUNT.replace("ring", "../../secrets/x").into(), "not a valid metadata.name"),
        (ACCOUNT.replace("ring", "x?dryRun=All").into(), "not a valid metadata.name"),
        (b"just some text".into(), "not a Kubernetes object"),
        (format!("a: {}", "[".repeat(100_000)).into(), "line 1"),
        (laughs.into(), "site.yaml"),
        (vec![b'#'; 9 << 20], "too large"),
    ];
    for (bytes, cause) in cases {
        let error = parse(bytes).expect_err(cause).to_string();
        assert!(error.contains("site.yaml") && error.contains(cause), "expected {cause:?} in {error:?}");
    }
}

#[test]
fn an_object_may_appear_once() {
    let twice = parse(format!("{ACCOUNT}---\n{ACCOUNT}  namespace: default\n")).unwrap();
    assert_eq!(bundle(twice).unwrap_err().to_string(), "ServiceAccount default/ring is defined twice; keep one");
}
