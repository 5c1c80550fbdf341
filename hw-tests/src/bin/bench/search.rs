//! Which limits to try next, from how the earlier ones went. Limits are in MiB.

/// Limits are multiples of this.
const STEP: usize = 4;
/// No limit outside this range is tried.
const LEAST: usize = 8;
const MOST: usize = 4096;

/// What is known of one side: the highest limit that failed, and the lowest above it that passed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bracket {
    pub failed: Option<usize>,
    pub passed: Option<usize>,
}

impl Bracket {
    /// From each limit that was tried, and whether it passed. A pass below a failure is taken for luck.
    pub fn of(trials: impl Iterator<Item = (usize, bool)> + Clone) -> Self {
        let limits = |passed| trials.clone().filter(move |trial| trial.1 == passed).map(|trial| trial.0);
        let failed = limits(false).max();
        Self { failed, passed: limits(true).filter(|&limit| Some(limit) > failed).min() }
    }

    /// Up to `width` limits to try together, or none once the answer is known to a step or a sixteenth.
    /// The search starts at `guess`, and moves by the factor `stride` until it has both a pass and a failure.
    pub fn next(self, guess: usize, stride: f64, width: usize) -> Vec<usize> {
        let series = |from: usize, first: i32, direction: i32| -> Vec<f64> {
            let at = |index: i32| from as f64 * stride.powi(index * direction);
            // A short stride must still move.
            let least_move = |index: i32| from as f64 + f64::from(index * direction * STEP as i32);
            let furthest =
                |index| if direction > 0 { at(index).max(least_move(index)) } else { at(index).min(least_move(index)) };
            (first..).take(width).map(furthest).collect()
        };
        let limits = match (self.failed, self.passed) {
            (None, None) => series(guess, 0, -1),
            (None, Some(passed)) => series(passed, 1, -1),
            (Some(failed), None) => series(failed, 1, 1),
            (Some(failed), Some(passed)) if passed - failed <= STEP.max(passed / 16) => Vec::new(),
            (Some(failed), Some(passed)) => {
                (1..=width).map(|part| failed as f64 + ((passed - failed) * part) as f64 / (width + 1) as f64).collect()
            }
        };
        let on_step = |limit: f64| ((limit / STEP as f64).round() as usize * STEP).clamp(LEAST, MOST);
        let is_open = |&limit: &usize| Some(limit) > self.failed && self.passed.is_none_or(|passed| limit < passed);
        let mut limits: Vec<_> = limits.into_iter().map(on_step).filter(is_open).collect();
        limits.dedup();
        limits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_ends_just_above_the_true_limit_from_any_guess() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (truth, guess, width) = (rng.usize(1..1000), rng.usize(1..1000), rng.usize(1..4));
            let (stride, mut trials) = ([1.1, 1.5][rng.usize(..2)], Vec::new());
            let found = loop {
                let bracket = Bracket::of(trials.iter().copied());
                let limits = bracket.next(guess, stride, width);
                if limits.is_empty() {
                    break bracket.passed.expect("a limit passes");
                }
                assert!(limits.len() <= width && trials.len() < 70, "seed {seed}: {trials:?}");
                trials.extend(limits.into_iter().map(|limit| (limit, limit >= truth)));
            };
            assert!((truth..=LEAST.max(truth + STEP.max(found / 16))).contains(&found), "seed {seed}: {trials:?}");
        }
    }

    #[test]
    fn a_pass_below_a_failure_does_not_count() {
        let bracket = Bracket::of([(40, true), (48, false), (64, true), (80, true)].into_iter());
        assert_eq!(bracket, Bracket { failed: Some(48), passed: Some(64) });
    }

    #[test]
    fn what_never_passes_is_given_up() {
        assert_eq!(Bracket { failed: Some(MOST), passed: None }.next(64, 1.5, 2), Vec::<usize>::new());
    }
}
