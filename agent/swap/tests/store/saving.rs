//! Saves, loads and interrupts on a healthy disk.

use std::thread;
use std::time::Duration;

use hibernal_swap::{Config, DiskClass, Interrupt, PAGE, Run, SaveError, Store, Terms};

use crate::guest::*;

#[test]
fn loads_give_the_last_successful_save_under_seeded_changes_and_interrupts() {
    for (class, ram_limit) in [(DiskClass::Ssd, MIB), (DiskClass::Flash, 100 * KIB), (DiskClass::Hdd, 0)] {
        let dir = folder();
        let store = Store::open(Config { ram_limit, ..config(dir.path(), class) }).unwrap();
        let live = |seed| {
            let mut guest = Guest::new(&store, seed, 0);
            for _ in 0..150 {
                (0..guest.random.u8(..4)).for_each(|_| guest.mutate());
                let interrupt = Interrupt::new();
                let delay = (guest.random.u8(..3) == 0).then(|| Duration::from_micros(guest.random.u64(..1500)));
                let saved = thread::scope(|scope| {
                    if let Some(delay) = delay {
                        let interrupt = &interrupt;
                        scope.spawn(move || (thread::sleep(delay), interrupt.trigger()));
                    }
                    // Half of the guests mostly hold only a part of their pages.
                    let partial = seed % 2 == 1 && guest.random.u8(..10) > 0;
                    guest.save_on(Terms { interrupt: &interrupt, may_rewrite: u64::MAX, partial })
                });
                assert!(
                    saved.is_ok() || (delay.is_some() && matches!(saved, Err(SaveError::Interrupted))),
                    "{saved:?}"
                );
                guest.check().unwrap();
                guest.check_some();
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || live(seed))));
        eventually("all space is given back", || files(&dir.path().join("extents")).is_empty());
        assert_eq!(store.stats().ram_bytes, 0);
    }
}

#[test]
fn unchanged_pages_are_not_written_again() {
    let dir = folder();
    let mut guest = Guest::new(&open(dir.path(), DiskClass::Ssd), 1, 3 * MIB);
    assert!((3 * MIB..3 * MIB + 64 * KIB).contains(&guest.save().unwrap().written));
    let again = guest.save().unwrap();
    assert_eq!((again.written, again.in_ram), (0, 0));

    guest.fill(MIB, 512 * KIB);
    assert!((512 * KIB..530 * KIB).contains(&guest.save().unwrap().written));
    guest.check().unwrap();
}

#[test]
fn one_page_is_read_without_the_rest() {
    let dir = folder();
    let mut guest = Guest::new(&open(dir.path(), DiskClass::Ssd), 1, 3 * MIB);
    guest.save().unwrap();
    let page = MIB..MIB + PAGE as u64;
    let loaded = guest.slot.load_within(&[page], &mut |at, bytes| assert_eq!(bytes, guest.pages[&at])).unwrap();
    assert!(loaded.bytes == PAGE as u64 && loaded.read < 40 * KIB, "{loaded:?}");
}

#[test]
fn housekeeping_stays_in_ram_within_the_limit() {
    let dir = folder();
    let store = Store::open(Config { ram_limit: 40 * KIB, ..config(dir.path(), DiskClass::Flash) }).unwrap();
    let mut guests: Vec<_> = (0..10).map(|seed| Guest::new(&store, seed, 300 * KIB)).collect();
    guests.iter_mut().for_each(|guest| _ = guest.save().unwrap());

    guests[0].touch(30, 16);
    let saved = guests[0].save().unwrap();
    assert!(saved.written == 0 && (1..KIB).contains(&saved.in_ram), "{saved:?}");

    for _ in 0..20 {
        for guest in &mut guests {
            guest.touch(30, 64);
            guest.save().unwrap();
            guest.check().unwrap();
            assert!(store.stats().ram_bytes <= 40 * KIB);
        }
    }
}

#[test]
fn superseded_and_forgotten_pages_give_their_space_back() {
    let dir = folder();
    let extents = dir.path().join("extents");
    let store = open(dir.path(), DiskClass::Ssd);
    let (mut churning, mut bystander) = (Guest::new(&store, 1, MIB), Guest::new(&store, 2, 0));
    for round in 0..100 {
        churning.fill(round % 4 * 256 * KIB, 256 * KIB);
        churning.save().unwrap();
        if round % 20 == 0 {
            bystander.fill(round * MIB, 64 * KIB);
            bystander.save().unwrap();
        }
        store.flush();
        assert!(disk_usage(&extents) < 3 * MIB, "round {round}");
    }
    churning.pages.retain(|&address, _| address < 64 * KIB);
    churning.save().unwrap();
    store.flush();
    assert!(disk_usage(&extents) < 512 * KIB);
    churning.check().unwrap();
    bystander.check().unwrap();
}

