//! Answers a scrape of a sleeping guest's metrics with its last reply, while none of its own code has run.

use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, stream};
use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Frame, Incoming};
use parking_lot::Mutex;

/// Past this age a reply is fetched again, for the metrics that follow the clock or libraries' upkeep.
const MAX_AGE: Duration = Duration::from_secs(300);
const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_REPLIES: usize = 4;

pub type Reply = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

/// Whether a connection that begins with these bytes is a scrape.
pub fn begins(bytes: &[u8]) -> bool {
    bytes.strip_prefix(b"GET /metrics").and_then(<[u8]>::first).is_some_and(|next| b" ?/".contains(next))
}

/// What makes two scrapes the same.
#[derive(PartialEq)]
pub struct Key(u16, Uri, [Option<HeaderValue>; 2]);

impl Key {
    pub fn of<B>(port: u16, request: &Request<B>) -> Self {
        Self(
            port,
            request.uri().clone(),
            [header::ACCEPT, header::AUTHORIZATION].map(|name| request.headers().get(name).cloned()),
        )
    }
}

/// When a reply was asked for, and when it was complete.
pub type Span = (Instant, Instant);

/// The latest replies of one operator.
#[derive(Default)]
pub struct Scrapes(Mutex<Vec<(Key, Span, Response<Bytes>)>>);

impl Scrapes {
    /// The last reply to such a scrape, if it is young and the guest `is_unchanged` since.
    pub fn recall(&self, key: &Key, now: Instant, is_unchanged: impl Fn(Span) -> bool) -> Option<Reply> {
        let kept = self.0.lock();
        let (_, span, reply) = kept.iter().find(|(other, ..)| other == key)?;
        (now - span.1 < MAX_AGE && is_unchanged(*span)).then(|| reply.clone().map(|bytes| body(bytes, stream::empty())))
    }

    fn keep(&self, key: Key, span: Span, reply: Response<Bytes>) {
        let mut kept = self.0.lock();
        kept.retain(|(other, ..)| *other != key);
        kept.insert(0, (key, span, reply));
        kept.truncate(MAX_REPLIES);
    }

    /// Passes the guest's reply on, and keeps it if it is good and small.
    pub async fn pass(&self, key: Key, reply: Response<Incoming>, span: impl FnOnce() -> Span) -> hyper::Result<Reply> {
        let ((parts, mut rest), mut start) = (reply.into_parts(), BytesMut::new());
        while let Some(frame) = rest.frame().await {
            start.extend_from_slice(&frame?.into_data().unwrap_or_default());
            if start.len() > MAX_REPLY_BYTES {
                return Ok(Response::from_parts(parts, body(start.freeze(), BodyStream::new(rest))));
            }
        }
        // Copies, so that no read buffer stays alive with them.
        let mut reply = Response::new(Bytes::copy_from_slice(&start));
        *reply.status_mut() = parts.status;
        let headers =
            parts.headers.iter().filter(|(name, _)| ![header::DATE, header::TRANSFER_ENCODING].contains(name));
        reply
            .headers_mut()
            .extend(headers.filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?))));
        if parts.status == StatusCode::OK {
            self.keep(key, span(), reply.clone());
        }
        Ok(reply.map(|bytes| body(bytes, stream::empty())))
    }
}

fn body(
    start: Bytes,
    rest: impl stream::Stream<Item = hyper::Result<Frame<Bytes>>> + Send + 'static,
) -> UnsyncBoxBody<Bytes, hyper::Error> {
    StreamBody::new(stream::iter([Ok(Frame::data(start))]).chain(rest)).boxed_unsync()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_get_of_metrics_is_a_scrape() {
        assert!(begins(b"GET /metrics HTTP/1.1") && begins(b"GET /metrics?name[]=up HTTP/1.1"));
        assert!(!begins(b"GET /metricsx HTTP/1.1") && !begins(b"POST /metrics HTTP/1.1") && !begins(b"\x16\x03\x01"));
    }

    #[test]
    fn a_reply_is_repeated_only_to_the_same_caller_while_it_is_young_and_true() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let key = |token| Key::of(80, &Request::get("/metrics").header(header::AUTHORIZATION, token).body(()).unwrap());
        let scrapes = Scrapes::default();
        scrapes.keep(key("a"), (at(1), at(2)), Response::new(Bytes::new()));
        let recalls = |token, second, unchanged| scrapes.recall(&key(token), at(second), |_| unchanged).is_some();
        assert!(recalls("a", 30, true));
        assert!(!recalls("b", 30, true) && !recalls("a", 30, false) && !recalls("a", 400, true));
    }
}
