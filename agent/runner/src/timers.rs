//! Tells a guest's deadlines from its loops, and its libraries' loops from its own.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hibernal_sandbox::Timer;
use hibernal_scheduler::{Purpose, Schedule, Ticker, Time, Timers};

use crate::clock::Clock;

const RENEW: &str = "k8s.io/client-go/tools/leaderelection.(*LeaderElector).renew";
/// The starts of the names of library functions whose timers have a known purpose. `docs/porting.md` lists them.
const PURPOSES: [(&str, Purpose); 14] = [
    (RENEW, Purpose::Recheck),
    ("k8s.io/client-go/tools/cache.(*Reflector).resyncChan", Purpose::Recheck),
    ("k8s.io/client-go/util/workqueue.newDelayingQueue", Purpose::Upkeep),
    ("k8s.io/client-go/util/workqueue.(*Type).updateUnfinishedWorkLoop", Purpose::Upkeep),
    ("k8s.io/client-go/util/workqueue.(*Typed[...]).updateUnfinishedWorkLoop", Purpose::Upkeep),
    (
        "sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue.(*priorityqueue[...]).updateUnfinished",
        Purpose::Upkeep,
    ),
    ("sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue.(*priorityqueue[...]).logState", Purpose::Upkeep),
    ("sigs.k8s.io/controller-runtime/pkg/certwatcher.(*CertWatcher).Start", Purpose::Upkeep),
    ("github.com/fsnotify/fsnotify.(*Watcher).poll", Purpose::Upkeep),
    ("k8s.io/klog/v2.(*flushDaemon).run", Purpose::Upkeep),
    // Only the flush daemon has this clock.
    ("k8s.io/klog/v2/internal/clock.", Purpose::Upkeep),
    ("k8s.io/klog.(*loggingT).flushDaemon", Purpose::Upkeep),
    ("github.com/golang/glog.(*fileSink).flushDaemon", Purpose::Upkeep),
    ("net/http.(*Transport).tryPutIdleConn", Purpose::Upkeep),
];

/// A loop that waits for a moment must find the clock past it.
const JUST_AFTER: Duration = Duration::from_millis(1);

/// A timer that a guest must be woken for.
#[derive(Clone, Debug, PartialEq)]
pub struct Alarm {
    pub at: Time,
    /// If it repeats.
    period: Option<Duration>,
    function: Option<Arc<str>>,
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.period {
            Some(period) => write!(f, "a loop of {period:.1?}")?,
            None => f.write_str("a timer")?,
        }
        self.function.iter().try_for_each(|function| write!(f, " in {function}"))
    }
}

/// When a guest's timers last ran its own code, and not only a library's upkeep or a leader's renewal.
pub struct OwnRuns {
    pub last: Time,
    next: Option<Time>,
}

impl OwnRuns {
    pub const NONE: Self = Self { last: Time::ZERO, next: None };

    /// The guest has run, and blocked on `timers` at `now`.
    pub fn blocked(&mut self, timers: &hibernal_sandbox::Timers, clock: Clock, now: Time) {
        if self.next.is_some_and(|due| due <= now) {
            self.last = now;
        }
        let own = timers.listed.iter().filter(|timer| !matches!(known(timer), Some((RENEW, _) | (_, Purpose::Upkeep))));
        self.next = own.map(|timer| timer.next).chain(timers.exact).min().map(|at| clock.time(at));
    }
}

/// The timer's row in [`PURPOSES`].
fn known(timer: &Timer) -> Option<(&'static str, Purpose)> {
    let function = timer.function.as_ref()?;
    PURPOSES.into_iter().find(|(start, _)| function.starts_with(start))
}

/// The timer as a ticker, unless it is a deadline.
fn ticker(timer: &Timer, clock: Clock) -> Option<Ticker> {
    let (next, purpose) = (clock.time(timer.next), known(timer).map_or(Purpose::Unknown, |(_, purpose)| purpose));
    let last = timer.last_tick.map(|tick| clock.time(tick)).or((purpose == Purpose::Upkeep).then_some(Time::ZERO))?;
    Some(Ticker { next, period: timer.period, last, purpose })
}

