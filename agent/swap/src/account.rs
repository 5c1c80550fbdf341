//! One operator's part in the flash write budget.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

const DAY_SECONDS: f64 = 86_400.0;

/// What an operator's slots have written in about the last day. Clones share it.
///
/// No save may take it above what is left of the budget, so one operator gets about half at most.
#[derive(Clone, Default)]
pub struct Account(Arc<Mutex<Option<(f64, Instant)>>>);

impl Account {
    pub(crate) fn spent(&self, now: Instant) -> u64 {
        let faded = |(bytes, at): (f64, Instant)| bytes * (-(now - at).as_secs_f64() / DAY_SECONDS).exp();
        self.0.lock().map_or(0, |spent| faded(spent) as u64)
    }

    pub(crate) fn spend(&self, now: Instant, bytes: u64) {
        let spent = self.spent(now) + bytes;
        *self.0.lock() = Some((spent as f64, now));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn steady_writing_counts_as_one_days_worth() {
        let (account, start) = (Account::default(), Instant::now());
        let hour = |hours: u64| start + Duration::from_secs(hours * 3600);
        (0..240).for_each(|hours| account.spend(hour(hours), 1000));
        assert!((23_000..=25_000).contains(&account.spent(hour(240))));
        assert!(account.spent(hour(480)) < 10);
    }
}
