//! One operator's observations, and the plan that follows from them.

use std::time::Duration;

use crate::cost::{Cost, Disk, SwapOut};
use crate::predictor::{ACTIVITY_GAP, Predictor, SHORTEST_GAP};
use crate::pressure::Candidate;
use crate::settings::{Policy, Settings};
use crate::time::{Time, earliest};
use crate::timers::{Deadlines, Ticker, Timers};
use crate::wear::Wear;

/// How long a guest stays after housekeeping, in case a reply follows.
const LINGER: Duration = Duration::from_millis(100);
/// Housekeeping that never pauses for [`LINGER`] extends a stay by this much at most.
const LONGEST_LINGER: Duration = Duration::from_millis(500);
/// Under a fixed policy, a known wake-up nearer than this is not worth swapping for.
const IMMINENT: Duration = Duration::from_secs(1);
/// The wait after a failed swap-out that gave no hint. It doubles up to 32 times this.
const FIRST_RETRY: Duration = Duration::from_secs(1);

/// What to do with a blocked guest if nothing else happens first. A moment in the past means now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// When to swap it out. Only set while it is resident.
    pub swap_out: Option<Time>,
    /// When to restore it, without running it. Only set while it is swapped, and never after `fire`.
    pub restore: Option<Time>,
    /// When to run it for its timers.
    pub fire: Option<Time>,
}

/// One operator's scheduling state. Ask for a new [`plan`](Self::plan) after every observation.
#[derive(Clone, Debug)]
pub struct Schedule {
    settings: Settings,
    cost: Cost,
    predictor: Predictor,
    deadlines: Deadlines,
    resident: bool,
    wear: Wear,
    last_work: Time,
    /// The last work or poll.
    last_traffic: Time,
    last_run: Time,
    /// When it was last restored, or ran for a timer that must be exact.
    woke_at: Time,
    /// The start of the latest activity. Starting up is not one.
    activity: Option<Time>,
    /// No swap-out is tried before this.
    retry_at: Time,
    failures: u8,
    /// The learned idle timeout. Like `expected`, it is derived by `conclude`.
    timeout: Duration,
    /// From when to when periodic work is expected.
    expected: Option<(Time, Time)>,
}

impl Schedule {
    /// The schedule of a guest that starts at `now`. Its idle time counts from then.
    pub fn new(settings: Settings, disk: Disk, now: Time) -> Self {
        let mut schedule = Self {
            settings,
            cost: Cost::new(disk),
            predictor: Predictor::default(),
            deadlines: Deadlines::default(),
            resident: true,
            wear: Wear::new(now),
            last_work: now,
            last_traffic: now,
            last_run: now,
            woke_at: now,
            activity: None,
            retry_at: now,
            failures: 0,
            timeout: Duration::ZERO,
            expected: None,
        };
        schedule.conclude();
        schedule
    }

    /// Changes the settings, keeping what was learned.
    pub fn configure(&mut self, settings: Settings) {
        self.settings = settings;
    }

    /// The current settings.
    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// Uses this break-even idle time in place of the measured one, as a simulation does.
    pub fn assume_swap_cost(&mut self, cost: Duration) {
        self.cost.assumed = Some(cost.as_secs_f32().min(u32::MAX as f32));
        self.conclude();
    }

    /// The idle time at which a swap breaks even.
    pub fn swap_cost(&self) -> Duration {
        Duration::from_secs_f32(self.cost.break_even())
    }

    /// Outside work happened at `at`. Repeating a moment already reported changes nothing.
    pub fn work(&mut self, at: Time) {
        if at <= self.last_work {
            return;
        }
        let gap = (at - self.last_work).as_secs_f32();
        let follows_timer =
            self.deadlines.exact.is_some_and(|due| due <= at) || (at - self.woke_at).as_secs_f32() < ACTIVITY_GAP;
        if gap >= ACTIVITY_GAP && !follows_timer {
            self.wear.excuse();
        }
        self.last_work = at;
        self.polled(at);
        if gap < SHORTEST_GAP {
            return;
        }
        self.predictor.saw_gap(gap);
        if gap >= ACTIVITY_GAP
            && let Some(previous) = self.activity.replace(at)
        {
            self.predictor.saw_interval((at - previous).as_secs_f32());
        }
        self.conclude();
    }

