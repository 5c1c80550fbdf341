//! Holds a guest's watch open for as long as it asked, whatever happens upstream.
//!
//! One guest watch is fed by a series of upstream watches, called legs. [`feed`] joins them into one stream of whole
//! events; this module decides when the guest hears of each.

mod event;
mod feed;
mod frames;
mod position;
pub(crate) mod protobuf;
mod query;
mod retry;
#[cfg(test)]
mod tests;

use std::{future::pending, io, pin::pin};

use futures::FutureExt;
use http::StatusCode;
use tokio::time::{sleep_until, timeout};

use self::feed::{Feed, Item};
pub(crate) use self::query::Query;
use crate::{
    Activity::{Upkeep, Work},
    reply::{Reply, relay},
    session::Session,
};

pub(crate) async fn serve(reply: Reply<'_>, session: &Session, query: Query) -> io::Result<()> {
    match Box::pin(begin(reply, session, query)).await? {
        Some((reply, feed)) => hold(reply, session, feed).await,
        None => Ok(()),
    }
}

/// Answers with the head of the first leg, or with the whole of a refusal.
async fn begin<'a>(
    mut reply: Reply<'a>,
    session: &'a Session,
    query: Query,
) -> io::Result<Option<(Reply<'a>, Box<Feed<'a>>)>> {
    let activity = query.activity();
    let answer = tokio::select! {
        answer = feed::first_leg(session, &query) => answer,
        error = reply.abandoned() => return Err(error),
    };
    match answer {
        Ok(mut response) if response.status() == StatusCode::OK => {
            response.headers_mut().remove(http::header::CONTENT_LENGTH);
            reply.queue_head(response.status(), response.headers())?;
            reply.flush(activity).await?;
            Ok(Some((reply, Box::new(Feed::new(session, query, response)))))
        }
        refusal => relay(reply, refusal, activity).await.map(|()| None),
    }
}

async fn hold(mut reply: Reply<'_>, session: &Session, mut feed: Box<Feed<'_>>) -> io::Result<()> {
    let mut deadline = pin!(match feed.query().deadline {
        Some(deadline) => sleep_until(deadline).left_future(),
        None => pending().right_future(),
    });
    // Renewing a watch during a wake saves the wake at its deadline.
    let may_end_from = feed.query().may_end_from;
    let mut woken_late = pin!(async {
        let Some(from) = may_end_from else { return pending().await };
        sleep_until(from).await;
        session.next_wake().await;
    });
    // The newest bookmark, unless the guest has had it or a later event.
    let mut bookmark: Option<Box<[u8]>> = None;
    let mut is_overdue = false;
    loop {
        let may_end = !feed.is_within_event();
        let item = tokio::select! {
            biased;
            error = reply.abandoned() => return Err(error),
            () = &mut deadline, if may_end && !is_overdue => {
                if !session.holds_timeouts() {
                    break;
                }
                is_overdue = true;
                feed.outlast_deadline();
                continue;
            }
            () = session.awake(), if may_end && is_overdue => break,
            () = &mut woken_late, if may_end => break,
            () = session.awake(), if bookmark.is_some() => None,
            item = feed.next() => Some(item),
        };
        let (bytes, activity) = match item {
            None => (bookmark.take().unwrap_or_default().into(), Upkeep),
            Some(Item::Bookmark(frame)) => {
                // A copy, because the frame shares its memory with the connection's read buffer.
                bookmark = Some(Box::from(&*frame));
                continue;
            }
            Some(Item::Event(frame)) => {
                bookmark = None;
                session.note("an event of", feed.query().path());
                (frame, Work)
            }
            Some(Item::End) => break,
            Some(Item::Cut) => return Err(io::ErrorKind::UnexpectedEof.into()),
        };
        let mut sending = pin!(reply.send(&bytes, activity));
        match timeout(session.timing().stalled_after, &mut sending).await {
            Ok(sent) => sent?,
            Err(_) => {
                feed.pause();
                sending.await?;
            }
        }
    }
    drop(feed);
    reply.queue(&bookmark.unwrap_or_default(), Upkeep).await?;
    reply.finish(Upkeep).await
}