#[test]
fn the_index_stays_small_under_churn() {
    let dir = folder();
    let store = Store::open(Config { ram_limit: 0, ..config(dir.path(), DiskClass::Ssd) }).unwrap();
    // Scattered pages make page maps of several pieces.
    let mut guests: Vec<_> = (0..4).map(|seed| Guest::new(&store, seed, 0)).collect();
    for guest in &mut guests {
        guest.pages.extend((0..200).map(|page| (page << 50, vec![0; PAGE])));
    }
    for round in 0..1500 {
        let guest = &mut guests[round % 4];
        guest.touch(1, 8);
        guest.save().unwrap();
        assert!(round % 50 > 0 || disk_usage(&dir.path().join("index")) < 6 * MIB);
    }
    guests.iter().for_each(|guest| guest.check().unwrap());
}

#[test]
fn an_interrupt_does_not_wait_for_the_rate_limit() {
    let dir = folder();
    let store = Store::open(Config { rate: 1.try_into().ok(), ..config(dir.path(), DiskClass::Ssd) }).unwrap();
    let (mut guest, interrupt) = (Guest::new(&store, 1, MIB), Interrupt::new());
    thread::scope(|scope| {
        let saving = scope.spawn(|| guest.save_with(&interrupt));
        thread::sleep(Duration::from_millis(100));
        interrupt.trigger();
        assert!(matches!(saving.join().unwrap(), Err(SaveError::Interrupted)));
    });
    guest.check().unwrap();
}

#[test]
fn an_interrupt_does_not_wait_for_a_stuck_disk() {
    let dir = folder();
    let store = open(dir.path(), DiskClass::Ssd);
    // Opening a pipe for writing blocks until somebody reads it.
    let pipe = dir.path().join("extents/0");
    std::fs::create_dir(dir.path().join("extents")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    let (mut guest, interrupt) = (Guest::new(&store, 1, 64 * KIB), Interrupt::new());
    let before = store.stats().written_bytes;
    thread::scope(|scope| {
        let saving = scope.spawn(|| guest.save_with(&interrupt));
        eventually("the write has begun", || store.stats().written_bytes >= before + 64 * KIB);
        interrupt.trigger();
        assert!(matches!(saving.join().unwrap(), Err(SaveError::Interrupted)));
    });
    let _reader = std::fs::File::open(&pipe).unwrap();
    guest.save().unwrap();
    guest.check().unwrap();
}

#[test]
fn no_guest_bytes_reach_the_disk_in_the_clear() {
    const SECRET: &[u8] = b"correct horse battery staple";
    let dir = folder();
    let store = Store::open(Config { ram_limit: 0, ..config(dir.path(), DiskClass::Ssd) }).unwrap();
    let mut guest = Guest::new(&store, 1, 256 * KIB);
    for at in [100, 2000] {
        guest.pages.values_mut().step_by(17).for_each(|page| page[at..][..SECRET.len()].copy_from_slice(SECRET));
        assert!(guest.save().unwrap().written > 0);
    }
    for file in files(dir.path()) {
        assert!(!std::fs::read(&file).unwrap().windows(12).any(|bytes| bytes == &SECRET[..12]), "{}", file.display());
    }
}

#[test]
fn bad_runs_are_refused() {
    let dir = folder();
    let mut slot = open(dir.path(), DiskClass::Ssd).slot();
    let run = |address, len| Run { address, bytes: &[0; 2 * PAGE][..len] };
    for runs in [
        vec![run(1, PAGE)],
        vec![run(0, PAGE + 1)],
        vec![run(0, 2 * PAGE), run(4096, PAGE)],
        vec![run(8192, PAGE), run(0, PAGE)],
        vec![run(u64::MAX - 4095, 2 * PAGE)],
    ] {
        let last = runs.last().unwrap().address;
        assert!(matches!(slot.save(&runs, &Interrupt::new()), Err(SaveError::BadRun { address }) if address == last));
    }
}