    /// The guest asked the outside something that is not work. Idle time runs on, but its timers are not quiet.
    pub fn polled(&mut self, at: Time) {
        self.last_traffic = self.last_traffic.max(at);
        self.deadlines.make_exact();
    }

    /// Whether the guest sleeps through this ticker, as things stand.
    pub fn thins(&self, ticker: &Ticker) -> bool {
        !self.settings.max_timer_slack.is_zero() && ticker.is_housekeeping(self.last_traffic)
    }

    /// Whether the guest, once swapped, wakes for housekeeping within its slack.
    pub fn has_housekeeping(&self, now: Time) -> bool {
        let slack = self.settings.max_timer_slack;
        !slack.is_zero() && self.deadlines.housekeeping.is_some_and(|tick| tick <= now + slack)
    }

    /// When it last had outside work.
    pub fn last_work(&self) -> Time {
        self.last_work
    }

    /// Whether a restore at `now` is for work that is predicted.
    pub fn expects_work(&self, now: Time) -> bool {
        self.expected_after(now).is_some_and(|(opens, _)| opens <= now + self.cost.restore_lead())
    }

    /// The share of its dirty pages that a swap-out at `now` may write again. A sleep whose end is known must be long
    /// enough to be worth the wear.
    pub fn may_rewrite(&self, now: Time) -> Option<f32> {
        let wake = self.wake_at().filter(|_| self.settings.policy == Policy::Predictive)?;
        self.wear.allowance(self.cost.disk, now, wake - now)
    }

    /// A swap-out that ended at `at`, in whatever way, wrote this share of the dirty pages again.
    pub fn rewrote(&mut self, at: Time, share: f32) {
        self.wear.spend(self.cost.disk, at, share);
    }

    /// The guest ran, for any reason, and blocked at `at`. Report the run's outside work first.
    pub fn blocked(&mut self, at: Time, timers: &Timers<'_>) {
        self.last_run = at;
        if self.deadlines.exact.is_some_and(|due| due <= at) {
            self.woke_at = at;
        }
        self.deadlines = Deadlines::new(timers, self.last_traffic);
    }

    /// The guest was swapped out.
    pub fn swapped_out(&mut self, swap: SwapOut) {
        self.resident = false;
        self.failures = 0;
        self.wear.slept();
        self.cost.swapped_out(swap);
    }

    /// The guest's restore ended at `at`.
    pub fn restored(&mut self, at: Time, took: Duration) {
        self.resident = true;
        self.woke_at = at;
        self.wear.woke(self.cost.disk, at);
        self.cost.restored(took);
        self.conclude();
    }

    /// The guest was needed at `at`, when a swap-out had run for `took`. Each one in a row doubles the pause.
    pub fn swap_interrupted(&mut self, at: Time, took: Duration) {
        self.retry_at = at + took.saturating_mul(1 << self.failures.min(5)).min(32 * FIRST_RETRY);
        self.failures = self.failures.saturating_add(1);
    }

    /// A swap-out failed at `at`, or was not worth its writes.
    pub fn swap_failed(&mut self, at: Time, retry_after: Option<Duration>) {
        self.retry_at = at + retry_after.unwrap_or(FIRST_RETRY * (1 << self.failures.min(5))).max(FIRST_RETRY);
        self.failures = self.failures.saturating_add(1);
    }

