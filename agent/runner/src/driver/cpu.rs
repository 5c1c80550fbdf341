//! The CPU limit: a guest earns time at the rate of its limit, and rests while it is in debt.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Unused time is kept for this long, as in a cgroup's period.
const BURST_SECONDS: f64 = 0.1;

/// Runs `work`, and measures the CPU time that it took on this thread.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let read = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let before = read();
    (work(), read().saturating_sub(before))
}

pub struct Throttle {
    /// In CPU seconds.
    debt: f64,
    settled: Instant,
}

impl Throttle {
    pub fn new(now: Instant) -> Self {
        Self { debt: 0.0, settled: now }
    }

    /// Charges `used`, and says when the guest may run again, if that is not at once.
    pub fn charge(&mut self, used: Duration, cores: Option<f64>, now: Instant) -> Option<Instant> {
        let earned = (now - std::mem::replace(&mut self.settled, now)).as_secs_f64();
        let Some(cores) = cores else {
            self.debt = 0.0;
            return None;
        };
        self.debt = (self.debt + used.as_secs_f64() - earned * cores).max(-BURST_SECONDS * cores);
        (self.debt > 0.0).then(|| now + Duration::from_secs_f64(self.debt / cores))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_guest_gets_its_limit_and_no_more() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (cores, start) = (0.01 + 0.9 * rng.f64(), Instant::now());
            let (mut throttle, mut now, mut total) = (Throttle::new(start), start, Duration::ZERO);
            while now - start < Duration::from_secs(100) {
                let used = Duration::from_micros(rng.u64(100..5000));
                (total, now) = (total + used, now + used);
                now = throttle.charge(used, Some(cores), now).unwrap_or(now);
            }
            let share = total.as_secs_f64() / (now - start).as_secs_f64();
            assert!((share / cores - 1.0).abs() < 0.01, "seed {seed}: {share} of {cores}");
        }
    }

    #[test]
    fn a_long_rest_earns_only_a_short_burst() {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        let now = start + Duration::from_secs(3600);
        assert_eq!(throttle.charge(Duration::from_millis(2), Some(0.5), now), None);
        assert!(throttle.charge(Duration::from_millis(60), Some(0.5), now).is_some());
    }
}
