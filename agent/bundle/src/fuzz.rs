//! Feeds the bundle reader at each of its layers: gzip, tar, and what lies behind a valid signature.

use std::io::Write;
use std::sync::LazyLock;

use flate2::Compression;
use flate2::write::GzEncoder;
use hibernal_base::Digest;

use crate::{SigningKey, Trust, verify};

static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_seed([7; 32]));

#[test]
fn fuzz_the_bundle_reader() {
    let manifests = br#"[{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a","namespace":"b"}}]"#;
    let (index, mut tail) = (index_for(manifests), tar::Builder::new(Vec::new()));
    tail.append_data(&mut tar::Header::new_ustar(), "modules/a.wasm", &[][..]).unwrap_or_default();
    let mut unsigned = archive(&index, manifests, &[0; 1024]);
    unsigned.truncate(unsigned.len() / 2);
    let layers = [&unsigned[..], &unsigned[15..], &index, manifests, tail.get_ref()];
    let samples: Vec<_> = layers.iter().zip(0..).map(|(bytes, layer)| [&[layer], *bytes].concat()).collect();
    hibernal_hw_tests::fuzz(&samples, check);
}

fn check(input: &[u8]) {
    let Some((layer, bytes)) = input.split_first() else { return };
    let (bundle, signed) = match layer % 5 {
        0 => (bytes.to_vec(), false),
        1 => (gzip(bytes), false),
        2 => (archive(bytes, b"[]", &[0; 1024]), true),
        3 => (archive(&index_for(bytes), bytes, &[0; 1024]), true),
        _ => (archive(&index_for(b"[]"), b"[]", bytes), true),
    };
    match verify(bundle.as_slice(), &Trust::from_iter([KEY.public()])) {
        Ok(_) => assert!(signed, "accepted what nobody signed"),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?} could drive a terminal"),
    }
}

fn index_for(manifests: &[u8]) -> Vec<u8> {
    let blob = format!(r#"{{"digest":"{}","size":{}}}"#, Digest::of(manifests), manifests.len());
    format!(r#"{{"format":1,"name":"a","version":1,"manifests":{blob},"modules":[],"code":[]}}"#).into_bytes()
}

fn archive(index: &[u8], manifests: &[u8], tail: &[u8]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in [("bundle.json", index), ("bundle.sig", &KEY.sign_index(index)), ("manifests.json", manifests)]
    {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, bytes).unwrap();
    }
    gzip(&[archive.get_ref(), tail].concat())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
