//! The life of one guest connection.
//!
//! Each stage is boxed, so that a waiting connection costs only what its present stage needs.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;

use crate::{
    Activity,
    guest::{Guest, Manner, Reply},
    intake::{self, Rejection},
    request::Head,
    session::{Answer, Session},
    status::Status,
    upload::Upload,
    watch::{self, Query},
};

/// What is left to do once a request has been read.
enum Task {
    Relay(Answer, Activity),
    Reply(Response<Bytes>, Activity),
    Watch(Query),
}

pub(crate) async fn connection(session: Arc<Session>, mut guest: Guest) {
    while guest.has_request().await {
        let Some((manner, work)) = Box::pin(receive(&session, &mut guest)).await else { return };
        let reply = Reply::new(&mut guest, &session, manner);
        let answering = match *work {
            Task::Relay(answer, activity) => relay(reply, answer, activity).boxed(),
            Task::Reply(response, activity) => send_whole(reply, response, activity).boxed(),
            Task::Watch(query) => watch::serve(reply, &session, query).boxed(),
        };
        if answering.await.is_err() {
            // An answer that was cut short can be reported only by cutting the connection too.
            return;
        }
        if !manner.keep_alive {
            return guest.close().await;
        }
    }
}

async fn receive(session: &Session, guest: &mut Guest) -> Option<(Manner, Box<Task>)> {
    let (manner, task) = match intake::receive(guest, |request| handle(session, request)).await {
        Ok(handled) => handled,
        Err(Rejection::Malformed(status)) => (Manner::default(), Task::Relay(Err(status), Activity::Work)),
        Err(Rejection::Gone) => return None,
    };
    Some((manner, Box::new(task)))
}

async fn handle(session: &Session, request: Request<Incoming>) -> (Manner, Task) {
    let (parts, body) = request.into_parts();
    let (mut manner, head, mut body) = (Manner::of(&parts), Head::new(&parts, session.identity()), Upload::new(body));
    drop(parts);
    let task = route(session, head, &mut body).await.unwrap_or_else(|status| Task::Relay(Err(status), Activity::Work));
    // After an unread body there is no telling where the next request starts.
    manner.keep_alive &= body.is_read();
    (manner, task)
}

async fn route(session: &Session, head: Result<Head, Status>, body: &mut Upload) -> Result<Task, Status> {
    let head = head?;
    let query = Query::of(&head)?;
    let activity = match &query {
        Some(query) => query.activity(),
        None if head.is_election => session.elections.activity(&head),
        None => head.activity(),
    };
    if activity != Activity::Upkeep {
        session.note(head.method.as_str(), head.path());
    }
    session.report(activity);
    body.read_start().await?;
    Ok(match query {
        Some(query) => Task::Watch(query),
        None if head.is_election => match Box::pin(session.elections.relay(session, &head, body)).await {
            Ok(response) => Task::Reply(response, activity),
            Err(status) => Task::Relay(Err(status), activity),
        },
        None if !head.is_read_only() && session.elections.has_lapsed() => {
            return Err(Status::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the leader's Lease could not be renewed in time",
            ));
        }
        None => Task::Relay(session.send(&head, body).await, activity),
    })
}

async fn send_whole(mut reply: Reply<'_>, response: Response<Bytes>, activity: Activity) -> io::Result<()> {
    reply.queue_head(response.status(), response.headers())?;
    reply.queue(response.body(), activity).await?;
    reply.finish(activity).await
}

/// Passes an answer on as it arrives, and no faster than the guest reads.
pub(crate) async fn relay(mut reply: Reply<'_>, answer: Answer, activity: Activity) -> io::Result<()> {
    let mut body = match answer {
        Ok(response) => {
            reply.queue_head(response.status(), response.headers())?;
            response.into_body()
        }
        Err(status) => return reply.refuse(status, activity).await,
    };
    loop {
        let next = match body.next().now_or_never() {
            Some(next) => next,
            None => {
                reply.flush(activity).await?;
                tokio::select! {
                    biased;
                    next = body.next() => next,
                    error = reply.abandoned() => return Err(error),
                }
            }
        };
        match next {
            Ok(Some(data)) => reply.queue(&data, activity).await?,
            Ok(None) => return reply.finish(activity).await,
            Err(error) => {
                reply.flush(activity).await?;
                return Err(io::Error::other(error));
            }
        }
    }
}
