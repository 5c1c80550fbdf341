//! What the bundle reader accepts, what it refuses, and that a refusal stores nothing.

use std::fs;
use std::io::{self, Read, Write};

use fastrand::Rng;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use hibernal_base::Digest;
use hibernal_bundle::{Builder, Index, Member, SigningKey, Store, Trust, inspect, limits, read_index, verify};
use serde_json::{Value, json};
use tar::EntryType;

type Entries = Vec<(String, Vec<u8>)>;

fn key() -> SigningKey {
    SigningKey::from_seed([7; 32])
}

fn trust() -> Trust {
    [key().public()].into_iter().collect()
}

/// A bundle of up to three random modules, some with code. It always has the first module and its code.
fn random_bundle(rng: &mut Rng, key: &SigningKey) -> (Vec<u8>, Index) {
    let folder = tempfile::tempdir().unwrap();
    let mut builder = Builder::default();
    for n in 0..rng.usize(1..4) {
        let [module, code] = ["wasm", "cwasm"].map(|extension| folder.path().join(format!("{n}.{extension}")));
        for path in [&module, &code] {
            let body: Vec<u8> = (0..rng.usize(8..1500)).map(|_| rng.u8(..)).collect();
            fs::write(path, [b"\0asm", body.as_slice()].concat()).unwrap();
        }
        let digest = builder.module(&module).unwrap();
        if n == 0 || rng.bool() {
            builder.code(digest, "engine-1", &code).unwrap();
        }
        let config = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{n}")}});
        builder.manifests([config.try_into().unwrap()]);
    }
    let mut bytes = Vec::new();
    let index = builder.write("demo", rng.u64(..1000), key, &mut bytes).unwrap();
    (bytes, index)
}

fn sample() -> Vec<u8> {
    random_bundle(&mut Rng::with_seed(1), &key()).0
}

fn unpack(bundle: &[u8]) -> Entries {
    let mut archive = tar::Archive::new(GzDecoder::new(bundle));
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    });
    entries.collect()
}

