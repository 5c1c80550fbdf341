//! A rollout's progress, and the rule for what comes next. There is no I/O here.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// How fast a rollout goes, and when it stops.
#[derive(clap::Args, Clone, Copy)]
pub struct Policy {
    /// How many devices must take it before any other is tried. A failure among them halts the rollout
    #[arg(long, value_name = "N", default_value_t = 1)]
    canary: usize,
    /// How many devices take it at once after that
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=200))]
    batch: u16,
    /// How many of those may fail without halting it
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_failures: usize,
}

/// What has become of a device that has had its turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", content = "message", rename_all = "lowercase")]
pub enum State {
    /// Its outcome is not known yet.
    Started,
    /// It runs the release.
    Done(String),
    /// It does not.
    Failed(String),
    /// The release is not for it, so it proves nothing.
    Skipped(String),
}

/// By the devices' contexts.
#[derive(Default, Serialize, Deserialize)]
pub struct Progress(pub BTreeMap<String, State>);

/// What to do next.
#[derive(Debug, PartialEq)]
pub enum Next {
    /// Find out what became of these devices, before anything else.
    Resume(Vec<String>),
    /// Start up to this many.
    Start(usize),
    /// Nothing, for this reason.
    Halt(String),
}

impl Progress {
    /// The devices whose state `is` so.
    pub fn names(&self, is: impl Fn(&State) -> bool) -> Vec<String> {
        self.0.iter().filter(|(_, state)| is(state)).map(|(name, _)| name.clone()).collect()
    }

    /// The next step. Devices that an earlier run with another selection has tried count too.
    pub fn next(&self, Policy { canary, batch, max_failures }: Policy) -> Next {
        let (started, failed) =
            (self.names(|it| *it == State::Started), self.names(|it| matches!(it, State::Failed(_))));
        match canary.saturating_sub(self.names(|it| matches!(it, State::Done(_))).len()) {
            _ if !started.is_empty() => Next::Resume(started),
            1.. if !failed.is_empty() => Next::Halt(format!("it failed on the canary {}", failed.join(", "))),
            _ if failed.len() > max_failures => {
                Next::Halt(format!("it failed on {}, and --max-failures is {max_failures}", failed.join(", ")))
            }
            0 => Next::Start(batch.into()),
            left => Next::Start(left.min(batch.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_stay_within_the_policy_whenever_it_is_interrupted() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let policy = Policy { canary: rng.usize(..4), batch: rng.u16(1..6), max_failures: rng.usize(..3) };
            let (badness, mut waiting, mut progress) = ([0, 1, 3, 10][rng.usize(..4)], 0..30, Progress::default());
            let count = |progress: &Progress, wanted: State| progress.names(|state| *state == wanted).len();
            let (done, failed) = (|| State::Done(String::new()), || State::Failed(String::new()));
            let has_halted = loop {
                progress = serde_json::from_str(&serde_json::to_string(&progress).unwrap()).unwrap();
                match progress.next(policy) {
                    Next::Halt(_) => break true,
                    Next::Start(_) if waiting.is_empty() => break false,
                    Next::Start(size) => {
                        let (good, bad) = (count(&progress, done()), count(&progress, failed()));
                        assert!(size <= policy.batch.into() && bad <= policy.max_failures, "seed {seed}");
                        assert!(good >= policy.canary || (bad == 0 && good + size <= policy.canary), "seed {seed}");
                        progress.0.extend(waiting.by_ref().take(size).map(|it| (it.to_string(), State::Started)));
                    }
                    Next::Resume(names) => {
                        let outcome = if rng.u8(..10) < badness { failed() } else { done() };
                        let outcome = if rng.u8(..8) == 0 { State::Skipped(String::new()) } else { outcome };
                        progress.0.insert(rng.choice(names).unwrap(), outcome);
                    }
                }
            };
            assert!(has_halted || progress.0.len() == 30, "seed {seed}");
            assert!(has_halted == (badness == 10) || (1..10).contains(&badness), "seed {seed}");
        }
    }
}
