//! State that is kept across restarts.

use hibernal_swap::DiskClass;

use crate::guest::*;

#[test]
fn learned_state_survives_restarts_until_forgotten() {
    let dir = folder();
    let store = open(dir.path(), DiskClass::Ssd);
    for key in ["demo/a", "demo/b", ""] {
        store.remember(key, key.as_bytes()).unwrap();
    }
    assert!(store.remember("demo/a", &[0; 1024]).unwrap_err().to_string().contains("limit is 1020"));
    drop(store);

    let store = open(dir.path(), DiskClass::Ssd);
    store.forget("");
    store.remember("demo/b", b"new").unwrap();
    let check = |store: hibernal_swap::Store| {
        let mut keys = store.keys();
        keys.sort();
        assert_eq!(keys, ["demo/a", "demo/b"]);
        assert_eq!(
            ["demo/a", "demo/b", ""].map(|key| store.recall(key)),
            [Some(b"demo/a".into()), Some(b"new".into()), None]
        );
    };
    check(store);
    check(open(dir.path(), DiskClass::Ssd));
}

#[test]
fn learned_state_is_written_by_itself_but_rationed() {
    let dir = folder();
    let store = open(dir.path(), DiskClass::Flash);
    store.remember("key", b"the first habit").unwrap();
    let on_disk = || std::fs::read(dir.path().join("index/db")).unwrap().windows(15).any(|it| it == b"the first habit");
    eventually("it is on disk", on_disk);
    store.flush();

    let before = store.stats().written_bytes;
    (0..5_000_u32).for_each(|round| store.remember("key", &round.to_le_bytes().repeat(50)).unwrap());
    store.flush();
    assert!(store.stats().written_bytes - before <= 16 * KIB);
}
