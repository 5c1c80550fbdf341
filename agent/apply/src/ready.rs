//! Whether new operators have started, and keep running.

use std::time::Duration;

use hibernal_api::{Reason, RequestError, WasmOperator};
use kube::{Api, Client};
use tokio::time::{Instant, sleep};

use crate::Error;

/// How long an operator must stay Ready. One that fails while it starts up is Ready for a moment.
const STEADY: Duration = Duration::from_secs(5);
/// How long an operator may keep failing. A new Role takes a moment to have effect, and a restart may cure it.
const GRACE: Duration = Duration::from_secs(15);
/// The reasons of an operator that is on its way, which only the timeout ends.
const UNDER_WAY: [Reason; 4] = [Reason::Starting, Reason::Compiling, Reason::NotReady, Reason::NodeBusy];

/// Waits until each operator, given as namespace and name, has stayed Ready at its present generation.
/// Gives up early on one that keeps failing.
pub async fn wait_ready(client: &Client, operators: &[(String, String)], limit: Duration) -> Result<(), Error> {
    let start = Instant::now();
    let mut trials = vec![Trial::default(); operators.len()];
    loop {
        let mut all_steady = true;
        for ((namespace, name), trial) in operators.iter().zip(&mut trials) {
            let read = Api::<WasmOperator>::namespaced(client.clone(), namespace).get_opt(name).await;
            let operator = read.map_err(RequestError::to(format!("read WasmOperator {namespace}/{name}")))?;
            let steady = trial.observe(&Health::of(operator.as_ref()), start.elapsed(), limit);
            all_steady &= steady.map_err(|cause| Error::NotReady { operator: format!("{namespace}/{name}"), cause })?;
        }
        if all_steady {
            return Ok(());
        }
        sleep(Duration::from_millis(400 + 20 * operators.len() as u64)).await;
    }
}

#[derive(Debug)]
enum Health {
    Suspended,
    Ready { restarts: u32 },
    UnderWay(String),
    Failing(String),
}

impl Health {
    fn of(operator: Option<&WasmOperator>) -> Self {
        let Some(operator) = operator else { return Self::Failing("it has been deleted".into()) };
        if operator.spec.suspend {
            return Self::Suspended;
        }
        let status = operator.status.as_ref().and_then(|status| Some((status.ready()?, status.restarts)));
        let Some((ready, restarts)) =
            status.filter(|(ready, _)| ready.observed_generation == operator.metadata.generation)
        else {
            return Self::UnderWay("no node has reported on it".into());
        };
        let cause = format!("{}: {}", ready.reason, ready.message);
        match ready.status.as_str() {
            "True" => Self::Ready { restarts },
            _ if UNDER_WAY.iter().any(|reason| reason.is(&ready.reason)) => Self::UnderWay(cause),
            _ => Self::Failing(cause),
        }
    }
}

/// What has been seen of one operator. Times count from the start of the wait.
#[derive(Clone, Default)]
struct Trial {
    /// Since when it has been Ready, and with how many restarts.
    ready: Option<(Duration, u32)>,
    first_failure: Option<Duration>,
}

impl Trial {
    /// Whether the operator is steady now, or why it never will be.
    fn observe(&mut self, health: &Health, now: Duration, limit: Duration) -> Result<bool, String> {
        let failure = match (health, self.ready.take()) {
            (Health::Suspended, _) => return Ok(true),
            (Health::Ready { restarts }, Some((_, before))) if *restarts > before => "it keeps restarting",
            (Health::Ready { restarts }, ready) => {
                let since = ready.map_or(now, |(since, _)| since);
                self.ready = Some((since, *restarts));
                return Ok(now - since >= STEADY);
            }
            (Health::UnderWay(cause), _) if now >= limit => {
                return Err(format!("after {} s, {cause}", limit.as_secs()));
            }
            (Health::UnderWay(_), _) => return Ok(false),
            (Health::Failing(cause), _) => cause,
        };
        let failing_for = now - *self.first_failure.get_or_insert(now);
        if failing_for >= GRACE || now >= limit { Err(failure.to_owned()) } else { Ok(false) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a wait of 100 s ends, and how, if the operator's health at each second is `health`.
    fn verdict(health: impl Fn(u32) -> Health) -> (u32, Result<bool, String>) {
        let mut trial = Trial::default();
        let mut observe =
            |at: u32| trial.observe(&health(at), Duration::from_secs(at.into()), Duration::from_secs(100));
        (0..).map(|at| (at, observe(at))).find(|(_, seen)| *seen != Ok(false)).unwrap()
    }

    fn failing() -> Health {
        Health::Failing("Exited".into())
    }

    #[test]
    fn a_slow_compilation_has_until_the_timeout() {
        let compiling = || Health::UnderWay("Compiling".into());
        assert_eq!(verdict(|at| if at < 90 { compiling() } else { Health::Ready { restarts: 0 } }), (95, Ok(true)));
        assert_eq!(verdict(|_| compiling()), (100, Err("after 100 s, Compiling".into())));
    }

    #[test]
    fn one_restart_is_forgiven() {
        assert_eq!(verdict(|at| if at < 3 { failing() } else { Health::Ready { restarts: 1 } }), (8, Ok(true)));
    }

    #[test]
    fn a_crash_loop_fails_early_even_if_it_is_only_ever_seen_ready() {
        assert_eq!(verdict(|_| failing()), (15, Err("Exited".into())));
        let flapping = |at| if at % 4 == 0 { failing() } else { Health::Ready { restarts: at / 4 } };
        assert_eq!(verdict(flapping), (16, Err("Exited".into())));
        assert_eq!(verdict(|at| Health::Ready { restarts: at / 2 }), (18, Err("it keeps restarting".into())));
    }
}