    /// What to do next.
    pub fn plan(&self, now: Time) -> Plan {
        if self.resident {
            Plan { swap_out: self.swap_out_at(now), restore: None, fire: self.deadlines.due(Duration::ZERO) }
        } else if self.settings.policy == Policy::Never {
            Plan { swap_out: None, restore: Some(Time::ZERO), fire: self.deadlines.due(Duration::ZERO) }
        } else {
            let (fire, lead) = (self.wake_at(), self.cost.restore_lead());
            // A guest that was restored for a prediction and then evicted does not come back for it.
            let predicted = self.expected_after(now).map(|(opens, _)| opens).filter(|&at| self.woke_at < at - 2 * lead);
            Plan { swap_out: None, restore: earliest(fire, predicted).map(|at| at - lead), fire }
        }
    }

    /// The operator as [`evict`](crate::evict) sees it, where swapping it would free `bytes`.
    /// `None` if it is swapped already, must never be, is waiting out a failed swap, or would be restored at once.
    pub fn candidate(&self, now: Time, bytes: u64) -> Option<Candidate> {
        let is_due = self.wake_at().is_some_and(|wake| wake - now <= self.cost.restore_lead());
        if !self.resident || self.settings.policy == Policy::Never || now < self.retry_at || is_due {
            return None;
        }
        let idle = now - self.last_work;
        let by_habit = match self.expected_after(now) {
            // Work comes in bursts: a guest in the middle of one is needed again at once.
            _ if idle < LINGER => now + idle,
            Some((opens, _)) => opens,
            None => now + Duration::from_secs_f32(self.predictor.remaining(idle.as_secs_f32())),
        };
        let needed = self.wake_at().map_or(by_habit, |wake| wake.min(by_habit));
        Some(Candidate { priority: self.settings.priority, needed_in: needed - now, bytes })
    }

    /// What was learned, for [`recall`](Self::recall) after a restart. Only outside work changes it.
    pub fn learned(&self) -> Vec<u8> {
        self.predictor.encode()
    }

    /// Takes up what was [`learned`](Self::learned). Bytes that are damaged or of another version
    /// are ignored, and give `false`.
    pub fn recall(&mut self, bytes: &[u8]) -> bool {
        let Some(predictor) = Predictor::decode(bytes) else { return false };
        self.predictor = predictor;
        self.conclude();
        true
    }

    fn conclude(&mut self) {
        let cost = self.cost.break_even();
        let seconds = |seconds| Duration::try_from_secs_f32(seconds).unwrap_or_default();
        self.timeout = seconds(self.predictor.timeout(cost));
        let window = self.activity.zip(self.predictor.window(cost));
        self.expected = window.map(|(start, window)| (start + seconds(window.opens), start + seconds(window.closes)));
    }

    /// When a timer would wake the guest if it were swapped.
    fn wake_at(&self) -> Option<Time> {
        self.deadlines.due(self.settings.max_timer_slack)
    }

    /// The window of predicted work, unless it has closed by `at`.
    fn expected_after(&self, at: Time) -> Option<(Time, Time)> {
        self.expected.filter(|&(_, closes)| self.settings.policy == Policy::Predictive && at < closes)
    }

    fn swap_out_at(&self, now: Time) -> Option<Time> {
        let (timeout, imminent) = match self.settings.policy {
            Policy::Never => return None,
            Policy::Fixed { after } => (after, after.min(IMMINENT)),
            Policy::Predictive => (self.timeout, self.cost.shortest_sleep()),
        };
        // Without this, a guest restored ahead of its timer could be swapped straight out again.
        let imminent = imminent.max(2 * self.cost.restore_lead());

        let idle_at = (self.last_work + timeout).max(self.woke_at);
        let lingered = (self.last_run.max(self.woke_at) + timeout.min(LINGER)).min(idle_at + LONGEST_LINGER);
        let mut at = idle_at.max(lingered).max(self.retry_at).max(now);
        if let Some((opens, closes)) = self.expected_after(at)
            && opens - at < imminent
        {
            at = closes;
        }
        self.wake_at().is_none_or(|wake| wake - at >= imminent).then_some(at)
    }
}
