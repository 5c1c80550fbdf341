//! A folder that is corrupted or deleted.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use fastrand::Rng;
use hibernal_swap::DiskClass;

use crate::guest::*;

/// Flips a bit of, overwrites, cuts or deletes a file.
fn damage(path: &Path, random: &mut Rng) {
    let Ok(file) = fs::OpenOptions::new().read(true).write(true).open(path) else { return };
    let len = file.metadata().unwrap().len();
    let at = random.u64(..=len);
    let mut bytes = vec![0; len as usize];
    match random.u8(..4) {
        0 if file.read_exact_at(&mut bytes[..1.min(len as usize)], at).is_ok() => {
            file.write_all_at(&[bytes.first().unwrap_or(&0) ^ 1], at).unwrap();
        }
        1 => {
            random.fill(&mut bytes);
            file.write_all_at(&bytes, 0).unwrap();
        }
        2 => file.set_len(at).unwrap(),
        _ => drop(fs::remove_file(path)),
    }
}

#[test]
fn seeded_damage_gives_errors_never_wrong_pages_and_the_next_save_mends_it() {
    let dir = folder();
    let store = open(dir.path(), DiskClass::Flash);
    let mut random = Rng::with_seed(1);
    let mut guests: Vec<_> = (0..3).map(|seed| Guest::new(&store, seed, 200 * KIB)).collect();
    let mut failures = 0;
    for _ in 0..100 {
        for guest in &mut guests {
            guest.mutate();
            guest.save().unwrap();
            guest.check().unwrap();
        }
        store.flush();
        let files = files(dir.path());
        damage(&files[random.usize(..files.len())], &mut random);
        failures += guests.iter().filter(|guest| guest.check().is_err()).count();
    }
    assert!(failures > 10, "{failures}");
}

#[test]
fn a_deleted_folder_is_made_again_with_what_was_learned() {
    let dir = folder();
    let swap = dir.path().join("swap");
    let store = open(&swap, DiskClass::Ssd);
    let mut guest = Guest::new(&store, 1, 200 * KIB);
    guest.save().unwrap();
    store.remember("a", b"habit").unwrap();
    store.flush();

    fs::remove_dir_all(&swap).unwrap();
    fs::write(&swap, "in the way").unwrap();
    assert!(guest.check().unwrap_err().to_string().contains("extents/0"));
    assert!(guest.save().unwrap_err().to_string().contains("cannot write"));

    fs::remove_file(&swap).unwrap();
    guest.save().unwrap();
    guest.check().unwrap();
    drop((guest, store));
    assert_eq!(open(&swap, DiskClass::Ssd).recall("a").unwrap(), b"habit");
}

#[test]
fn a_store_opens_and_works_whatever_was_done_to_it_while_closed() {
    let dir = folder();
    let mut random = Rng::with_seed(2);
    for round in 0..40 {
        let store = open(dir.path(), DiskClass::Flash);
        assert!(store.recall("key").is_none_or(|value| value == b"value"));
        let mut guest = Guest::new(&store, round, 64 * KIB);
        guest.save().unwrap();
        guest.check().unwrap();
        store.remember("key", b"value").unwrap();
        drop((guest, store));
        assert_eq!(open(dir.path(), DiskClass::Flash).recall("key").unwrap(), b"value", "round {round}");
        for file in files(dir.path()) {
            if random.bool() {
                damage(&file, &mut random);
            }
        }
    }
}

#[test]
fn an_index_that_killed_the_last_process_is_not_opened_again() {
    let dir = folder();
    open(dir.path(), DiskClass::Ssd).remember("key", b"value").unwrap();
    fs::write(dir.path().join("opening"), "").unwrap();
    let store = open(dir.path(), DiskClass::Ssd);
    assert_eq!((store.recall("key"), store.stats().index_rebuilds), (None, 1));
}

#[test]
fn pages_of_an_earlier_process_are_discarded() {
    let dir = folder();
    fs::create_dir(dir.path().join("extents")).unwrap();
    fs::write(dir.path().join("extents/7"), "left by a crash").unwrap();
    let _store = open(dir.path(), DiskClass::Ssd);
    assert!(files(&dir.path().join("extents")).is_empty());
}
