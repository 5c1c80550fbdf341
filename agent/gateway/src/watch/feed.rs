//! Joins successive upstream watches into one stream in which no event is lost or repeated.

use std::{mem, pin::Pin, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{Response, StatusCode};
use tokio::time::{Instant, Sleep, sleep};

use super::{
    event::{Encoding, Event},
    frames::{Framer, Piece},
    position::Position,
    query::Query,
    retry::Retry,
};
use crate::{
    Activity,
    pool::Download,
    request::Head,
    session::{Answer, Session},
    status::Status,
    upload::Upload,
};

/// How long a leg may outlast the timeout that the server was given before the gateway ends it.
const GRACE: Duration = Duration::from_secs(2);
/// A leg that lasted this long was healthy, and the next follows at once.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);

pub(super) enum Item {
    /// Bytes that the guest must get now.
    Event(Bytes),
    /// A bookmark that the guest asked for, and that can wait.
    Bookmark(Bytes),
    End,
    /// The stream broke when the guest had part of an event.
    Cut,
}

pub(super) struct Feed<'a> {
    session: &'a Session,
    query: Query,
    encoding: Option<Encoding>,
    position: Position,
    retry: Retry,
    state: State<'a>,
}

enum State<'a> {
    Opening(BoxFuture<'a, Answer>),
    Open(UpstreamWatch),
    Ended,
}

/// Opens a watch as the guest asked for it.
///
/// A renewal waits out an outage, up to the guest's timeout: told of it, the guest would wake up to retry.
pub(super) async fn first_leg(session: &Session, query: &Query) -> Answer {
    let mut retry = Retry::default();
    let mut bookmarks = true;
    loop {
        let answer = open(session, query.first_leg(session.timing(), bookmarks)).await;
        let is_opaque = |response: &Response<_>| response.status().is_success() && Encoding::of(response).is_none();
        if bookmarks && !query.wants_bookmarks && answer.as_ref().is_ok_and(is_opaque) {
            // Bookmarks could not be taken out of this stream again.
            bookmarks = false;
            continue;
        }
        let is_renewal = query.activity() == Activity::Upkeep;
        let Some(pause) = retry.after_answer(&answer).filter(|_| is_renewal) else { return answer };
        if query.deadline.is_some_and(|deadline| Instant::now() + pause >= deadline) {
            return answer;
        }
        drop(answer);
        sleep(pause).await;
    }
}

fn open(session: &Session, head: Head) -> BoxFuture<'_, Answer> {
    async move { session.send(&head, &mut Upload::default()).await }.boxed()
}

impl<'a> Feed<'a> {
    pub(super) fn new(session: &'a Session, query: Query, first: Response<Download>) -> Self {
        let encoding = Encoding::of(&first);
        let position = if encoding.is_some() { query.start.clone() } else { Position::Unknown };
        let state = State::Open(UpstreamWatch::new(session, first.into_body(), encoding));
        Self { session, query, encoding, position, retry: Retry::default(), state }
    }

    pub(super) fn query(&self) -> &Query {
        &self.query
    }

    /// The watch cannot end properly while the guest has only part of an event.
    pub(super) fn is_within_event(&self) -> bool {
        matches!(&self.state, State::Open(leg) if leg.framer.is_within_event())
    }

    pub(super) fn outlast_deadline(&mut self) {
        self.query.deadline = None;
    }

    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> Item {
        loop {
            let item = match &mut self.state {
                State::Opening(opening) => {
                    let answer = opening.await;
                    self.on_answer(answer);
                    None
                }
                State::Open(leg) => match leg.next().await {
                    Some(Piece::Frame(frame)) => self.on_frame(frame),
                    Some(Piece::Opaque(bytes)) => {
                        self.position.advance(&Event::Unreadable);
                        Some(Item::Event(bytes))
                    }
                    None if leg.framer.is_within_event() => Some(Item::Cut),
                    None => {
                        let was_healthy = leg.opened.elapsed() >= HEALTHY_AFTER;
                        self.on_leg_end(was_healthy)
                    }
                },
                State::Ended => Some(Item::End),
            };
            if let Some(item) = item {
                return item;
            }
        }
    }

