//! One operator's plans, carried out as the daemon would.

use std::time::Duration;

use hibernal_scheduler::{Disk, Policy, Purpose, Schedule, Settings, SwapOut, Ticker, Time, Timers};

const RESTORE: Duration = Duration::from_millis(1);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Time {
    ms(millis).into()
}

fn fixed(after: u64) -> Settings {
    Settings { policy: Policy::Fixed { after: ms(after) }, ..Settings::default() }
}

/// A guest and the daemon's loop around it, on a simulated clock.
struct Guest {
    schedule: Schedule,
    now: Time,
    resident: bool,
    exact: Vec<Time>,
    tickers: Vec<Ticker>,
    swaps: u32,
    /// The share of its pages that it changes between two swaps, and what it has written in all.
    churn: f32,
    written: f32,
    resident_for: Duration,
    /// The most that a one-shot timer, and a ticker, fired late.
    exact_lateness: Duration,
    ticker_lateness: Duration,
}

impl Guest {
    fn new(settings: Settings) -> Self {
        Self::on(Disk::Ssd, settings)
    }

    fn on(disk: Disk, settings: Settings) -> Self {
        Self {
            schedule: Schedule::new(settings, disk, Time::ZERO),
            now: Time::ZERO,
            resident: true,
            exact: Vec::new(),
            tickers: Vec::new(),
            swaps: 0,
            churn: 0.0,
            written: 0.0,
            resident_for: Duration::ZERO,
            exact_lateness: Duration::ZERO,
            ticker_lateness: Duration::ZERO,
        }
    }

    fn with_ticker(self, period: u64) -> Self {
        self.with_ticker_for(Purpose::Unknown, period)
    }

    fn with_ticker_for(mut self, purpose: Purpose, period: u64) -> Self {
        self.tickers.push(Ticker { next: at(period), period: ms(period), last: Time::ZERO, purpose });
        self.run();
        self
    }

    fn restore(&mut self) {
        if !std::mem::replace(&mut self.resident, true) {
            self.now = self.now + RESTORE;
            self.schedule.restored(self.now, RESTORE);
        }
    }

    fn run(&mut self) {
        self.restore();
        let now = self.now;
        for due in self.exact.extract_if(.., |due| *due <= now) {
            self.exact_lateness = self.exact_lateness.max(now - due);
        }
        for ticker in &mut self.tickers {
            self.ticker_lateness = self.ticker_lateness.max(now - ticker.next);
            while ticker.next <= now {
                (ticker.last, ticker.next) = (now, ticker.next + ticker.period);
            }
        }
        self.schedule.blocked(now, &Timers { exact: self.exact.iter().copied().min(), tickers: &self.tickers });
    }

    fn idle_until(&mut self, end: Time) {
        for _ in 0..1_000_000 {
            let plan = self.schedule.plan(self.now);
            let next =
                [plan.swap_out, plan.restore, plan.fire].into_iter().flatten().fold(end, Time::min).max(self.now);
            self.resident_for += if self.resident { next - self.now } else { Duration::ZERO };
            self.now = next;
            let due = |moment: Option<Time>| moment.is_some_and(|moment| moment <= next);
            if due(plan.restore) {
                self.restore();
            } else if due(plan.fire) {
                self.run();
            } else if due(plan.swap_out) && self.schedule.may_rewrite(next).is_some_and(|share| share < self.churn) {
                self.schedule.swap_failed(next, None);
            } else if due(plan.swap_out) {
                self.written += self.churn;
                self.schedule.rewrote(next, self.churn);
                self.schedule.swapped_out(SwapOut { took: ms(2), bytes: 300 << 10, written: 0 });
                (self.resident, self.swaps) = (false, self.swaps + 1);
            } else {
                return;
            }
        }
        panic!("the plans go round in circles at {:?}", self.now);
    }

    /// Says whether the work found the guest resident.
    fn work_at(&mut self, millis: u64) -> bool {
        self.idle_until(at(millis));
        let resident = self.resident;
        self.schedule.work(self.now);
        self.run();
        resident
    }

    fn is_resident_at(&mut self, millis: u64) -> bool {
        self.idle_until(at(millis));
        self.resident
    }
}

