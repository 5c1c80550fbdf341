//! The pauses between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double with each failure in a row, up to a limit.
pub struct Backoff {
    settings: ExponentialBuilder,
    pauses: ExponentialBackoff,
    failures: u32,
}

impl Backoff {
    /// The first pause is `first`, unless that is above `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        let settings = ExponentialBuilder::new().with_min_delay(first.min(longest)).with_max_delay(longest);
        let settings = settings.without_max_times();
        Self { settings, pauses: settings.build(), failures: 0 }
    }

    /// From one second.
    pub fn up_to(longest: Duration) -> Self {
        Self::new(Duration::from_secs(1), longest)
    }

    /// Counts a failure, and gives the pause after it.
    pub fn pause(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.pauses.next().expect("the number of tries has no limit")
    }

    /// The same, with [`jitter`].
    pub fn jittered(&mut self) -> Duration {
        jitter(self.pause())
    }

    /// The failures since the last reset.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Starts from the first pause again.
    pub fn reset(&mut self) {
        (self.pauses, self.failures) = (self.settings.build(), 0);
    }
}

/// Up to a fifth less than `pause`, so that a fleet that lost power together does not call home together.
pub fn jitter(pause: Duration) -> Duration {
    pause.mul_f64(1.0 - fastrand::f64() / 5.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_start_over() {
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        assert_eq!([(); 5].map(|()| backoff.pause().as_secs()), [1, 2, 4, 5, 5]);
        assert!((0..1000).all(|_| (4000..=5000).contains(&backoff.jittered().as_millis())));
        backoff.reset();
        assert_eq!((backoff.pause().as_secs(), backoff.failures()), (1, 1));
    }
}
