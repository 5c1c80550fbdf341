//! Streams an operator's log as text that cannot drive a terminal, whichever client reads it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{StreamExt, future, stream};
use hibernal_base::inert;
use hibernal_installer::Caller;
use http::StatusCode;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::Client;
use tokio::sync::Semaphore;

use crate::access::authorize;
use crate::reply::{self, Failure, Response};
use crate::request::{Action, Query};
use crate::{LogLine, Operators};

const MAX_FOLLOWERS: usize = 64;
const LINES_PER_WRITE: usize = 64;

pub(crate) struct Logs {
    client: Client,
    followers: Arc<Semaphore>,
    /// How often a follower's right is checked again.
    recheck: Duration,
}

impl Logs {
    pub(crate) fn new(client: Client, recheck: Duration) -> Self {
        Self { client, followers: Arc::new(Semaphore::new(MAX_FOLLOWERS)), recheck }
    }

    pub(crate) fn stream(
        &self,
        operators: &dyn Operators,
        caller: Caller,
        action: Action,
        query: &Query,
    ) -> Result<Response, Failure> {
        let follow = query.get("follow")?.unwrap_or(false);
        let timestamps = query.get("timestamps")?.unwrap_or(false);
        let since = query.get("sinceSeconds")?.and_then(|age| SystemTime::now().checked_sub(Duration::from_secs(age)));
        let place = follow.then(|| self.followers.clone().try_acquire_owned()).transpose().map_err(|_| {
            let message =
                format!("{MAX_FOLLOWERS} logs are being followed, which is the limit; read without following");
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        let lines = operators
            .log(&action.namespace, &action.name, query.get("tailLines")?, follow)
            .ok_or_else(|| crate::request::no_instance(&action))?;

        let text = lines
            .filter(move |line| future::ready(since.is_none_or(|since| line.time >= since)))
            .ready_chunks(LINES_PER_WRITE)
            .map(move |lines| lines.iter().map(|line| render(line, timestamps)).collect::<String>())
            .map(|text| Some(Ok(Frame::data(Bytes::from(text)))))
            .chain(stream::iter([None]));
        let (client, recheck) = (self.client.clone(), self.recheck);
        // An error breaks the response off, which tells the reader that the log did not simply end.
        let withdrawn = stream::once(async move {
            let _place = place;
            loop {
                tokio::time::sleep(recheck).await;
                if let Err(failure) = authorize(&client, &caller, &action).await {
                    return Some(Err(io::Error::other(failure.message)));
                }
            }
        });
        let frames = stream::select(text, withdrawn).scan((), |_, frame| future::ready(frame));
        Ok(reply::with_type("text/plain; charset=utf-8", StreamBody::new(frames).boxed_unsync()))
    }
}

fn render(line: &LogLine, timestamps: bool) -> String {
    let text = inert(line.text.trim_end_matches(['\r', '\n']));
    match jiff::Timestamp::try_from(line.time) {
        Ok(time) if timestamps => format!("{time:.3} {text}\n"),
        _ => text + "\n",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_one_inert_line() {
        let line =
            LogLine { time: SystemTime::UNIX_EPOCH + Duration::from_millis(1500), text: "a\x1b[2J\nb\r\n".into() };
        assert_eq!(render(&line, false), "a\\u{1b}[2J\\nb\n");
        assert_eq!(render(&line, true), "1970-01-01T00:00:01.500Z a\\u{1b}[2J\\nb\n");
    }
}