#[test]
fn a_schedule_is_small() {
    assert!(size_of::<Schedule>() <= 352, "{}", size_of::<Schedule>());
}

#[test]
fn fixed_counts_from_outside_work_and_only_lingers_after_housekeeping() {
    let mut guest = Guest::new(fixed(30_000));
    guest.exact = vec![at(20_000), at(90_000)];
    guest.work_at(5_000);
    assert!(guest.is_resident_at(34_999) && !guest.is_resident_at(35_000));
    assert!(guest.is_resident_at(90_099) && !guest.is_resident_at(90_100));
}

#[test]
fn fixed_swaps_within_a_millisecond_and_never_predicts() {
    let mut guest = Guest::new(fixed(1));
    for round in 1..20 {
        assert!(!guest.work_at(round * 20_000));
        assert!(!guest.is_resident_at(round * 20_000 + 2));
    }
}

#[test]
fn an_imminent_timer_holds_off_the_swap() {
    let mut guest = Guest::new(fixed(5_000));
    guest.exact = vec![at(5_900)];
    guest.run();
    assert!(guest.is_resident_at(5_950) && !guest.is_resident_at(6_000));
    assert_eq!(guest.swaps, 1);
}

#[test]
fn never_stays_resident_and_brings_a_swapped_guest_back() {
    let mut guest = Guest::new(fixed(10));
    assert!(!guest.is_resident_at(100));
    guest.schedule.configure(Settings { policy: Policy::Never, ..Settings::default() });
    assert!(guest.is_resident_at(110) && guest.is_resident_at(10_000_000));
    assert_eq!(guest.schedule.candidate(guest.now, 1), None);
}

#[test]
fn a_guest_sleeps_through_its_housekeeping_tickers() {
    for period in [20, 500, 10_000] {
        let mut guest = Guest::new(Settings::default()).with_ticker(period);
        guest.idle_until(at(3_600_000));
        assert!(guest.resident_for < ms(36_000), "{period} ms: {:?}", guest.resident_for);
        assert!((ms(59_990)..=ms(60_000)).contains(&guest.ticker_lateness));
    }
}

#[test]
fn other_tickers_stay_exact() {
    let no_slack = Settings { max_timer_slack: Duration::ZERO, ..fixed(100) };
    for mut guest in [Guest::new(fixed(100)).with_ticker(10_001), Guest::new(no_slack).with_ticker(5_000)] {
        guest.idle_until(at(600_000));
        assert!(guest.swaps > 50 && guest.ticker_lateness.is_zero());
    }

    let mut polling = Guest::new(fixed(100)).with_ticker(5_000);
    (1..100).for_each(|tick| _ = polling.work_at(tick * 5_000 + 3));
    assert!(polling.swaps > 50 && polling.ticker_lateness.is_zero(), "its ticks do outside work");
}

#[test]
fn a_long_ticker_is_thinned_only_if_its_purpose_is_known() {
    for (purpose, lateness) in [(Purpose::Unknown, 0), (Purpose::Recheck, 60), (Purpose::Upkeep, 60)] {
        let mut guest = Guest::new(Settings::default()).with_ticker_for(purpose, 15_000);
        guest.idle_until(at(600_000));
        assert_eq!(guest.ticker_lateness.as_secs_f32().round() as u64, lateness, "{purpose:?}");
    }
}

#[test]
fn a_poll_keeps_its_ticker_exact_and_lets_idle_time_run_on() {
    let mut guest = Guest::new(fixed(30_000)).with_ticker_for(Purpose::Recheck, 5_000);
    for tick in 1..100 {
        guest.idle_until(at(tick * 5_000 + 3));
        guest.schedule.polled(guest.now);
        guest.run();
    }
    assert!(guest.swaps > 90 && guest.ticker_lateness.is_zero());
}

