//! Decides when operators swap out and wake.
//!
//! The library is pure: it does no I/O and has no clock. The daemon keeps one [`Schedule`] per
//! operator, tells it what happened, and carries out the [`Plan`] that it gives. Across operators,
//! [`evict`] chooses who leaves memory under pressure and [`Admission`] who may enter it.
//!
//! ```
//! use hibernal_scheduler::{Disk, Policy, Schedule, Settings, Time, Timers};
//! use std::time::Duration;
//!
//! let at = |seconds| Time::from(Duration::from_secs(seconds));
//! let policy = Policy::Fixed { after: Duration::from_secs(30) };
//! let mut schedule = Schedule::new(Settings { policy, ..Settings::default() }, Disk::Ssd, at(0));
//! schedule.work(at(5));
//! schedule.blocked(at(5), &Timers { exact: Some(at(300)), tickers: &[] });
//!
//! let plan = schedule.plan(at(5));
//! assert_eq!((plan.swap_out, plan.fire), (Some(at(35)), Some(at(300))));
//! ```

mod admission;
mod cost;
mod predictor;
mod pressure;
mod schedule;
mod settings;
mod time;
mod timers;
mod wear;

pub use admission::{Admission, Entry, Request};
pub use cost::{Disk, SwapOut};
pub use pressure::{Candidate, Memory, evict};
pub use schedule::{Plan, Schedule};
pub use settings::{Policy, Priority, Settings};
pub use time::Time;
pub use timers::{Purpose, Ticker, Timers};
