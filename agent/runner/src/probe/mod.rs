//! A guest's readiness probe. Its driver runs it, so that it never meets a guest that is asleep or about to be.

mod check;
mod verdict;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

pub use check::Check;
use futures::FutureExt;
use hibernal_api::{Failure, Reason};
use hibernal_net::Entrance;
use hibernal_scheduler::{Plan, Time};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use verdict::Verdict;

use crate::signal::Signal;

pub struct Prober {
    check: Arc<Check>,
    entrance: Entrance,
    runtime: Handle,
    verdict: Verdict,
    /// The outcome of the check that is under way.
    pending: Option<oneshot::Receiver<Result<(), String>>>,
}

impl Prober {
    pub fn new(check: Check, entrance: Entrance, runtime: Handle, now: Time) -> Self {
        Self { verdict: Verdict::new(&check.probe, now), check: Arc::new(check), entrance, runtime, pending: None }
    }

    /// Why the guest is not Ready.
    pub fn objection(&self) -> Option<Failure> {
        self.verdict
            .objection
            .as_ref()
            .map(|cause| Failure::new(Reason::NotReady, format!("its readiness probe {cause}")))
    }

    /// Takes in a resident guest's last check, starts the next if it is due, and holds `plan`'s swap-out back for it.
    /// Gives the moment at which to call again, unless `signal` is nudged first.
    pub fn tend(&mut self, now: Time, last_work: Time, plan: &mut Plan, signal: &Arc<Signal>) -> Option<Time> {
        if let Some(outcome) = self.pending.as_mut().and_then(|pending| pending.try_recv().ok()) {
            self.verdict.record(now, outcome);
            self.pending = None;
        }
        plan.swap_out = plan.swap_out.map(|at| at.max(self.verdict.stay_until));
        let is_leaving = plan.swap_out.is_some_and(|at| at <= now);
        if self.pending.is_none() && self.verdict.begin(now, is_leaving.then_some(last_work)) {
            let (tell, pending) = oneshot::channel();
            let (check, entrance, signal) = (self.check.clone(), self.entrance.clone(), signal.clone());
            self.runtime.spawn(async move {
                let outcome = AssertUnwindSafe(check.run(&entrance)).catch_unwind().await;
                let _ = tell.send(outcome.unwrap_or_else(|_| Err("could not be made".into())));
                signal.nudge();
            });
            self.pending = Some(pending);
        }
        plan.swap_out = plan.swap_out.filter(|_| self.pending.is_none());
        self.pending.is_none().then_some(self.verdict.next_check)
    }
}