#[test]
fn a_sleep_until_a_timer_must_be_worth_what_it_writes() {
    let hour = |disk, period: u64, churn| {
        let mut guest = Guest { churn, ..Guest::on(disk, Settings::default()) };
        guest.exact = (1..=3_600_000 / period + 1).map(|tick| at(tick * period)).collect();
        guest.run();
        guest.idle_until(at(3_600_000));
        (guest.written, guest.resident_for.as_secs_f32() / 3600.0)
    };
    for disk in [Disk::Ssd, Disk::Hdd, Disk::Flash] {
        let (written, _) = hour(disk, 2_000, 0.9);
        assert!(written < 3.0, "{disk:?}: rewritten {written} times");
        let (_, resident) = hour(disk, 2_000, 0.002);
        assert!(resident < 0.1, "{disk:?}: small changes kept it resident for {resident}");
        let (_, resident) = hour(disk, 600_000, 0.9);
        assert!(resident < 0.01, "{disk:?}: a long sleep was refused, for {resident}");
    }
}

#[test]
fn work_from_outside_is_not_held_against_a_guest() {
    let mut guest = Guest { churn: 1.0, ..Guest::on(Disk::Flash, Settings::default()) }.with_ticker(500);
    for start in [100_000, 131_000, 187_000, 229_000] {
        guest.work_at(start);
        assert!(!guest.is_resident_at(start + 25_000), "{start}");
    }
}

#[test]
fn a_slow_swap_needs_a_longer_sleep() {
    let mut schedule = Schedule::new(Settings::default(), Disk::Ssd, Time::ZERO);
    schedule.swapped_out(SwapOut { took: ms(400), bytes: 48 << 20, written: 0 });
    schedule.restored(at(60_000), ms(100));
    let swaps = [2_000, 6_000].map(|sleep| {
        schedule.blocked(at(60_000), &Timers { exact: Some(at(60_000 + sleep)), tickers: &[] });
        schedule.plan(at(60_000)).swap_out.is_some()
    });
    assert_eq!(swaps, [false, true]);
}

#[test]
fn interrupted_swaps_back_off_by_what_they_took() {
    let mut schedule = Schedule::new(fixed(1), Disk::Ssd, Time::ZERO);
    let waits = [2, 2, 2_000, 20_000].map(|took| {
        schedule.swap_interrupted(at(10), ms(took));
        schedule.plan(at(10)).swap_out.unwrap() - at(10)
    });
    assert_eq!(waits, [2, 4, 8_000, 32_000].map(ms));
}

#[test]
fn work_every_second_does_not_thrash() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut fresh = Guest::new(Settings::default());
    (1..600).for_each(|second| _ = fresh.work_at(second * 1_000 + random.u64(..300)));
    assert_eq!(fresh.swaps, 0);

    let mut sleeper = Guest::new(Settings::default());
    (1..=20).for_each(|hour| _ = sleeper.work_at(hour * 3_600_000));
    let before = sleeper.swaps;
    (1..600).for_each(|second| _ = sleeper.work_at(72_000_000 + second * 1_000 + random.u64(..300)));
    assert!(sleeper.swaps - before <= 3, "{}", sleeper.swaps - before);
}

#[test]
fn periodic_work_is_slept_between_and_restored_for() {
    for disk in [Disk::Ssd, Disk::Hdd, Disk::Flash] {
        let mut random = fastrand::Rng::with_seed(4);
        let mut guest = Guest::on(disk, Settings::default());
        for round in 1..50 {
            let start = round * 20_000 + random.u64(..150);
            let found_resident = guest.work_at(start);
            [5, 40, 200].into_iter().for_each(|follow_up| _ = guest.work_at(start + follow_up));
            let slept = !guest.is_resident_at(start + 10_000);
            assert!(round < 4 || (found_resident && slept), "{disk:?}, round {round}");
        }
    }
}

#[test]
fn a_missed_prediction_costs_one_short_stay() {
    let mut guest = Guest::new(Settings::default());
    (1..=10).for_each(|round| _ = guest.work_at(round * 20_000));
    let (swaps, resident_for) = (guest.swaps, guest.resident_for);
    guest.idle_until(at(10_000_000));
    assert_eq!(guest.swaps, swaps + 2);
    assert!(guest.resident_for - resident_for < ms(5_000));
}

#[test]
fn a_prediction_does_not_fight_an_eviction() {
    let mut guest = Guest::new(Settings::default());
    (1..=10).for_each(|round| _ = guest.work_at(round * 20_000));
    assert!(guest.is_resident_at(219_900));
    guest.schedule.swapped_out(SwapOut::default());
    assert_eq!(guest.schedule.plan(guest.now).restore, None);
}

