//! Waiting for a condition.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

/// How long the harness waits for something that should happen soon. Generous, for loaded machines.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Repeats `attempt` until it succeeds, for at most [`PATIENCE`]. A failure names `what` and the last error.
pub async fn eventually<T>(what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, what, attempt).await
}

/// [`eventually`], with a limit of your own.
pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(5);
    let mut last_error = anyhow!("no attempt finished");
    while Instant::now() < deadline {
        match tokio::time::timeout_at(deadline.into(), attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last_error = error,
            Err(_) => break,
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
    Err(last_error.context(format!("waited {limit:?} for {what}")))
}