    /// Lets go of the leg and all that it has buffered, if the next call can take up from the same place.
    pub(super) fn pause(&mut self) {
        if matches!(self.state, State::Open(_)) {
            self.resume(Duration::ZERO);
        }
    }

    /// Arranges for a new leg after `pause`. False if there is no version to resume from.
    fn resume(&mut self, pause: Duration) -> bool {
        let Position::At(version) = &self.position else { return false };
        let (session, head) = (self.session, self.query.later_leg(self.session.timing(), version));
        let opening = async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            open(session, head).await
        };
        self.state = State::Opening(opening.boxed());
        true
    }

    fn on_answer(&mut self, answer: Answer) {
        self.state = State::Ended;
        if let Some(pause) = self.retry.after_answer(&answer) {
            self.resume(pause);
        } else if let Ok(response) = answer
            && response.status() == StatusCode::OK
            && Encoding::of(&response) == self.encoding
        {
            self.state = State::Open(UpstreamWatch::new(self.session, response.into_body(), self.encoding));
        }
        // After any other answer the watch simply ends. The guest renews it, and reads that answer for itself.
    }

    fn on_frame(&mut self, frame: Bytes) -> Option<Item> {
        let event = self.encoding.map_or(Event::Unreadable, |encoding| encoding.peek(&frame));
        let was_listing = self.position == Position::Listing;
        self.position.advance(&event);
        if let Event::Added { version } | Event::Changed { version } | Event::Bookmark { version, .. } = event {
            self.session.saw_version(version);
        }
        match event {
            Event::Bookmark { .. } if !self.query.wants_bookmarks => return None,
            Event::Bookmark { ends_list: false, .. } if !was_listing => return Some(Item::Bookmark(frame)),
            Event::Error { code } => {
                if self.retry.after_code(code).is_some_and(|pause| self.resume(pause)) {
                    return None;
                }
                self.state = State::Ended;
            }
            _ => {}
        }
        Some(Item::Event(frame))
    }

    fn on_leg_end(&mut self, was_healthy: bool) -> Option<Item> {
        if was_healthy {
            self.retry = Retry::default();
        }
        let pause = if was_healthy { Duration::ZERO } else { self.retry.pause() };
        if self.resume(pause) {
            return None;
        }
        self.state = State::Ended;
        let encoding = self.encoding.filter(|_| self.position != Position::Unknown)?;
        // The guest may hold part of a list, and none of the versions in it is one to resume from.
        let expired = Status::new(StatusCode::GONE, "the watch broke before its initial events had ended; list again");
        Some(Item::Event(encoding.error_frame(&expired).into()))
    }
}

/// One upstream watch.
struct UpstreamWatch {
    body: Download,
    framer: Framer,
    /// Received, but not yet framed.
    input: Bytes,
    opened: Instant,
    expiry: Pin<Box<Sleep>>,
}

impl UpstreamWatch {
    fn new(session: &Session, body: Download, encoding: Option<Encoding>) -> Self {
        let expiry = Box::pin(sleep(session.timing().reauthorise_every.saturating_add(GRACE)));
        Self {
            body,
            framer: Framer::new(encoding, session.buffers.clone()),
            input: Bytes::new(),
            opened: Instant::now(),
            expiry,
        }
    }

    /// `None` once the leg is over. The part of an event that was cut off is dropped. Cancel-safe.
    async fn next(&mut self) -> Option<Piece> {
        loop {
            if let Some(piece) = self.framer.next(&mut self.input) {
                return Some(piece);
            }
            drop(mem::take(&mut self.input));
            self.input = tokio::select! {
                biased;
                () = &mut self.expiry => return None,
                received = self.body.next() => match received {
                    Ok(Some(data)) => data,
                    Ok(None) => return self.framer.remainder(),
                    Err(_) => return None,
                },
            };
        }
    }
}
