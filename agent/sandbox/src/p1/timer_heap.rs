//! Tells a guest's repeating tickers from its one-shot deadlines.
//!
//! `poll_oneoff` shows only the earliest timer. A guest that calls `watch_timers` says where its runtime keeps all
//! of them, and the host reads that list each time the guest blocks. Whatever does not add up leaves the guest's
//! own deadline exact.
//!
//! Having a period does not make a timer a ticker: controller-runtime waits for a requeue with `time.Tick`, and drops
//! it after one tick. A timer counts as repeating only once it has been seen to repeat.

use std::time::{Duration, Instant};

use super::abi::{Mem, Outcome, u32_at, u64_at};
use crate::wait::Shared;
use crate::{Timer, Timers};

const MAX_TIMERS: u64 = 16 << 10;
/// Tickers past this many count as exact.
const MAX_TICKERS: usize = 256;

/// The layout of the guest's list, which is an array of entries that each point to a timer.
pub(super) struct TimerHeap {
    /// The address of two 64-bit words: the array's address and its length.
    header: u32,
    entry_bytes: u32,
    timer_offset: u32,
    when_offset: u32,
    period_offset: u32,
    /// The periodic timers of the last reading.
    seen: Vec<Periodic>,
}

struct Periodic {
    address: u64,
    when: u64,
    period: u64,
    repeats: bool,
}

impl Periodic {
    /// Whether the timer that is now at `address` is this one, and has ticked at least once.
    fn repeats_as(&self, address: u64, when: u64, period: u64) -> bool {
        let moved = when.checked_sub(self.when).filter(|_| (self.address, self.period) == (address, period));
        moved.is_some_and(|moved| moved % period == 0 && (moved > 0 || self.repeats))
    }
}

fn ticker(next: Instant, period: Duration) -> Timer {
    Timer { next, period, last_tick: next.checked_sub(period), awaited: None, function: None }
}

impl TimerHeap {
    pub(super) fn describe(mem: &Mem, at: u32) -> Outcome<Self> {
        let record = mem.slice(at, 20)?;
        let [header, entry_bytes, timer_offset, when_offset, period_offset] =
            [0, 4, 8, 12, 16].map(|at| u32_at(record, at));
        Ok(Self { header, entry_bytes, timer_offset, when_offset, period_offset, seen: Vec::new() })
    }

    /// The timers of a guest that asked to be woken when its clock reads `deadline`.
    pub(super) fn timers(&mut self, mem: &Mem, shared: &Shared, deadline: u64) -> Option<Timers> {
        let word = |address: u64, offset: u32| {
            let address = u32::try_from(address.checked_add(offset.into())?).ok()?;
            Some(u64_at(mem.slice(address, 8).ok()?, 0))
        };
        let (array, length) = (word(self.header.into(), 0)?, word(self.header.into(), 8)?);
        if length > MAX_TIMERS {
            return None;
        }

        let mut timers = Timers::default();
        let mut explained = false;
        let before = std::mem::take(&mut self.seen);
        for index in 0..length {
            let timer = word(array.checked_add(index * u64::from(self.entry_bytes))?, self.timer_offset)?;
            let (when, period) = (word(timer, self.when_offset)?, word(timer, self.period_offset)?);
            if when as i64 <= 0 {
                continue;
            }
            // The guest turned its earliest timer into a delay a moment before it called, so that one is not later.
            explained |= when <= deadline;
            let Some(next) = shared.instant(when.max(deadline)) else { continue };
            let periodic = period as i64 > 0 && self.seen.len() < MAX_TICKERS;
            let repeats = periodic && before.iter().any(|seen| seen.repeats_as(timer, when, period));
            if periodic {
                self.seen.push(Periodic { address: timer, when, period, repeats });
            }
            if repeats {
                timers.listed.push(ticker(next, Duration::from_nanos(period)));
            } else {
                timers.exact = Some(timers.exact.map_or(next, |earlier| earlier.min(next)));
            }
        }
        explained.then_some(timers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn heap() -> TimerHeap {
        TimerHeap { header: 0, entry_bytes: 8, timer_offset: 0, when_offset: 0, period_offset: 8, seen: Vec::new() }
    }

    fn memory(timers: &[(u64, u64)]) -> Vec<u8> {
        let count = timers.len() as u64;
        let pointers = (0..count).map(|index| 16 + 8 * count + 16 * index);
        let words =
            [16, count].into_iter().chain(pointers).chain(timers.iter().flat_map(|(when, period)| [*when, *period]));
        words.flat_map(u64::to_le_bytes).collect()
    }

    #[test]
    fn a_one_shot_behind_a_ticker_is_found() {
        let (shared, mut heap) = (Shared::new(Default::default(), false), heap());
        let mut read = |tick| {
            let mut bytes = memory(&[(tick, SECOND), (90 * SECOND, 0), (0, 0), (30 * SECOND, 0)]);
            heap.timers(&Mem(&mut bytes), &shared, tick).unwrap()
        };
        assert_eq!(read(2 * SECOND), Timers { exact: shared.instant(2 * SECOND), listed: Vec::new() });
        let ticker = ticker(shared.instant(3 * SECOND).unwrap(), Duration::from_secs(1));
        let expected = Timers { exact: shared.instant(30 * SECOND), listed: vec![ticker] };
        assert_eq!(read(3 * SECOND), expected);
        assert_eq!(read(3 * SECOND), expected);
    }

    #[test]
    fn a_periodic_timer_that_is_made_anew_for_each_wait_stays_exact() {
        let (shared, mut heap) = (Shared::new(Default::default(), false), heap());
        for when in [6 * SECOND, 6 * SECOND, 11 * SECOND + 1234, 16 * SECOND + 5678] {
            let timers = heap.timers(&Mem(&mut memory(&[(when, 5 * SECOND)])), &shared, when);
            assert_eq!(timers, Some(Timers { exact: shared.instant(when), listed: Vec::new() }));
        }
    }

    #[test]
    fn a_deadline_that_no_timer_explains_stays_exact() {
        let mut bytes = memory(&[(5 * SECOND, SECOND)]);
        assert_eq!(heap().timers(&Mem(&mut bytes), &Shared::new(Default::default(), false), 2 * SECOND), None);
    }
}