#[test]
fn the_swap_cost_follows_disk_speed_and_size() {
    let cost = |disk, restore, mib: u64| {
        let mut schedule = Schedule::new(Settings::default(), disk, Time::ZERO);
        schedule.swapped_out(SwapOut { took: ms(5), bytes: mib << 20, written: 0 });
        schedule.restored(at(1), ms(restore));
        schedule.swap_cost()
    };
    assert!(cost(Disk::Ssd, 1, 1) < cost(Disk::Hdd, 1, 1) && cost(Disk::Hdd, 1, 1) < cost(Disk::Flash, 1, 1));
    assert!(cost(Disk::Ssd, 1, 1) < cost(Disk::Ssd, 10, 1));
    assert!(cost(Disk::Ssd, 10, 100) < cost(Disk::Ssd, 10, 1));
}

#[test]
fn a_failed_swap_waits_for_its_hint_or_backs_off() {
    let mut schedule = Schedule::new(fixed(1), Disk::Ssd, Time::ZERO);
    let waits = [None, None, None, Some(ms(900_000))].map(|hint| {
        schedule.swap_failed(at(10), hint);
        schedule.plan(at(10)).swap_out.unwrap() - at(10)
    });
    assert_eq!(waits, [1_000, 2_000, 4_000, 900_000].map(ms));
    assert_eq!(schedule.candidate(at(20), 1), None);
}

#[test]
fn learning_survives_a_restart() {
    let mut before = Guest::new(Settings::default());
    (1..=10).for_each(|round| _ = before.work_at(round * 20_000));
    let mut after = Guest::new(Settings::default());
    assert!(after.schedule.recall(&before.schedule.learned()));
    assert!(!after.work_at(7_000));
    assert!(after.work_at(27_000), "one event gives the phase");
}

#[test]
fn bad_learned_state_is_ignored_or_harmless() {
    let mut teacher = Guest::new(Settings::default());
    (1..=20).for_each(|round| _ = teacher.work_at(round * 3_000));
    let good = teacher.schedule.learned();
    let mut schedule = Schedule::new(Settings::default(), Disk::Ssd, Time::ZERO);
    for bad in [&[][..], &good[..good.len() - 1], &[&good[..], &[0]].concat(), &[&[2], &good[1..]].concat()] {
        assert!(!schedule.recall(bad));
    }

    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..2_000 {
        let mut bytes = good.clone();
        (0..3).for_each(|_| bytes[random.usize(..good.len())] = random.u8(..));
        let mut guest = Guest::new(Settings::default());
        guest.schedule.recall(&bytes);
        guest.work_at(2_000);
        assert!(!guest.is_resident_at(40_000));
    }
}

#[test]
fn timers_keep_their_promises_under_seeded_loads() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let span = |random: &mut fastrand::Rng| 10_f64.powf(random.f64() * 5.0) as u64;
        let policy =
            if random.bool() { Policy::Predictive } else { Policy::Fixed { after: ms(span(&mut random) / 4) } };
        let slack = ms(10 + span(&mut random));
        let disk = [Disk::Ssd, Disk::Hdd, Disk::Flash][random.usize(..3)];
        let mut guest = Guest::on(disk, Settings { policy, max_timer_slack: slack, ..Settings::default() });
        if random.bool() {
            guest = guest.with_ticker(50 + span(&mut random));
        }
        let (mut now, period) = (0, span(&mut random));
        for _ in 0..60 {
            now += if seed % 3 == 0 { period } else { span(&mut random) };
            guest.exact.push(at(now + 10 + span(&mut random)));
            guest.work_at(now);
        }
        assert_eq!(guest.exact_lateness, Duration::ZERO, "seed {seed}");
        assert!(guest.ticker_lateness <= slack, "seed {seed}");

        (guest.exact, guest.tickers) = (Vec::new(), Vec::new());
        guest.run();
        let swaps = guest.swaps;
        assert!(!guest.is_resident_at(now + 40_000) || guest.swaps > swaps, "seed {seed}");
        assert!(!guest.is_resident_at(now + 200_000), "seed {seed}");
    }
}