fn header(name: &str, kind: EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// The tar blocks of these entries, with no end marker.
fn blocks(entries: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut blocks = Vec::new();
    for (name, bytes) in entries {
        blocks.extend(header(name, EntryType::Regular, bytes.len() as u64));
        blocks.extend(bytes);
        blocks.resize(blocks.len().next_multiple_of(512), 0);
    }
    blocks
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn edited(edit: impl FnOnce(&mut Entries)) -> Vec<u8> {
    let mut entries = unpack(&sample());
    edit(&mut entries);
    gzip(&[blocks(&entries), vec![0; 1024]].concat())
}

/// The sample with another index, which the trusted key signs.
fn resigned(edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    edited(|entries| {
        let mut index = serde_json::from_slice(&entries[0].1).unwrap();
        edit(&mut index);
        entries[0].1 = index.to_string().into_bytes();
        entries[1].1 = key().sign_index(&entries[0].1);
    })
}

#[track_caller]
fn refused(bundle: impl Read, cause: &str) {
    let error = verify(bundle, &trust()).expect_err(cause).to_string();
    assert!(error.contains(cause), "expected {cause:?} in {error:?}");
}

#[test]
fn what_is_written_is_read_and_stored() {
    for seed in 0..20 {
        let (bundle, index) = random_bundle(&mut Rng::with_seed(seed), &key());
        assert_eq!(bundle, random_bundle(&mut Rng::with_seed(seed), &key()).0, "the writer is deterministic");
        let contents = verify(bundle.as_slice(), &trust()).unwrap();
        assert_eq!((&contents.index, contents.manifests.len()), (&index, index.modules.len()));

        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path());
        let wanted: Vec<Member> = index.members().filter(|member| store.lacks(member)).collect();
        assert_eq!(wanted.len(), index.modules.len() + index.code.len());
        store.import(bundle.as_slice(), &trust(), &wanted).unwrap();
        assert!(!index.members().any(|member| store.lacks(&member)));
        assert_eq!(store.list().unwrap().len(), wanted.len());
        let code = &index.code[0];
        let path = folder.path().join(format!("code/{}-engine-1.cwasm", code.module.hex()));
        assert_eq!(Digest::of_file(&path).unwrap(), code.file.digest);
    }
}

#[test]
fn any_of_several_trusted_keys_will_do() {
    let (old, new) = (key(), SigningKey::from_seed([8; 32]));
    let both: Trust = [old.public(), new.public()].into_iter().collect();
    let [by_old, by_new] =
        [&old, &new].map(|key| verify(random_bundle(&mut Rng::with_seed(1), key).0.as_slice(), &both).unwrap());
    assert_eq!((by_old.signer, by_new.signer), (old.public(), new.public()));
    assert_eq!(by_old.index.content_id(), by_new.index.content_id());
}

#[test]
fn unsigned_and_wrongly_signed_bundles_are_refused() {
    refused(edited(|entries| drop(entries.remove(1))).as_slice(), "unsigned");
    refused(edited(|entries| entries[1].1.clear()).as_slice(), "signature does not match");
    refused(edited(|entries| entries[1].1 = key().sign_index(b"{}")).as_slice(), "signature does not match");
    let stranger = random_bundle(&mut Rng::with_seed(1), &SigningKey::from_seed([9; 32])).0;
    refused(stranger.as_slice(), "not trusted");
    assert_eq!(inspect(stranger.as_slice()).unwrap().index.name, "demo");
    assert!(verify(sample().as_slice(), &Trust::default()).unwrap_err().to_string().contains("--trust"));
}

#[test]
fn other_files_are_not_bundles() {
    refused(&b"\0asm\x01\0\0\0"[..], "not gzip");
    refused(gzip(&[0; 1024]).as_slice(), "the archive is empty");
    refused(edited(|entries| entries.reverse()).as_slice(), "it begins with");
}

#[test]
fn altered_bundles_are_refused() {
    refused(edited(|entries| entries[0].1.push(b' ')).as_slice(), "signature does not match");
    for entry in 2..unpack(&sample()).len() {
        refused(edited(|entries| entries[entry].1[5] ^= 1).as_slice(), "does not have its signed digest");
        refused(edited(|entries| entries[entry].1.push(0)).as_slice(), "were signed");
    }
    refused(edited(|entries| drop(entries.pop())).as_slice(), "is missing");
    refused(edited(|entries| entries.push(entries[3].clone())).as_slice(), "unexpected entry");
    refused([sample(), sample()].concat().as_slice(), "data follows");
    refused(gzip(&[blocks(&unpack(&sample())), vec![0; 1024], vec![1]].concat()).as_slice(), "data follows");
}

#[test]
fn a_bundle_cut_anywhere_is_called_truncated() {
    let bundle = sample();
    for length in 0..bundle.len() {
        refused(&bundle[..length], "truncated");
    }
}

#[test]
fn random_damage_is_refused_or_harmless() {
    let (bundle, mut rng) = (sample(), Rng::with_seed(2));
    let sound = verify(bundle.as_slice(), &trust()).unwrap();
    let archive = [blocks(&unpack(&bundle)), vec![0; 1024]].concat();
    let mut refusals = 0;
    for round in 0..3000 {
        // Every other round damages the archive under its compression, where the gzip checksum cannot help.
        let mut bytes = if round % 2 == 0 { bundle.clone() } else { archive.clone() };
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..3) {
                0 => bytes[at] ^= 1 << rng.u8(..8),
                1 => bytes.insert(at, rng.u8(..)),
                _ => drop(bytes.remove(at)),
            }
        }
        let bytes = if round % 2 == 0 { bytes } else { gzip(&bytes) };
        match verify(bytes.as_slice(), &trust()) {
            Ok(contents) => assert_eq!(contents, sound, "round {round}"),
            Err(error) => {
                assert!(!error.to_string().contains(char::is_control), "round {round}: {error:?}");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 2500, "only {refusals} were refused");
}

#[test]
fn entries_cannot_leave_their_folder() {
    for name in ["../../etc/cron.d/x", "/etc/passwd", "modules/../../x", "modules\\..\\x"] {
        refused(edited(|entries| entries[3].0 = name.into()).as_slice(), "unexpected entry");
        refused(edited(|entries| entries.push((name.into(), vec![1]))).as_slice(), "unexpected entry");
    }
    let entries = unpack(&sample());
    for kind in [EntryType::Symlink, EntryType::Link, EntryType::Fifo, EntryType::GNUSparse, EntryType::XHeader] {
        let archive = [blocks(&entries[..3]), header(&entries[3].0, kind, entries[3].1.len() as u64)].concat();
        refused(gzip(&archive).as_slice(), "unexpected entry");
    }
    refused(resigned(|index| index["code"][0]["engine"] = json!("../../x")).as_slice(), "not an engine id");
    refused(resigned(|index| index["name"] = json!("../x")).as_slice(), "not a bundle name");
}

#[test]
fn oversized_parts_are_refused_from_the_index_alone() {
    let huge = |pointer: &str, size: u64| resigned(|index| *index.pointer_mut(pointer).unwrap() = json!(size));
    for bundle in [
        huge("/modules/0/size", limits::MODULE + 1),
        huge("/modules/0/size", u64::MAX),
        huge("/code/0/file/size", limits::CODE + 1),
        huge("/manifests/size", limits::MANIFESTS + 1),
        resigned(|index| {
            index["modules"] = (0..9).map(|n| json!({"digest": Digest::of(&[n]), "size": limits::MODULE})).collect();
        }),
    ] {
        assert!(read_index(bundle.as_slice(), &trust()).unwrap_err().to_string().contains("too large"));
    }
}

/// Each of these sources never ends, so a reader that followed one would hang.
#[test]
fn endless_input_is_refused() {
    let entries = unpack(&sample());
    let endless =
        |start: Vec<u8>| flate2::read::GzEncoder::new(io::Cursor::new(start).chain(io::repeat(0)), Compression::fast());
    refused(endless(header("bundle.json", EntryType::Regular, 1 << 50)), "too large");
    refused(endless(header("././@LongLink", EntryType::GNULongName, 1 << 50)), "it begins with");
    refused(endless([blocks(&entries[..1]), header("bundle.sig", EntryType::Regular, 1 << 50)].concat()), "too large");
    refused(
        endless([blocks(&entries[..3]), header(&entries[3].0, EntryType::Regular, 1 << 50)].concat()),
        "were signed",
    );
    refused(endless(blocks(&entries)), "data follows");

    let empty_deflate_blocks = [0, 0, 0, 0xff, 0xff].repeat(1 << 20);
    refused(sample()[..10].chain(empty_deflate_blocks.as_slice()), "before the signature is too large");
}

#[test]
fn a_later_format_is_named() {
    refused(resigned(|index| *index = json!({"format": 3, "anything": []})).as_slice(), "has format 3");
}

#[test]
fn a_medium_that_fails_leaves_no_partial_file() {
    struct Pulled;
    impl Read for Pulled {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("no such device"))
        }
    }
    let (bundle, index) = random_bundle(&mut Rng::with_seed(1), &key());
    let wanted: Vec<Member> = index.members().collect();
    for length in (0..bundle.len()).step_by(211) {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path());
        let error = store.import(bundle[..length].chain(Pulled), &trust(), &wanted).unwrap_err();
        assert_eq!(error.to_string(), "cannot read the bundle: no such device");
        assert_eq!(fs::read_dir(folder.path().join("incoming")).into_iter().flatten().count(), 0);
        for stored in store.list().unwrap() {
            let digest = Digest::of_file(&stored.path).unwrap();
            assert!(wanted.iter().any(|member| member.blob().digest == digest), "{stored:?} is partial");
        }
    }
}

#[test]
fn the_store_takes_only_what_matches_its_digest() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path());
    let mut file = store.incoming().unwrap();
    file.write_all(b"module").unwrap();
    assert!(store.add_module(file.path(), Digest::of(b"other")).unwrap_err().to_string().contains("not the expected"));
    assert!(store.list().unwrap().is_empty());
    store.add_module(file.path(), Digest::of(b"module")).unwrap();
    assert_eq!(fs::read(store.module_path(Digest::of(b"module"))).unwrap(), b"module");
}
