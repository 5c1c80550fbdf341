//! Noticing that the datastore has gone back in time, by its resource versions. Pure.

/// The highest versions that this node knows of.
#[derive(Clone, Copy, Default)]
pub(crate) struct Versions {
    /// From lists of the Leases.
    listed: u64,
    /// From any watch. An aggregated API counts by itself, so these are believed only after an outage.
    heard: u64,
    after_outage: bool,
}

impl Versions {
    pub(crate) fn heard(&mut self, version: &str) {
        self.heard = self.heard.max(version.parse().unwrap_or(0));
    }

    pub(crate) fn outage(&mut self) {
        self.after_outage = true;
    }

    pub(crate) fn are_ahead_of(self, version: u64) -> bool {
        version < self.listed || (self.after_outage && version < self.heard)
    }

    /// Takes in the version of a list of the Leases. Returns whether it is older than what was known `before` the list
    /// was asked for.
    pub(crate) fn went_back(&mut self, before: Self, version: u64) -> bool {
        let went_back = before.are_ahead_of(version);
        self.listed = version;
        self.after_outage &= !before.after_outage;
        if went_back {
            self.heard = 0;
        }
        went_back
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_version_is_noticed_once_and_a_watchs_counts_only_after_an_outage() {
        let mut versions = Versions::default();
        assert_eq!(
            [5, 9, 9, 7, 7].map(|listed| versions.went_back(versions, listed)),
            [false, false, false, true, false]
        );
        versions.heard("200");
        assert!(!versions.went_back(versions, 8));
        for expected in [true, false] {
            versions.outage();
            assert_eq!(versions.went_back(versions, 9), expected);
        }
    }

    #[test]
    fn what_is_heard_while_the_list_is_on_its_way_does_not_count() {
        let mut versions = Versions::default();
        versions.outage();
        let before = versions;
        versions.heard("200");
        assert!(!versions.went_back(before, 100));
    }
}
