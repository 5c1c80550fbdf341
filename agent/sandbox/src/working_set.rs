//! Which pages a wake is likely to use, from those that earlier wakes used.

use fixedbitset::FixedBitSet;

/// One wake in this many is given nothing in advance, and so shows which pages are no longer used.
const RELEARN_EVERY: u32 = 16;

/// Pages that no wake has used are forgotten after at least this many, and at most twice as many.
const REMEMBERED_WAKES: u32 = 256;

/// Why a guest wakes. The two use different pages, so each has its own history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// For an event or a connection.
    Work,
    /// For a timer, a watch's renewal and the like.
    Upkeep,
}

#[derive(Default)]
struct History {
    /// The pages that the last three wakes had, newest first.
    stays: [FixedBitSet; 3],
    count: u32,
}

impl History {
    fn relearns(&self) -> bool {
        self.count % RELEARN_EVERY == RELEARN_EVERY - 1
    }
}

#[derive(Default)]
pub(crate) struct WorkingSets {
    histories: [History; 2],
    /// The pages that any wake had, in the present span of [`REMEMBERED_WAKES`] and in the one before.
    seen: [FixedBitSet; 2],
    count: u32,
}

impl WorkingSets {
    /// The pages that two of the last three such wakes had. So one collection of garbage does not count.
    pub(crate) fn likely(&self, wake: Wake) -> FixedBitSet {
        let [last, second, third] = &self.histories[wake as usize].stays;
        &(last & &(second | third)) | &(second & third)
    }

    /// The pages that any recent wake had. Those of a rare kind of work are among them, and not among the likely.
    pub(crate) fn possible(&self) -> FixedBitSet {
        &self.seen[0] | &self.seen[1]
    }

    /// Whether the next such wake should reach each page by itself.
    pub(crate) fn relearns(&self, wake: Wake) -> bool {
        self.histories[wake as usize].relearns()
    }

    /// A wake has ended with these pages, both those that it was given and those that it reached.
    pub(crate) fn record(&mut self, wake: Wake, pages: FixedBitSet) {
        self.count = (self.count + 1) % REMEMBERED_WAKES;
        if self.count == 0 {
            self.seen[1] = std::mem::take(&mut self.seen[0]);
        }
        self.seen[0].union_with(&pages);

        let history = &mut self.histories[wake as usize];
        if history.count == 0 {
            history.stays[0] = pages.clone();
        } else if history.relearns() {
            history.stays.iter_mut().for_each(|stay| *stay = &*stay & &pages);
        }
        history.stays.rotate_right(1);
        history.stays[0] = pages;
        history.count = history.count.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One wake that uses `used`. Gives the pages that it was given in advance.
    fn wake(sets: &mut WorkingSets, wake: Wake, used: &[usize]) -> Vec<usize> {
        let given: Vec<usize> = if sets.relearns(wake) { Vec::new() } else { sets.likely(wake).ones().collect() };
        sets.record(wake, given.iter().chain(used).copied().collect());
        given
    }

    #[test]
    fn a_page_is_expected_once_two_wakes_have_used_it() {
        let mut sets = WorkingSets::default();
        let uses: [&[usize]; 6] = [&[1], &[1, 2, 900], &[1], &[1, 2], &[1], &[1]];
        let given = uses.map(|used| wake(&mut sets, Wake::Work, used));
        assert_eq!(given, [&[][..], &[1], &[1], &[1], &[1, 2], &[1, 2]]);
    }

    #[test]
    fn the_pages_of_a_rare_wake_stay_possible_for_a_while() {
        let mut sets = WorkingSets::default();
        wake(&mut sets, Wake::Work, &[1]);
        wake(&mut sets, Wake::Work, &[1, 9]);
        for expected in [&[1, 9][..], &[1]] {
            (0..REMEMBERED_WAKES).for_each(|_| drop(wake(&mut sets, Wake::Upkeep, &[1])));
            assert_eq!(sets.possible().ones().collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn upkeep_is_not_given_the_pages_of_work() {
        let mut sets = WorkingSets::default();
        for round in 0..4 {
            let given = (wake(&mut sets, Wake::Work, &[1, 2, 3]), wake(&mut sets, Wake::Upkeep, &[1]));
            assert!(round == 0 || given == (vec![1, 2, 3], vec![1]), "{given:?}");
        }
    }

    #[test]
    fn a_page_that_is_no_longer_used_is_forgotten_and_the_rest_are_kept() {
        for seed in 0..50 {
            let (mut rng, mut sets) = (fastrand::Rng::with_seed(seed), WorkingSets::default());
            for _ in 0..rng.u32(1..40) {
                wake(&mut sets, Wake::Work, &[7, rng.usize(..20), rng.usize(..2000)]);
            }
            for _ in 0..RELEARN_EVERY + 1 {
                wake(&mut sets, Wake::Work, &[7]);
            }
            assert_eq!(sets.likely(Wake::Work).ones().collect::<Vec<_>>(), [7], "seed {seed}");
        }
    }
}
