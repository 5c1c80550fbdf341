//! A Lease that the guest holds, and its deadlines.

use std::time::Duration;

use http::Method;
use serde_json::Value;
use tokio::time::Instant;

use super::version;
use crate::request::Head;

/// How long past its Lease's duration a guest may be awake and not renew it. It may be computing.
const LONGEST_STALL: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct Held {
    pub(super) path: String,
    pub(super) holder: String,
    /// The guest's own request, whose headers say whom it acts as.
    head: Head,
    duration: Duration,
    /// When the last write that succeeded was sent. Other candidates count from a later moment.
    pub(super) renewed: Instant,
    /// When the guest's election last asked for it.
    pub(super) attempted: Instant,
    pub(super) version: String,
    /// The newest version that the guest has seen.
    pub(super) shown_version: String,
}

impl Held {
    /// `None` if `lease`, which the guest wrote at `sent`, has no holder.
    pub(super) fn new(path: String, head: &Head, lease: &Value, sent: Instant) -> Option<Self> {
        let seconds = lease["spec"]["leaseDurationSeconds"].as_u64().filter(|seconds| *seconds > 0)?;
        Some(Self {
            path,
            holder: lease["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty())?.into(),
            head: head.clone(),
            duration: Duration::from_secs(seconds.min(i32::MAX as u64)),
            renewed: sent,
            attempted: sent,
            version: version::of(lease),
            shown_version: version::of(lease),
        })
    }

    pub(super) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub(super) fn request(&self, method: Method) -> Head {
        Head { method, target: self.path.clone(), ..self.head.clone() }
    }

    pub(super) fn renew_at(&self) -> Instant {
        self.renewed + self.duration / 2
    }

    /// The tenth that is left is for requests on their way, and for clocks that differ in speed.
    pub(super) fn has_lapsed(&self, now: Instant) -> bool {
        now >= self.renewed + self.duration * 9 / 10
    }

    pub(super) fn is_abandoned(&self, now: Instant) -> bool {
        now > self.attempted + self.duration && !self.has_lapsed(now)
    }

    /// A guest that is held back for a lapse has had no chance to renew.
    pub(super) fn is_stalled(&self, now: Instant, awake_since: Option<Instant>) -> bool {
        let silent_since = awake_since.map(|awake_since| awake_since.max(self.attempted));
        silent_since.is_some_and(|since| now > since + self.duration + LONGEST_STALL) && !self.has_lapsed(now)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn held(holder: &str, sent: Instant) -> Option<Held> {
        let head = Head { method: Method::PUT, target: "/".into(), headers: [].into(), is_election: true };
        Held::new(
            "/leases/a".into(),
            &head,
            &json!({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 20}}),
            sent,
        )
    }

    #[test]
    fn a_lease_is_renewed_halfway_and_lapses_before_anyone_else_can_take_it() {
        let start = Instant::now();
        let (lease, at) = (held("me", start).unwrap(), |seconds| start + Duration::from_secs(seconds));
        assert_eq!(lease.renew_at(), at(10));
        assert!(!lease.has_lapsed(at(17)) && lease.has_lapsed(at(18)));
        assert!(held("", start).is_none());
    }

    #[test]
    fn only_a_guest_that_could_have_renewed_is_taken_to_have_stopped() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let kept = Held { renewed: at(995), ..held("me", start).unwrap() };
        assert!(kept.is_abandoned(at(1000)) && kept.is_stalled(at(1000), Some(at(0))));
        assert!(!kept.is_stalled(at(1000), None) && !kept.is_stalled(at(1000), Some(at(900))));
        assert!(!kept.is_abandoned(at(2000)) && !kept.is_stalled(at(2000), Some(at(0))), "it has lapsed");
    }
}
