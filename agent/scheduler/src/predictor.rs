//! What `Predictive` learns about an operator, and what it concludes.
//!
//! Only raw observations are kept, so conclusions follow at once when the swap cost changes. Times
//! are seconds. `cost` is the break-even idle time: a gap `g` under a timeout `x` costs `g` if
//! `g <= x`, and `x + cost` otherwise.
//!
//! Stored form: one version byte, then [`Predictor`] in postcard.

use serde::{Deserialize, Serialize};

const VERSION: u8 = 1;
/// Work closer together than this has no gap worth learning: no timeout is so short.
pub(crate) const SHORTEST_GAP: f32 = 0.1;
/// Work closer together than this is one activity, when looking for a period.
pub(crate) const ACTIVITY_GAP: f32 = 1.0;
/// Longer observations are all alike.
const LONGEST: f32 = 40.0 * 86_400.0;
/// Each gap weighs this much of the one after it.
const DECAY: f32 = 0.8;
/// A timeout meant to outlast a gap is this much longer than it.
const MARGIN: f32 = 1.5;
/// The most that a restore comes before the earliest time at which periodic work was seen.
const LONGEST_LEAD: f32 = 1.0;

/// The latest observations, newest first. Zero marks an empty place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Predictor {
    /// From the end of one piece of work to the next.
    gaps: [f32; 16],
    /// From the start of one activity to the start of the next.
    intervals: [f32; 5],
}

/// When the next activity is expected, counted from the start of the last.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub opens: f32,
    pub closes: f32,
}

impl Predictor {
    pub fn saw_gap(&mut self, seconds: f32) {
        push(&mut self.gaps, seconds);
    }

    pub fn saw_interval(&mut self, seconds: f32) {
        push(&mut self.intervals, seconds);
    }

    /// The idle timeout that would have cost least on recent gaps; of equals, the longest.
    pub fn timeout(&self, cost: f32) -> f32 {
        let gaps = known(&self.gaps);
        let shortest = (cost / 20.0).clamp(SHORTEST_GAP, ACTIVITY_GAP);
        if gaps.is_empty() {
            return (cost / 2.0).max(shortest);
        }
        let past_cost = |timeout: f32| {
            let each = gaps.iter().map(|&gap| if gap <= timeout { gap } else { timeout + cost });
            each.rev().fold(0.0, |older, paid| older * DECAY + paid)
        };
        let outlasting = gaps.iter().map(|gap| gap * MARGIN).filter(|&timeout| timeout <= 2.0 * cost);
        let candidates = outlasting.chain([cost, shortest]).map(|timeout| timeout.max(shortest));
        let scored = candidates.map(|timeout| (past_cost(timeout), timeout));
        scored.min_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1))).map_or(cost, |(_, timeout)| timeout)
    }

    /// The window in which to be resident, if activities are regular enough for a narrow one.
    pub fn window(&self, cost: f32) -> Option<Window> {
        let intervals = known(&self.intervals);
        let period = median(intervals)?;
        let tolerance = f32::min(period / 10.0, cost / 4.0);
        let regular = || intervals.iter().copied().filter(|interval| (interval - period).abs() <= tolerance);
        if regular().count() < usize::max(2, intervals.len() - 1) {
            return None;
        }
        let lead = f32::min(period / 25.0, cost / 10.0).min(LONGEST_LEAD);
        Some(Window {
            opens: regular().fold(period, f32::min) - lead,
            closes: regular().fold(period, f32::max) + 2.0 * tolerance,
        })
    }

    /// How much longer an operator that has been idle for `idle` will probably stay so.
    pub fn remaining(&self, idle: f32) -> f32 {
        let mut longer = self.gaps.map(|gap| (gap - idle).max(0.0));
        longer.sort_by(|a, b| b.total_cmp(a));
        // Past every gap seen, the best guess is as long again.
        median(known(&longer)).unwrap_or(idle)
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![VERSION]).expect("arrays of floats always serialise")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (predictor, rest): (Self, _) = postcard::take_from_bytes(bytes.strip_prefix(&[VERSION])?).ok()?;
        let plausible = |seconds: &f32| *seconds == 0.0 || (SHORTEST_GAP..=LONGEST).contains(seconds);
        (rest.is_empty() && predictor.gaps.iter().chain(&predictor.intervals).all(plausible)).then_some(predictor)
    }
}

fn push(newest_first: &mut [f32], seconds: f32) {
    newest_first.rotate_right(1);
    newest_first[0] = seconds.min(LONGEST);
}

fn known(observations: &[f32]) -> &[f32] {
    &observations[..observations.iter().take_while(|&&seconds| seconds > 0.0).count()]
}

fn median(observations: &[f32]) -> Option<f32> {
    let mut sorted = observations.to_vec();
    sorted.sort_by(f32::total_cmp);
    sorted.get(sorted.len() / 2).copied()
}
