//! Rate, budget, quota and the differences between disk classes.

use std::fs;
use std::time::{Duration, Instant};

use hibernal_swap::{Config, DiskClass, SaveError, Store};

use crate::guest::*;

/// What the kernel says this process has sent towards the disk.
fn kernel_write_bytes() -> u64 {
    let io = fs::read_to_string("/proc/self/io").unwrap();
    io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
}

/// Ten operators that each handle twenty events.
fn busy_ring(store: &Store) {
    let mut guests: Vec<_> = (0..10).map(|seed| Guest::new(store, seed, 128 * KIB)).collect();
    for _ in 0..20 {
        for guest in &mut guests {
            guest.touch(10, 600);
            guest.save().unwrap();
        }
    }
    guests.iter().for_each(|guest| guest.check().unwrap());
}

#[test]
fn the_same_load_writes_less_on_hdd_and_flash_and_is_counted_as_the_kernel_counts_it() {
    if !in_own_process(&[]) {
        return;
    }
    let [ssd, hdd, flash] = CLASSES.map(|class| {
        let (dir, before) = (folder(), kernel_write_bytes());
        let store = open(dir.path(), class);
        busy_ring(&store);
        store.flush();
        let (counted, by_kernel) = (store.stats().written_bytes, kernel_write_bytes() - before);
        // The kernel adds the file system's own blocks, where no journal writes them instead.
        assert!(counted.abs_diff(by_kernel) < counted / 4, "{class}: counted {counted}, the kernel {by_kernel}");
        by_kernel
    });
    assert!(hdd < ssd * 3 / 4 && flash < ssd * 3 / 4, "ssd {ssd}, hdd {hdd}, flash {flash}");
}

#[test]
fn writes_never_outrun_the_rate() {
    const RATE: u64 = 4 * MIB;
    for class in CLASSES {
        let (dir, began) = (folder(), Instant::now());
        let store = Store::open(Config { rate: RATE.try_into().ok(), ..config(dir.path(), class) }).unwrap();
        std::thread::scope(|scope| {
            let store = &store;
            let saves = [1, 2, 3].map(|seed| scope.spawn(move || Guest::new(store, seed, 2 * MIB).save().unwrap()));
            loop {
                let (done, written) = (saves.iter().all(|save| save.is_finished()), store.stats().written_bytes);
                assert!(written as f64 <= RATE as f64 * (began.elapsed().as_secs_f64() + 0.26), "{class}");
                if done {
                    break assert!(written >= 6 * MIB);
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        });
    }
}

#[test]
fn the_flash_budget_holds_across_restarts_and_a_replaced_index() {
    let dir = folder();
    let open = || Store::open(Config { flash_daily_budget: 4 * MIB, ..config(dir.path(), DiskClass::Flash) }).unwrap();
    let store = open();
    let mut guests: Vec<_> = (0..4).map(|seed| Guest::new(&store, seed, MIB)).collect();
    guests[..3].iter_mut().for_each(|guest| _ = guest.save().unwrap());
    store.flush();
    let before = store.stats();
    let error = guests[3].save().unwrap_err();
    assert!(
        matches!(error, SaveError::Budget { .. }) && error.retry_after() > Some(Duration::from_secs(60)),
        "{error}"
    );
    assert_eq!(store.stats(), before, "a refused save spends nothing");
    assert_eq!(before.written_bytes + before.budget_left.unwrap(), 4 * MIB);

    guests[0].touch(10, 100);
    assert_eq!(guests[0].save().unwrap().written, 0, "small changes need no budget");
    guests[3].pages.values_mut().for_each(|page| page.fill(0));
    guests[3].save().expect("what counts is the compressed size");
    drop((guests, store));

    fs::remove_dir_all(dir.path().join("index")).unwrap();
    let store = open();
    assert!(store.stats().budget_left <= before.budget_left);
    assert!(matches!(Guest::new(&store, 9, MIB).save(), Err(SaveError::Budget { .. })));
}

#[test]
fn saves_side_by_side_do_not_spend_the_budget_on_halves() {
    let dir = folder();
    let limits =
        Config { flash_daily_budget: 3 * MIB, rate: (4 * MIB).try_into().ok(), ..config(dir.path(), DiskClass::Flash) };
    let store = &Store::open(limits).unwrap();
    let saved = std::thread::scope(|scope| {
        [1, 2, 3]
            .map(|seed| scope.spawn(move || Guest::new(store, seed, 2 * MIB).save().is_ok()))
            .map(|save| save.join().unwrap())
    });
    assert_eq!(saved.iter().filter(|&&ok| ok).count(), 1);
    assert!(store.stats().written_bytes < 2 * MIB + 256 * KIB);
}

#[test]
fn the_quota_holds_and_frees_up() {
    let dir = folder();
    let store = Store::open(Config { quota: Some(4 * MIB), ..config(dir.path(), DiskClass::Ssd) }).unwrap();
    let mut guests: Vec<_> = (0..4).map(|seed| Guest::new(&store, seed, MIB)).collect();
    guests[..3].iter_mut().for_each(|guest| _ = guest.save().unwrap());
    let error = guests[3].save().unwrap_err();
    assert!(matches!(error, SaveError::Quota { .. }) && error.retry_after().is_some(), "{error}");
    assert!(disk_usage(dir.path()) <= 4 * MIB);

    guests.remove(0);
    guests[2].save().unwrap();
    guests.iter().for_each(|guest| guest.check().unwrap());
}

#[test]
fn many_slots_hold_no_descriptors_and_the_writer_has_low_priority() {
    if !in_own_process(&[]) {
        return;
    }
    let dir = folder();
    let store = open(dir.path(), DiskClass::Ssd);
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    let mut guests: Vec<_> = (0..200).map(|seed| Guest::new(&store, seed, 64 * KIB)).collect();
    guests.iter_mut().for_each(|guest| _ = guest.save().unwrap());
    store.flush();
    assert_eq!(descriptors(), before);

    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let writer =
        threads.find(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it == "swap-writer\n"));
    let priority = std::process::Command::new("ionice").arg("-p").arg(writer.unwrap().file_name()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&priority.stdout).trim(), "best-effort: prio 7");
}

#[test]
fn writes_made_outside_the_store_spend_the_flash_budget() {
    let dir = folder();
    let store = open(dir.path(), DiskClass::Flash);
    let before = store.stats();
    store.charge(5 << 20);
    store.flush();
    assert_eq!(store.stats().written_bytes - before.written_bytes, 5 << 20);
    assert_eq!(before.budget_left.unwrap() - store.stats().budget_left.unwrap(), 5 << 20);
}
