//! The daily write budget for flash.
//!
//! Its day is 24 hours of *running time*, added up across restarts. The wall clock plays no part:
//! boards without a battery boot into any year, and a jump must neither renew nor block the budget.
//!
//! The count is a file of its own, so that it outlives a replaced sled store, and is overwritten
//! in place, which works on a full disk:
//!
//! ```text
//! version (1 byte) | SHA-256 of the count (32 bytes) | WriteCount (postcard) | leftovers
//! ```

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::extents;

const VERSION: u8 = 1;
const HOUR: u64 = 3600;
/// The current hour and the 24 before it, so that no span of 24 hours escapes.
const HOURS: usize = 25;

#[derive(Default, Serialize, Deserialize)]
struct WriteCount {
    /// Bytes written in each hour, the current one first.
    spent: [u64; HOURS],
    /// How far the current hour has gone.
    into_hour: Duration,
}

pub(crate) struct Budget {
    pub limit: u64,
    path: PathBuf,
    count: WriteCount,
    advanced_at: Instant,
}

impl Budget {
    pub fn open(store: &Path, limit: u64, now: Instant) -> Self {
        let path = store.join("budget");
        let count = std::fs::read(&path).ok().and_then(|bytes| decode(&bytes)).unwrap_or_default();
        Self { limit, path, count, advanced_at: now }
    }

    pub fn left(&self) -> u64 {
        self.count.spent.iter().fold(self.limit, |left, &spent| left.saturating_sub(spent))
    }

    /// Lets time pass, and says whether a new hour began.
    pub fn advance(&mut self, now: Instant) -> bool {
        let elapsed = self.count.into_hour.saturating_add(now - self.advanced_at);
        let hours = elapsed.as_secs() / HOUR;
        for _ in 0..hours.min(HOURS as u64) {
            self.count.spent.rotate_right(1);
            self.count.spent[0] = 0;
        }
        self.count.into_hour = elapsed - Duration::from_secs(hours * HOUR);
        self.advanced_at = now;
        hours > 0
    }

    /// When the next hour begins, and the oldest is forgotten.
    pub fn until_next_hour(&self) -> Duration {
        Duration::from_secs(HOUR).saturating_sub(self.count.into_hour)
    }

    pub fn spend(&mut self, bytes: u64) {
        self.count.spent[0] = self.count.spent[0].saturating_add(bytes);
    }

    /// Writes the count to the page cache. If that fails, so do the writes that it would count.
    pub fn record(&self) {
        let count = postcard::to_stdvec(&self.count).expect("integers always serialise");
        let bytes = [&[VERSION], digest(&SHA256, &count).as_ref(), &count].concat();
        if let Err(error) = extents::create(&self.path).and_then(|file| file.write_all_at(&bytes, 0)) {
            tracing::debug!(%error, path = %self.path.display(), "cannot record the flash write budget");
        }
    }
}

fn decode(bytes: &[u8]) -> Option<WriteCount> {
    let (checksum, rest) = bytes.strip_prefix(&[VERSION])?.split_at_checked(SHA256.output_len())?;
    let (count, leftovers) = postcard::take_from_bytes(rest).ok()?;
    (digest(&SHA256, &rest[..rest.len() - leftovers.len()]).as_ref() == checksum).then_some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_day_of_running_exceeds_the_budget_across_restarts() {
        let dir = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let (mut clock, mut running) = (Instant::now(), 0);
        let mut budget = Budget::open(dir.path(), 10_000, clock);
        let mut writes = Vec::new();
        while running < 10 * 24 * HOUR {
            let step = random.u64(..HOUR / 2);
            running += step;
            clock += Duration::from_secs(step);
            budget.advance(clock);
            let bytes = random.u64(..500).min(budget.left());
            budget.spend(bytes);
            budget.record();
            writes.push((running, bytes));
            let last_day = writes.iter().filter(|(at, _)| running - at <= 24 * HOUR).map(|(_, bytes)| bytes);
            assert!(last_day.sum::<u64>() <= 10_000);
            if random.u8(..10) == 0 {
                clock += Duration::from_secs(random.u64(..1000 * HOUR));
                budget = Budget::open(dir.path(), 10_000, clock);
            }
        }
        assert!(writes.iter().map(|(_, bytes)| bytes).sum::<u64>() > 90_000, "the budget renews");
    }

    #[test]
    fn a_damaged_count_is_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let mut budget = Budget::open(dir.path(), 100, Instant::now());
        budget.spend(30);
        budget.record();
        let good = std::fs::read(&budget.path).unwrap();
        assert_eq!(decode(&good).unwrap().spent[0], 30);
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert!(decode(&bad).is_none() && decode(&good[..at]).is_none());
        }
    }
}
