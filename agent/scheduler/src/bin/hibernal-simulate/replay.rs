//! Plays the daemon's part: reports events to a schedule, and carries out its plans.

use std::time::Duration;

use hibernal_scheduler::{Disk, Policy, Schedule, Settings, SwapOut, Time, Timers};

#[derive(Debug, Default)]
pub struct Outcome {
    /// Every idle second in memory, also after a restore ahead, plus the swap cost for every swap.
    pub cost: f64,
    pub optimum: f64,
    pub swaps: u64,
    /// Events that found the operator restored for them.
    pub ahead: u64,
    /// Restores after which no event came before the next swap.
    pub in_vain: u64,
}

/// Adds one operator, which starts at its first event knowing nothing, to `outcome`.
pub fn replay(events: &[Time], policy: Policy, swap_cost: Duration, outcome: &mut Outcome) {
    let Some((&(mut now), events)) = events.split_first() else { return };
    let mut schedule = Schedule::new(Settings { policy, ..Settings::default() }, Disk::Ssd, now);
    schedule.assume_swap_cost(swap_cost);
    for &event in events {
        outcome.optimum += (event - now).min(swap_cost).as_secs_f64();
        let mut ahead = false;
        loop {
            let swap_out = schedule.plan(now).swap_out.filter(|&at| at < event);
            outcome.cost += (swap_out.unwrap_or(event) - now).as_secs_f64();
            let Some(swap_out) = swap_out else {
                outcome.ahead += u64::from(ahead);
                break;
            };
            schedule.swapped_out(SwapOut::default());
            outcome.cost += swap_cost.as_secs_f64();
            outcome.swaps += 1;
            outcome.in_vain += u64::from(ahead);

            now = schedule.plan(swap_out).restore.map_or(event, |at| at.clamp(swap_out, event));
            schedule.restored(now, Duration::ZERO);
            ahead = now < event;
            if !ahead {
                break;
            }
        }
        now = event;
        schedule.work(now);
        schedule.blocked(now, &Timers::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(seconds: impl IntoIterator<Item = f64>, policy: Policy, swap_cost: u64) -> Outcome {
        let events: Vec<Time> = seconds.into_iter().map(|at| Duration::from_secs_f64(at).into()).collect();
        let mut outcome = Outcome::default();
        replay(&events, policy, Duration::from_secs(swap_cost), &mut outcome);
        outcome
    }

    #[test]
    fn a_fixed_timeout_costs_what_the_model_says() {
        let got = outcome([0.0, 1.0, 5.0, 105.0], Policy::Fixed { after: Duration::from_secs(2) }, 10);
        assert_eq!((got.cost, got.optimum, got.swaps), (1.0 + 12.0 + 12.0, 1.0 + 4.0 + 10.0, 2));
    }

    #[test]
    fn restoring_ahead_is_paid_for() {
        let regular = || (0..10).map(|round| f64::from(round) * 100.0);
        let kept = outcome(regular(), Policy::Predictive, 10);
        assert!(kept.ahead >= 5 && kept.in_vain == 0, "{kept:?}");
        assert!(kept.cost >= 10.0 * kept.swaps as f64 + kept.ahead as f64, "{kept:?}");

        let broken = outcome(regular().chain([5000.0]), Policy::Predictive, 10);
        assert_eq!((broken.in_vain, broken.swaps), (1, kept.swaps + 2));
        assert!(broken.cost > kept.cost + 20.0);
    }

    #[test]
    fn predictive_stays_near_the_optimum_on_seeded_workloads() {
        type Gap = fn(&mut fastrand::Rng, u32) -> f64;
        let workloads: [(&str, f64, Gap); 4] = [
            ("periodic", 1.25, |random, _| 45.0 + random.f64() * 0.1),
            ("bursts", 1.25, |random, n| if n % 20 == 0 { 900.0 + 900.0 * random.f64() } else { 0.02 }),
            ("busy and quiet by turns", 1.35, |random, n| random.f64() + if n / 100 % 2 == 0 { 0.5 } else { 400.0 }),
            // When the mean gap is the swap cost, nothing that cannot see ahead beats 1.58.
            ("memoryless", 1.7, |random, _| -30.0 * (1.0 - random.f64()).ln()),
        ];
        for (name, bound, gap) in workloads {
            for swap_cost in [2, 30, 120] {
                let mut random = fastrand::Rng::with_seed(7);
                let times = (0..1000).scan(0.0, |at, n| {
                    *at += gap(&mut random, n);
                    Some(*at)
                });
                let got = outcome(times, Policy::Predictive, swap_cost);
                assert!((1.0..=bound).contains(&(got.cost / got.optimum + 1e-9)), "{name} at {swap_cost} s: {got:?}");
            }
        }
    }
}
