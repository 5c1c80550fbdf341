//! What the user chooses for an operator.

use std::time::Duration;

/// When an idle operator is swapped out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// When its past idle gaps say that swapping pays.
    #[default]
    Predictive,
    /// A fixed time after its last outside work.
    Fixed {
        /// The idle time.
        after: Duration,
    },
    /// Not at all, even under memory pressure.
    Never,
}

/// Who keeps memory when it is short. Later variants keep it longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Evicted first and admitted last.
    BestEffort,
    /// The default.
    #[default]
    Normal,
    /// Evicted last and admitted first.
    LatencyCritical,
}

/// An operator's scheduling settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// When it is swapped out.
    pub policy: Policy,
    /// Its rank under memory pressure.
    pub priority: Priority,
    /// How late a housekeeping ticker may fire while it is swapped. Zero keeps tickers exact.
    pub max_timer_slack: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { policy: Policy::default(), priority: Priority::default(), max_timer_slack: Duration::from_secs(60) }
    }
}
