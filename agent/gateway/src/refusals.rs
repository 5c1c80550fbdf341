//! Whether the rights that an operator is refused keep it from working. There is no I/O here.

use std::time::Duration;

use tokio::time::Instant;

use crate::Identity;
use crate::right::Right;

/// An operator that asks so often, with no longer pause than this, cannot do without the right.
const RETRIES: u32 = 3;
const RETRY_WITHIN: Duration = Duration::from_secs(60);
/// Longer than the longest backoff of controller-runtime, which is 1,000 s.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(1200);
/// The least and the most time to the next review. A binding that was just made takes a moment to have effect.
const REVIEW_AFTER: (Duration, Duration) = (Duration::from_millis(300), Duration::from_secs(60));
const MAX_RIGHTS: usize = 16;

/// What RBAC means for an operator. The text names a right, and the rule that would give it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    /// Nothing is known to be refused.
    #[default]
    Allowed,
    /// It seems to do without this.
    Note(String),
    /// It keeps asking for this, or has been refused all that it asked for.
    Blocked(String),
}

/// What the API server says of a right that it has refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Review {
    Allowed,
    Refused,
    /// The cluster has no such API group, so no rule would help.
    Unserved,
    Unanswered,
}

struct Refusal {
    right: Right,
    /// Of the object that it was last wanted for.
    name: String,
    count: u32,
    first: Instant,
    last: Instant,
    review: Review,
    next_review: Instant,
}

#[derive(Default)]
pub(crate) struct Refusals {
    list: Vec<Refusal>,
    /// RBAC has let some request through.
    pub(crate) any_allowed: bool,
}

impl Refusals {
    pub(crate) fn add(&mut self, right: Right, name: String, now: Instant) {
        if let Some(known) = self.list.iter_mut().find(|known| known.right == right) {
            let goes_on = known.count >= RETRIES || now - known.last <= RETRY_WITHIN;
            (known.count, known.last, known.name) =
                (if goes_on { known.count.saturating_add(1) } else { 1 }, now, name);
        } else if self.list.len() < MAX_RIGHTS {
            let (review, next_review) = (Review::Unanswered, now + REVIEW_AFTER.0);
            self.list.push(Refusal { right, name, count: 1, first: now, last: now, review, next_review });
        }
    }

    /// When to ask about which right next, and for which object.
    pub(crate) fn next_review(&self) -> Option<(Instant, Right, String)> {
        let next = self.list.iter().min_by_key(|refusal| refusal.next_review)?;
        Some((next.next_review, next.right.clone(), next.name.clone()))
    }

    pub(crate) fn reviewed(&mut self, right: &Right, review: Review, now: Instant) {
        let any_allowed = self.any_allowed;
        self.list.retain_mut(|refusal| {
            if refusal.right != *right {
                return true;
            }
            refusal.next_review = now + ((now - refusal.first) / 4).clamp(REVIEW_AFTER.0, REVIEW_AFTER.1);
            refusal.review = if review == Review::Unanswered { refusal.review } else { review };
            review != Review::Allowed && (!any_allowed || now - refusal.last < FORGOTTEN_AFTER)
        });
        self.any_allowed |= review == Review::Allowed;
    }

    pub(crate) fn verdict(&self, identity: &Identity) -> Verdict {
        let blocks = |refusal: &&Refusal| {
            let is_needed = refusal.count >= RETRIES || !self.any_allowed;
            is_needed && refusal.review == Review::Refused && !refusal.right.is_dispensable()
        };
        match (self.list.iter().find(blocks), self.list.iter().find(|it| it.review != Review::Unanswered)) {
            (Some(refusal), _) => Verdict::Blocked(refusal.right.describe(identity)),
            (None, Some(Refusal { review: Review::Unserved, right, .. })) => Verdict::Note(format!(
                "it asks for {}.{}, which the cluster does not serve",
                right.resource, right.group
            )),
            (None, Some(refusal)) => Verdict::Note(refusal.right.describe(identity)),
            (None, None) => Verdict::Allowed,
        }
    }

    /// The right that was refused last.
    pub(crate) fn latest(&self, identity: &Identity) -> Option<String> {
        Some(self.list.iter().max_by_key(|refusal| refusal.last)?.right.describe(identity))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict after refusals at these seconds, and a review at `end`.
    fn verdict(resource: &str, any_allowed: bool, seconds: &[u64], (end, review): (u64, Review)) -> &'static str {
        let (start, mut refusals) = (Instant::now(), Refusals { any_allowed, ..Refusals::default() });
        let right = Right { verb: "create".into(), resource: resource.into(), group: "".into(), namespace: "".into() };
        seconds.iter().for_each(|at| refusals.add(right.clone(), String::new(), start + Duration::from_secs(*at)));
        refusals.reviewed(&right, review, start + Duration::from_secs(end));
        match refusals.verdict(&Identity { namespace: "a".into(), service_account: "b".into() }) {
            Verdict::Allowed => "allowed",
            Verdict::Note(_) => "note",
            Verdict::Blocked(_) => "blocked",
        }
    }

    #[test]
    fn only_a_right_that_is_needed_and_still_refused_blocks() {
        for (resource, any_allowed, seconds, review, expected) in [
            ("pods", true, &[0][..], (1, Review::Refused), "note"),
            ("pods", false, &[0], (1, Review::Refused), "blocked"),
            ("pods", false, &[0], (9000, Review::Refused), "blocked"),
            ("pods", true, &[0, 1, 3], (4, Review::Refused), "blocked"),
            ("pods", true, &[0, 1, 3, 1000], (1001, Review::Refused), "blocked"),
            ("pods", true, &[0, 300, 600], (601, Review::Refused), "note"),
            ("pods", true, &[0, 1, 3], (4, Review::Allowed), "allowed"),
            ("pods", true, &[0, 1, 3], (1300, Review::Refused), "allowed"),
            ("pods", false, &[0, 1, 3], (4, Review::Unserved), "note"),
            ("events", true, &[0, 1, 3], (4, Review::Refused), "note"),
        ] {
            assert_eq!(verdict(resource, any_allowed, seconds, review), expected, "{resource} {seconds:?} {review:?}");
        }
    }
}
