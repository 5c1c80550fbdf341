//! Which failures to open a watch are waited out, and for how long each time.

use std::time::Duration;

use hibernal_base::Backoff;
use http::header;
use tokio::time::Instant;

use crate::session::Answer;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// A starting API server listens before it has loaded its roles and resources, and refuses what it will soon allow.
/// So for this long after an outage a refusal is not final. No event flows meanwhile.
const SETTLING: Duration = Duration::from_secs(30);

pub(super) struct Retry {
    backoff: Backoff,
    last_outage: Option<Instant>,
}

impl Default for Retry {
    fn default() -> Self {
        Self { backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), last_outage: None }
    }
}

impl Retry {
    /// The pause before the next attempt, or `None` if this answer stands.
    pub(super) fn after_answer(&mut self, answer: &Answer) -> Option<Duration> {
        let (code, asked) = match answer {
            Ok(response) => (response.status(), response.headers().get(header::RETRY_AFTER)),
            Err(status) => (status.code, None),
        };
        let seconds = asked.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
        Some(self.after_code(code.as_u16())? + Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
    }

    /// Likewise for the code of an answer or of an ERROR event.
    pub(super) fn after_code(&mut self, code: u16) -> Option<Duration> {
        match code {
            429 | 502 | 503 => self.last_outage = Some(Instant::now()),
            401 | 403 | 404 | 500 if self.last_outage.is_some_and(|outage| outage.elapsed() < SETTLING) => {}
            _ => return None,
        }
        Some(self.pause())
    }

    /// Pauses double, with jitter so that a thousand watches do not return in step.
    pub(super) fn pause(&mut self) -> Duration {
        self.backoff.pause().mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_doubted_only_just_after_an_outage() {
        let mut retry = Retry::default();
        assert_eq!(retry.after_code(403), None);
        assert!(retry.after_code(503).is_some());
        tokio::time::advance(SETTLING / 2).await;
        assert!(retry.after_code(403).is_some());
        assert_eq!([200, 410, 504].map(|code| retry.after_code(code)), [None; 3]);
        tokio::time::advance(SETTLING / 2).await;
        assert_eq!(retry.after_code(403), None);
    }

    #[test]
    fn pauses_grow_to_a_limit() {
        let mut retry = Retry::default();
        let pauses: Vec<_> = (0..100).map(|_| retry.pause()).collect();
        assert!(pauses[0] <= FIRST_PAUSE && pauses[..7].is_sorted(), "{pauses:?}");
        assert!(pauses[7..].iter().all(|pause| (LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(pause)), "{pauses:?}");
    }
}
