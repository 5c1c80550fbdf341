//! Whether new programs have started, and keep working.

use std::time::Duration;

use hibernal_bundle::Manifest;
use kube::Client;
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::health::Health;
use crate::server::Server;

/// How long a program must stay Ready. One that fails while it starts up is Ready for a moment.
const STEADY: Duration = Duration::from_secs(5);
/// The same for an operator that has been refused a right. If it needs that, it asks again within this time.
const STEADY_IN_DOUBT: Duration = Duration::from_secs(20);
/// How long a program may keep failing. A new Role takes a moment to have effect, and a restart may cure it.
const GRACE: Duration = Duration::from_secs(15);

/// Waits until each operator and workload has stayed Ready at its present generation. Gives up early on one that keeps
/// failing.
pub async fn wait_ready(client: &Client, programs: &[&Manifest], limit: Duration) -> Result<(), Error> {
    let (start, mut server) = (Instant::now(), Server::new(client.clone()));
    let mut trials = vec![Trial::default(); programs.len()];
    loop {
        let (mut all_steady, round) = (true, Instant::now());
        for (program, trial) in programs.iter().zip(&mut trials) {
            let health = Health::of(program, server.get(program).await?.as_ref());
            let steady = trial.observe(&health, start.elapsed(), limit);
            all_steady &= steady.map_err(|cause| Error::NotReady { object: program.to_string(), cause })?;
        }
        if all_steady {
            return Ok(());
        }
        sleep(pause_after(round.elapsed())).await;
    }
}

/// On a slow board, asking takes the CPU from the very programs that are awaited. So it gets a tenth of the time.
fn pause_after(round: Duration) -> Duration {
    (9 * round).clamp(Duration::from_millis(400), Duration::from_secs(10))
}

/// What has been seen of one program. Times count from the start of the wait.
#[derive(Clone, Default)]
pub(crate) struct Trial {
    /// Since when it has been Ready, and with how many restarts.
    ready: Option<(Duration, u32)>,
    first_failure: Option<Duration>,
}

impl Trial {
    /// Whether the program is steady now, or why it never will be.
    pub(crate) fn observe(&mut self, health: &Health, now: Duration, limit: Duration) -> Result<bool, String> {
        let failure = match (health, self.ready.take()) {
            (Health::Settled, _) => return Ok(true),
            (Health::Ready { restarts, .. }, Some((_, before))) if *restarts > before => "it keeps restarting",
            (Health::Ready { restarts, doubtful }, ready) => {
                let since = ready.map_or(now, |(since, _)| since);
                self.ready = Some((since, *restarts));
                return Ok(now - since >= if *doubtful { STEADY_IN_DOUBT } else { STEADY });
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

    #[test]
    fn a_slow_server_is_asked_less_often() {
        let pause = |millis| pause_after(Duration::from_millis(millis)).as_millis();
        assert_eq!([pause(5), pause(500), pause(60_000)], [400, 4500, 10_000]);
    }

    /// The second at which a wait of 100 s ends, and how, if the operator's health at each second is `health`.
    fn verdict(health: impl Fn(u32) -> Health) -> (u32, Result<bool, String>) {
        let mut trial = Trial::default();
        let mut observe =
            |at: u32| trial.observe(&health(at), Duration::from_secs(at.into()), Duration::from_secs(100));
        (0..).map(|at| (at, observe(at))).find(|(_, seen)| *seen != Ok(false)).unwrap()
    }

    fn ready(restarts: u32) -> Health {
        Health::Ready { restarts, doubtful: false }
    }

    fn failing() -> Health {
        Health::Failing("Exited".into())
    }

    #[test]
    fn a_slow_compilation_has_until_the_timeout() {
        let compiling = || Health::UnderWay("Compiling".into());
        assert_eq!(verdict(|at| if at < 90 { compiling() } else { ready(0) }), (95, Ok(true)));
        assert_eq!(verdict(|_| compiling()), (100, Err("after 100 s, Compiling".into())));
    }

    #[test]
    fn an_operator_that_was_refused_a_right_has_time_to_ask_again() {
        let doubtful = || Health::Ready { restarts: 0, doubtful: true };
        assert_eq!(verdict(|_| doubtful()), (20, Ok(true)));
        assert_eq!(verdict(|at| if at < 10 { doubtful() } else { failing() }), (25, Err("Exited".into())));
    }

    #[test]
    fn one_restart_is_forgiven() {
        assert_eq!(verdict(|at| if at < 3 { failing() } else { ready(1) }), (8, Ok(true)));
    }

    #[test]
    fn a_crash_loop_fails_early_even_if_it_is_only_ever_seen_ready() {
        assert_eq!(verdict(|_| failing()), (15, Err("Exited".into())));
        let flapping = |at| if at % 4 == 0 { failing() } else { ready(at / 4) };
        assert_eq!(verdict(flapping), (16, Err("Exited".into())));
        assert_eq!(verdict(|at| ready(at / 2)), (18, Err("it keeps restarting".into())));
    }
}
