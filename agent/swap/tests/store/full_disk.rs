//! A disk that really is full: a small tmpfs in a mount namespace of the test's own.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use hibernal_swap::{Config, DiskClass, SaveError, Store};

use crate::guest::*;

/// Runs `test` on an empty disk of 16 MiB.
fn on_small_disk(test: impl FnOnce(&Path)) {
    if in_own_process(&["unshare", "--map-root-user", "--mount"]) {
        let dir = folder();
        let run = |command: &[&str]| Command::new(command[0]).args(&command[1..]).arg(dir.path()).status().unwrap();
        assert!(run(&["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs"]).success());
        test(dir.path());
        assert!(run(&["umount", "--lazy"]).success());
    }
}

fn fill(disk: &Path) {
    let mut filler = File::options().create(true).append(true).open(disk.join("filler")).unwrap();
    while filler.write_all(&[1; 4096]).is_ok() {}
}

fn empty(disk: &Path) {
    fs::remove_file(disk.join("filler")).unwrap();
}

#[test]
fn a_store_opened_on_a_full_disk_starts_swapping_when_there_is_room() {
    on_small_disk(|disk| {
        fill(disk);
        let store = Store::open(Config::new(disk.join("swap"))).unwrap();
        let mut guest = Guest::new(&store, 1, 300 * KIB);
        let error = guest.save().unwrap_err();
        assert!(matches!(error, SaveError::DiskFull { .. }) && error.retry_after().is_some(), "{error}");
        store.remember("key", b"value").unwrap();

        empty(disk);
        guest.save().unwrap();
        guest.check().unwrap();
        eventually("the index is on disk", || (store.flush(), store.stats().index_rebuilds > 0).1);
        drop((guest, store));
        assert_eq!(open(&disk.join("swap"), DiskClass::Ssd).recall("key").unwrap(), b"value");
    });
}

#[test]
fn swapped_guests_outlive_a_seeded_series_of_full_disks() {
    on_small_disk(|disk| {
        let store = Store::open(Config { keep_free: Some(0), ..config(&disk.join("swap"), DiskClass::Ssd) }).unwrap();
        let mut guests: Vec<_> = (0..40).map(|seed| Guest::new(&store, seed, 32 * KIB)).collect();
        guests.iter_mut().for_each(|guest| _ = guest.save().unwrap());
        let mut refusals = 0;
        for round in 0..12 {
            fill(disk);
            // Writing through makes sled itself meet the full disk.
            (0..20).for_each(|key| store.remember(&key.to_string(), &[round; 900]).unwrap());
            store.flush();
            for guest in &mut guests[..4] {
                let pages = guest.random.u64(..64);
                guest.fill(0, pages * 4 * KIB);
                match guest.save() {
                    Ok(_) => {}
                    Err(SaveError::DiskFull { .. }) => refusals += 1,
                    Err(error) => panic!("{error}"),
                }
            }
            guests.iter().for_each(|guest| guest.check().unwrap());
            assert_eq!(store.recall("7").unwrap(), [round; 900]);
            empty(disk);
            guests.iter_mut().for_each(|guest| _ = guest.save().unwrap());
        }
        assert!(refusals > 0);
        eventually("the index is rebuilt", || (store.flush(), store.stats().index_rebuilds > 0).1);
        guests.iter().for_each(|guest| guest.check().unwrap());
    });
}

#[test]
fn free_space_is_left_to_others() {
    on_small_disk(|disk| {
        let store = Store::open(Config { keep_free: Some(10 * MIB), ..config(disk, DiskClass::Ssd) }).unwrap();
        let mut guests: Vec<_> = (0..10).map(|seed| Guest::new(&store, seed, MIB)).collect();
        assert_eq!(guests.iter_mut().filter_map(|guest| guest.save().ok()).count(), 5);
        assert!(disk_usage(disk) <= 6 * MIB);
    });
}
