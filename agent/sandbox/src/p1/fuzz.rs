//! Feeds both readers of a guest's timers with a memory that the guest has filled as it likes.

use super::abi::{Mem, u32_at, u64_at};
use super::{TimerHeap, TimerReport};
use crate::wait::Shared;

const SECOND: u64 = 1_000_000_000;

/// The memory starts with the deadline, the report's address and length, and the heap's layout. Its second half is
/// then written over the first, and all is read again.
fn check(input: &[u8]) {
    let (shared, mut memory) = (Shared::new(Default::default(), false), input.to_vec());
    let Ok(mut heap) = TimerHeap::describe(&Mem(&mut memory), 16) else { return };
    let mut report = TimerReport::default();
    for _ in 0..2 {
        let deadline = u64_at(&memory, 0);
        let _ = report.locate(u32_at(&memory, 8), u32_at(&memory, 12));
        let mem = Mem(&mut memory);
        for timers in [heap.timers(&mem, &shared, deadline), report.timers(&mem, &shared, deadline)].iter().flatten() {
            let mut times = timers.listed.iter().map(|timer| timer.next).chain(timers.exact);
            assert!(times.all(|time| Some(time) >= shared.instant(deadline)), "a guest must not wake early");
        }
        memory.copy_within(input.len() / 2.., 0);
    }
}

#[test]
fn fuzz_timer_layouts() {
    let memory = |tick: u64| {
        let (report, layout, heap) = ([96 | 1 << 32], [40 | 8 << 32, 0, 8], [56, 2, 72, 80, tick, SECOND, 0]);
        let entry = [tick, SECOND, tick - SECOND, 9 * SECOND, 136 | 8 << 32, u64::from_le_bytes(*b"a.f[int]")];
        [&[tick][..], &report, &layout, &heap, &entry].concat()
    };
    let words = [memory(2 * SECOND), memory(3 * SECOND)].concat();
    hibernal_hw_tests::fuzz(&[words.iter().flat_map(|word| word.to_le_bytes()).collect()], check);
}
