//! For how much longer this node's operators may run and write. Pure but for [`now`].

use std::time::Duration;

/// The time since boot. It counts suspended time, which [`std::time::Instant`] does not, and no one can set it.
pub fn now() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Duration::new(time.tv_sec.unsigned_abs(), time.tv_nsec as u32)
}

/// An unbroken time in which this node may run operators. One that has ended never resumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenure(pub u64);

/// The deadlines of the present tenure.
#[derive(Debug)]
pub(crate) struct Permit {
    tenure: Tenure,
    writes_until: Duration,
    /// A lone node has none.
    runs_until: Option<Duration>,
}

impl Default for Permit {
    fn default() -> Self {
        Self { tenure: Tenure(0), writes_until: Duration::ZERO, runs_until: Some(Duration::ZERO) }
    }
}

impl Permit {
    pub(crate) fn tenure(&self, now: Duration) -> Option<Tenure> {
        self.runs_until.is_none_or(|end| now < end).then_some(self.tenure)
    }

    pub(crate) fn may_write(&self, now: Duration) -> bool {
        now < self.writes_until
    }

    pub(crate) fn runs_until(&self) -> Option<Duration> {
        self.runs_until
    }

    /// Allows writes up to `until`, and begins a new tenure if the last has ended.
    pub(crate) fn extend(&mut self, now: Duration, until: Duration, alone: bool) -> Tenure {
        if self.tenure(now).is_none() {
            self.tenure.0 += 1;
        }
        (self.writes_until, self.runs_until) = (until, (!alone).then_some(until));
        self.tenure
    }

    /// Gives a node that was alone until `end` to renew its Lease for the first time.
    pub(crate) fn accompany(&mut self, end: Duration) {
        self.runs_until.get_or_insert(end);
    }

    pub(crate) fn revoke(&mut self) {
        *self = Self { tenure: self.tenure, ..Self::default() };
    }
}
