//! A blocked guest's deadlines, and which of them may be late.

use std::time::Duration;

use crate::time::{Time, earliest};

/// A ticker with a longer period is a schedule, not housekeeping, and stays exact.
const LONGEST_THINNED_PERIOD: Duration = Duration::from_secs(10);

/// A repeating timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticker {
    /// When it is next due.
    pub next: Time,
    /// The time between ticks.
    pub period: Duration,
    /// When it last ticked.
    pub last: Time,
    /// What it is known to be for.
    pub purpose: Purpose,
}

/// What a timer is for, which decides when it may be late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Anything. It is housekeeping if it is short and quiet.
    Unknown,
    /// To look again at what events also tell. It is housekeeping if it is quiet.
    Recheck,
    /// A library's own upkeep, which is always housekeeping.
    Upkeep,
}

impl Ticker {
    /// A ticker is quiet once it has ticked with no outside traffic following.
    pub(crate) fn is_housekeeping(&self, last_traffic: Time) -> bool {
        match self.purpose {
            Purpose::Unknown => self.period <= LONGEST_THINNED_PERIOD && self.last > last_traffic,
            Purpose::Recheck => self.last > last_traffic,
            Purpose::Upkeep => true,
        }
    }
}

/// What a blocked guest waits for. A guest that does not tell its timers apart gives only `exact`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timers<'a> {
    /// The earliest one-shot deadline.
    pub exact: Option<Time>,
    /// The repeating timers.
    pub tickers: &'a [Ticker],
}

/// Any number of timers, reduced to the two moments that plans need.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Deadlines {
    /// The earliest timer that must be on time.
    pub exact: Option<Time>,
    /// The earliest ticker that may be thinned.
    pub housekeeping: Option<Time>,
}

impl Deadlines {
    pub fn new(timers: &Timers<'_>, last_traffic: Time) -> Self {
        let mut deadlines = Self { exact: timers.exact, housekeeping: None };
        for ticker in timers.tickers {
            let kind =
                if ticker.is_housekeeping(last_traffic) { &mut deadlines.housekeeping } else { &mut deadlines.exact };
            *kind = earliest(*kind, Some(ticker.next));
        }
        deadlines
    }

    /// After outside work, any ticker may have something to do.
    pub fn make_exact(&mut self) {
        self.exact = earliest(self.exact, self.housekeeping.take());
    }

    /// When the guest must run, if housekeeping may be `slack` late.
    pub fn due(&self, slack: Duration) -> Option<Time> {
        earliest(self.exact, self.housekeeping.map(|tick| tick + slack))
    }
}
