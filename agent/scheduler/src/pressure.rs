//! Who leaves memory when it is short.

use std::cmp::Reverse;
use std::time::Duration;

use crate::settings::Priority;

/// Eviction starts above this percentage of the limit,
const HIGH_WATER: u64 = 90;
/// and goes down to this one.
const LOW_WATER: u64 = 80;
/// From this stall percentage, memory is short whatever the limit says.
const STALLING: f32 = 10.0;

/// A reading of the memory that operators live in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    /// The lowest of the configured budget and the cgroup's limit, if there is either.
    pub limit: Option<u64>,
    /// The bytes in use that count against the limit.
    pub usage: u64,
    /// PSI's `some avg10`: the percentage of time in which a task waited for memory. Zero if unknown.
    pub stall_percent: f32,
}

impl Memory {
    /// Whether [`evict`] would want anything, with `waiting` bytes asking to come in.
    pub fn is_short(&self, waiting: u64) -> bool {
        self.is_stalling() || self.excess(waiting) > 0
    }

    pub(crate) fn is_stalling(&self) -> bool {
        self.stall_percent >= STALLING
    }

    fn excess(&self, waiting: u64) -> u64 {
        let demand = self.usage.saturating_add(waiting);
        match self.limit {
            Some(limit) if demand > limit / 100 * HIGH_WATER => demand - limit / 100 * LOW_WATER,
            _ => 0,
        }
    }
}

/// A resident operator that may be evicted. [`Schedule::candidate`](crate::Schedule::candidate) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Its rank.
    pub priority: Priority,
    /// When it will probably be needed next.
    pub needed_in: Duration,
    /// What swapping it would free.
    pub bytes: u64,
}

/// Chooses whom to swap out now, in order: lowest priority first, then the one needed last.
///
/// `waiting` is [`Admission::waiting_bytes`](crate::Admission::waiting_bytes).
pub fn evict<Id>(memory: &Memory, waiting: u64, residents: impl IntoIterator<Item = (Id, Candidate)>) -> Vec<Id> {
    if !memory.is_short(waiting) {
        return Vec::new();
    }
    let mut residents: Vec<_> = residents.into_iter().collect();
    residents.sort_by_key(|(_, candidate)| (candidate.priority, Reverse(candidate.needed_in)));

    let mut wanted = memory.excess(waiting);
    if memory.is_stalling() {
        // Stalls do not say how much is missing, so give up a share that grows with them.
        let held: f32 = residents.iter().map(|(_, candidate)| candidate.bytes as f32).sum();
        wanted = wanted.max((held * memory.stall_percent / 100.0).ceil() as u64);
    }
    let chosen = residents.into_iter().map_while(|(id, candidate)| {
        let needed = wanted > 0;
        wanted = wanted.saturating_sub(candidate.bytes);
        needed.then_some(id)
    });
    chosen.collect()
}
