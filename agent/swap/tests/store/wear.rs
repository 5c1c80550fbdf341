//! Nothing is written for nothing, and no guest spends what others need.

use hibernal_swap::{Account, Config, DiskClass, Interrupt, SaveError, Store, Terms};

use crate::guest::*;

/// A save that is called off once it has written `bytes`. True if it finished all the same.
fn save_until(guest: &mut Guest, store: &Store, bytes: u64) -> bool {
    let (interrupt, goal) = (Interrupt::new(), store.stats().written_bytes + bytes);
    std::thread::scope(|scope| {
        let save = scope.spawn(|| guest.save_with(&interrupt));
        while !save.is_finished() && store.stats().written_bytes < goal {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        interrupt.trigger();
        save.join().unwrap().is_ok()
    })
}

fn slow_store(dir: &std::path::Path) -> Store {
    Store::open(Config { rate: (8 * MIB).try_into().ok(), ..config(dir, DiskClass::Ssd) }).unwrap()
}

#[test]
fn a_save_that_is_always_interrupted_still_ends_and_writes_little_twice() {
    let dir = folder();
    let store = slow_store(dir.path());
    let mut guest = Guest::new(&store, 1, 12 * MIB);
    let attempts = (1..10).find(|_| {
        guest.touch(50, 100);
        save_until(&mut guest, &store, 3 * MIB)
    });
    assert!(attempts > Some(1), "{attempts:?}");
    guest.check().unwrap();
    assert!(store.stats().written_bytes < 15 * MIB, "{}", store.stats().written_bytes);
}

#[test]
fn a_load_gives_the_last_whole_save_whatever_was_interrupted_since() {
    let dir = folder();
    let store = slow_store(dir.path());
    let mut guest = Guest::new(&store, 2, 2 * MIB);
    for _ in 0..15 {
        (0..3).for_each(|_| guest.mutate());
        let (start, bytes) = (guest.random.u64(..4) * 256 * KIB, guest.random.u64(..6) * 256 * KIB);
        guest.fill(start, bytes);
        let patience = guest.random.u64(..1500 * KIB);
        save_until(&mut guest, &store, patience);
        guest.check().unwrap();
    }
    guest.save().unwrap();
    guest.check().unwrap();
}

#[test]
fn only_pages_that_were_written_before_count_as_wear() {
    let dir = folder();
    let store = open(dir.path(), DiskClass::Ssd);
    let (mut guest, interrupt) = (Guest::new(&store, 3, 2 * MIB), Interrupt::new());
    let within = |may_rewrite| Terms { interrupt: &interrupt, may_rewrite, partial: false };
    guest.save_on(within(0)).unwrap();
    guest.fill(2 * MIB, MIB);
    guest.save_on(within(0)).unwrap();
    assert!(guest.slot.take_rewritten() < 64 * KIB);

    guest.fill(0, MIB);
    assert!(matches!(guest.save_on(within(MIB / 2)), Err(SaveError::Wear)));
    guest.check().unwrap();
    guest.save_on(within(2 * MIB)).unwrap();
    assert!((MIB..2 * MIB).contains(&guest.slot.take_rewritten()));
}

#[test]
fn an_operator_leaves_half_of_the_flash_budget_to_others_however_often_it_restarts() {
    let dir = folder();
    let store = Store::open(Config { flash_daily_budget: 16 * MIB, ..config(dir.path(), DiskClass::Flash) }).unwrap();
    let account = Account::default();
    let refusal = (0..16).find_map(|seed| {
        let mut guest = Guest::new(&store, seed, MIB);
        guest.slot = store.slot_for(account.clone());
        guest.save().err()
    });
    assert!(matches!(refusal, Some(SaveError::Share)), "{refusal:?}");
    Guest::new(&store, 99, 6 * MIB).save().unwrap();
}
