//! The servers that have asked, with `Retry-After`, to be left alone.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use url::{Origin, Url};

/// A mistake of the server's must not keep a device away for good.
const LONGEST: Duration = Duration::from_secs(6 * 3600);

#[derive(Default)]
pub(crate) struct Holds(Mutex<HashMap<Origin, Instant>>);

impl Holds {
    /// Notes the answer's wish, and gives whether it had one.
    pub(crate) fn note(&self, url: &Url, status: StatusCode, headers: &HeaderMap) -> bool {
        let is_busy = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let Some(pause) = requested(headers).filter(|_| is_busy) else { return false };
        let (mut holds, now) = (self.0.lock(), Instant::now());
        holds.retain(|_, until| *until > now);
        holds.insert(url.origin(), now + pause.min(LONGEST));
        true
    }

    /// How long it still wants no request.
    pub(crate) fn left(&self, url: &Url) -> Duration {
        self.0.lock().get(&url.origin()).map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }
}

/// A date counts from the server's own, because a device's clock may be wrong.
fn requested(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text(RETRY_AFTER)?.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| {
        Some(date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_is_left_alone_for_as_long_as_it_asks() {
        let [own, other] = ["https://a.test/x", "https://b.test/x"].map(|url| url.parse::<Url>().unwrap());
        for (wish, seconds) in
            [("7", 7), ("Thu, 01 Jan 2015 00:02:00 GMT", 120), ("99999999999", 6 * 3600), ("soon", 0)]
        {
            let headers = [(RETRY_AFTER, wish), (DATE, "Thu, 01 Jan 2015 00:00:00 GMT")];
            let (holds, headers) = (Holds::default(), headers.map(|(name, value)| (name, value.parse().unwrap())));
            holds.note(&own, StatusCode::TOO_MANY_REQUESTS, &HeaderMap::from_iter(headers));
            assert_eq!([&own, &other].map(|url| holds.left(url).as_secs()), [seconds, 0], "{wish}");
        }
    }
}
