//! What an operator's status says, and what of that is news.

use hibernal_api::{Failure, READY, REFUSAL_NOTE, Reason, Termination, WasmOperatorStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

/// What an operator's status should say.
#[derive(Clone)]
pub enum Readiness {
    /// With a note on a right that it lacks, if any.
    Ready(Option<String>),
    /// Not Ready, and nothing is wrong.
    Waiting(Failure),
    Failed(Failure),
}

/// An operator's status, and what of it the API server has yet to hear.
pub struct Report {
    pub status: WasmOperatorStatus,
    pub warning: bool,
    /// The status has changed since a writer last took it.
    pub unsent: bool,
    /// The condition has news that no Event has told.
    pub eventful: bool,
    /// The operator is in the queue or with a writer.
    pub queued: bool,
}

impl Report {
    /// `status` holds this node's claim.
    pub fn new(status: WasmOperatorStatus) -> Self {
        Self { status, warning: false, unsent: false, eventful: false, queued: false }
    }

    /// The condition's message, and the restarts.
    pub fn summary(&self) -> (String, u32) {
        (self.status.ready().map(|ready| ready.message.clone()).unwrap_or_default(), self.status.restarts)
    }

    /// Notes the module that is being started, for the next report.
    pub fn started(&mut self, digest: String) {
        self.unsent |= self.status.module_digest.as_ref() != Some(&digest);
        self.status.module_digest = Some(digest);
    }

    /// Notes which reload the next report is about.
    pub fn reloaded(&mut self, at: &Option<String>) {
        // A patch of the status cannot remove a field.
        if at.is_some() && self.status.reloaded_at != *at {
            (self.status.reloaded_at, self.unsent) = (at.clone(), true);
        }
    }

    /// Notes an end that nobody asked for, for the next report.
    pub fn ended(&mut self, failure: &Failure) {
        self.status.restarts = self.status.restarts.saturating_add(1);
        self.status.last_termination =
            Some(Termination { reason: failure.reason.to_string(), message: failure.message.clone() });
        self.unsent = true;
    }

    /// Returns the new condition, if it says something new.
    pub fn set(&mut self, generation: Option<i64>, readiness: Readiness) -> Option<&Condition> {
        self.warning = matches!(readiness, Readiness::Failed(_));
        let (status, Failure { reason, message }) = match readiness {
            Readiness::Ready(note) => {
                let note = note.map(|note| format!("{REFUSAL_NOTE}{note}")).unwrap_or_default();
                ("True", Failure::new(Reason::Running, format!("the operator is running{note}")))
            }
            Readiness::Waiting(cause) | Readiness::Failed(cause) => ("False", cause),
        };
        let old = self.status.ready();
        let since = old.filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
        let new = Condition {
            type_: READY.into(),
            status: status.into(),
            reason: reason.to_string(),
            message,
            observed_generation: generation,
            last_transition_time: since.unwrap_or_else(|| Time(jiff::Timestamp::now())),
        };
        let news = old.is_none_or(|old| (&old.reason, &old.message) != (&new.reason, &new.message));
        self.unsent |= old != Some(&new);
        self.eventful |= news;
        self.status.conditions = vec![new];
        self.status.ready().filter(|_| news)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_says_the_same_is_not_written_again() {
        let mut first = Report::new(WasmOperatorStatus::default());
        assert!(first.set(Some(1), Readiness::Ready(None)).is_some());
        assert!(first.unsent && first.eventful);

        let mut after_restart = Report::new(first.status);
        after_restart.set(Some(1), Readiness::Ready(None));
        assert!(!after_restart.unsent && !after_restart.eventful);

        after_restart.set(Some(2), Readiness::Ready(None));
        assert!(after_restart.unsent && !after_restart.eventful);
    }
}
