//! When to check a guest, and what its checks add up to.

use std::time::Duration;

use hibernal_api::Probe;
use hibernal_scheduler::Time;

/// The most time between the checks of a guest that has just been found not Ready.
const EAGER_PERIOD: Duration = Duration::from_millis(500);
/// Such a guest is kept in memory for this long. Then it sleeps, and is checked whenever it wakes.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Verdict {
    period: Duration,
    passes_needed: u16,
    failures_needed: u16,
    /// How many checks in a row have contradicted the verdict.
    contradictions: u16,
    last_check: Time,
    pub(super) objection: Option<String>,
    pub(super) next_check: Time,
    pub(super) stay_until: Time,
}

impl Verdict {
    pub(super) fn new(probe: &Probe, now: Time) -> Self {
        // As in a Pod, zero stands for the default.
        let or = |given: Option<u16>, default| given.filter(|given| *given > 0).unwrap_or(default);
        let next_check = now + Duration::from_secs(or(probe.initial_delay_seconds, 0).into());
        Self {
            period: Duration::from_secs(or(probe.period_seconds, 10).into()),
            passes_needed: or(probe.success_threshold, 1),
            failures_needed: or(probe.failure_threshold, 3),
            contradictions: 0,
            last_check: now,
            objection: Some("has not passed yet".into()),
            next_check,
            stay_until: next_check + PATIENCE,
        }
    }

    /// Whether to start a check. A guest that is about to sleep gives its last work, which may have changed the answer.
    pub(super) fn begin(&mut self, now: Time, last_work: Option<Time>) -> bool {
        let is_due = now >= self.next_check || last_work.is_some_and(|work| work > self.last_check);
        if is_due {
            self.last_check = now;
        }
        is_due
    }

    pub(super) fn record(&mut self, now: Time, outcome: Result<(), String>) {
        let was_ready = self.objection.is_none();
        self.contradictions = if outcome.is_ok() == was_ready { 0 } else { self.contradictions + 1 };
        let turns = self.contradictions >= if was_ready { self.failures_needed } else { self.passes_needed };
        if turns || self.contradictions == 0 {
            (self.objection, self.contradictions) = (outcome.err().map(|cause| format!("fails: {cause}")), 0);
        }
        let is_eager = self.objection.is_some() && (turns || now < self.stay_until);
        self.next_check = now + if is_eager { EAGER_PERIOD } else { self.period };
        self.stay_until = match &self.objection {
            _ if self.contradictions > 0 => self.stay_until.max(self.next_check),
            None => now,
            Some(_) if turns => now + PATIENCE,
            Some(_) => self.stay_until,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Duration::from_secs(seconds).into()
    }

    fn record(verdict: &mut Verdict, second: u64, passes: bool) -> (bool, Time) {
        assert!(verdict.begin(at(second), None), "no check is due at {second}");
        verdict.record(at(second), if passes { Ok(()) } else { Err("500".into()) });
        (verdict.objection.is_none(), verdict.stay_until)
    }

    #[test]
    fn it_takes_three_failures_to_undo_one_pass_and_the_guest_stays_until_that_is_settled() {
        let mut verdict = Verdict::new(&Probe { initial_delay_seconds: Some(5), ..Probe::default() }, at(0));
        assert!(!verdict.begin(at(4), None));
        let steps = [(5, false), (6, true), (16, false), (26, false), (36, false), (37, true)];
        let seen = steps.map(|(second, passes)| record(&mut verdict, second, passes));
        assert_eq!(
            seen,
            [(false, at(65)), (true, at(6)), (true, at(26)), (true, at(36)), (false, at(96)), (true, at(37))]
        );
    }

    #[test]
    fn a_guest_that_stays_unready_may_sleep() {
        let mut verdict = Verdict::new(&Probe::default(), at(0));
        assert_eq!([0, 30, 70, 500].map(|second| record(&mut verdict, second, false)), [(false, at(60)); 4]);
        assert_eq!(verdict.objection.unwrap(), "fails: 500");
    }

    #[test]
    fn work_since_the_last_check_earns_one_more_before_sleep() {
        let mut verdict = Verdict::new(&Probe::default(), at(0));
        record(&mut verdict, 1, true);
        assert!(!verdict.begin(at(3), Some(at(0))) && verdict.begin(at(3), Some(at(2))));
        assert!(!verdict.begin(at(3), Some(at(2))));
    }
}