/// Tells `schedule` that the guest has blocked on `timers`. Gives the first that it will not sleep through.
pub fn report(timers: &hibernal_sandbox::Timers, clock: Clock, schedule: &mut Schedule) -> Option<Alarm> {
    let mut first = timers.exact.map(|at| Alarm { at: clock.time(at), period: None, function: None });
    let mut tickers = Vec::new();
    for timer in &timers.listed {
        let (next, ticker) = (clock.time(timer.next), ticker(timer, clock));
        let alarm = match ticker.filter(|ticker| schedule.thins(ticker)) {
            None => Some(next),
            Some(Ticker { purpose: Purpose::Unknown, .. }) => {
                timer.awaited.map(|at| next.max(clock.time(at) + JUST_AFTER))
            }
            Some(_) => None,
        };
        tickers.extend(ticker);
        if let Some(at) = alarm.filter(|at| first.as_ref().is_none_or(|first| *at < first.at)) {
            first = Some(Alarm { at, period: ticker.map(|ticker| ticker.period), function: timer.function.clone() });
        }
    }
    schedule.blocked(clock.now(), &Timers { exact: first.as_ref().map(|first| first.at), tickers: &tickers });
    first
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use hibernal_scheduler::{Disk, Settings};

    use super::*;

    /// The second at which a guest must wake, and for what. Its one timer is due at `period`.
    fn alarm(function: &str, period: u64, repeats: bool, awaited: Option<u64>) -> Option<(u64, String)> {
        let (clock, start) = (Clock::start(), Instant::now() + JUST_AFTER);
        let at = |seconds| start + Duration::from_secs(seconds);
        let timer = Timer {
            next: at(period),
            period: Duration::from_secs(period),
            last_tick: repeats.then_some(start),
            awaited: awaited.map(at),
            function: Some(function.into()),
        };
        let mut schedule = Schedule::new(Settings::default(), Disk::Ssd, Time::ZERO);
        let alarm = report(&hibernal_sandbox::Timers { exact: None, listed: vec![timer] }, clock, &mut schedule)?;
        Some(((alarm.at - clock.time(start)).as_secs(), alarm.to_string()))
    }

    #[test]
    fn a_short_quiet_loop_is_slept_through_and_a_deadline_or_a_long_loop_is_named() {
        assert_eq!(alarm("main.poll", 1, true, None), None);
        assert_eq!(alarm("main.cron", 1, false, None), Some((1, "a timer in main.cron".into())));
        assert_eq!(alarm("main.sync", 30, true, None), Some((30, "a loop of 30.0s in main.sync".into())));
    }

    #[test]
    fn a_loop_that_watches_the_clock_wakes_for_its_moment() {
        assert_eq!(alarm("main.poll", 1, true, Some(42)).unwrap().0, 42);
    }

    #[test]
    fn any_timer_that_comes_due_is_the_guests_own_run_except_upkeep_and_renewals() {
        let (clock, period) = (Clock::start(), Duration::from_secs(1));
        let next = Instant::now() + period;
        let ran = |timers, at| {
            let mut runs = OwnRuns::NONE;
            runs.blocked(&timers, clock, Time::ZERO);
            runs.blocked(&hibernal_sandbox::Timers::default(), clock, clock.time(at));
            runs.last == clock.time(at)
        };
        let listed = |function: Option<&str>| hibernal_sandbox::Timers {
            exact: None,
            listed: vec![Timer { next, period, last_tick: None, awaited: None, function: function.map(Arc::from) }],
        };
        for function in [Some("main.poll"), Some("k8s.io/client-go/tools/cache.(*Reflector).resyncChan"), None] {
            assert!(ran(listed(function), next) && !ran(listed(function), next - JUST_AFTER), "{function:?}");
        }
        assert!(ran(hibernal_sandbox::Timers { exact: Some(next), listed: Vec::new() }, next));
        assert!(!ran(listed(Some(RENEW)), next) && !ran(listed(Some("k8s.io/klog/v2.(*flushDaemon).run")), next));
    }

    #[test]
    fn a_renewal_is_slept_through_but_not_its_timeout() {
        assert_eq!(alarm(RENEW, 15, true, Some(60)), None);
        assert_eq!(alarm(RENEW, 10, false, None).unwrap().0, 10);
        assert_eq!(alarm("net/http.(*Transport).tryPutIdleConn", 90, false, None), None);
    }
}
