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
    election::Elections,
    guest::Guest,
    intake::{self, Rejection},
    reply::{Reply, ReplyMode, relay},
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

pub(crate) async fn connection(session: Arc<Session>, elections: Arc<Elections>, mut guest: Guest) {
    while guest.has_request().await {
        let Some((mode, work)) = Box::pin(receive(&session, &elections, &mut guest)).await else { return };
        let reply = Reply::new(&mut guest, &session, mode);
        let answering = match *work {
            Task::Relay(answer, activity) => relay(reply, answer, activity).boxed(),
            Task::Reply(response, activity) => send_whole(reply, response, activity).boxed(),
            Task::Watch(query) => watch::serve(reply, &session, query).boxed(),
        };
        if answering.await.is_err() {
            // An answer that was cut short can be reported only by cutting the connection too.
            return;
        }
        if !mode.keep_alive {
            return guest.close().await;
        }
    }
}

async fn receive(session: &Session, elections: &Elections, guest: &mut Guest) -> Option<(ReplyMode, Box<Task>)> {
    let (mode, task) = match intake::receive(guest, |request| handle(session, elections, request)).await {
        Ok(handled) => handled,
        Err(Rejection::Malformed(status)) => (ReplyMode::default(), Task::Relay(Err(status), Activity::Work)),
        Err(Rejection::Gone) => return None,
    };
    Some((mode, Box::new(task)))
}

async fn handle(session: &Session, elections: &Elections, request: Request<Incoming>) -> (ReplyMode, Task) {
    let (parts, body) = request.into_parts();
    let (mut mode, head, mut body) = (ReplyMode::of(&parts), Head::new(&parts, session.identity()), Upload::new(body));
    drop(parts);
    let task = route(session, elections, head, &mut body)
        .await
        .unwrap_or_else(|status| Task::Relay(Err(status), Activity::Work));
    // After an unread body there is no telling where the next request starts.
    mode.keep_alive &= body.is_read();
    (mode, task)
}

async fn route(
    session: &Session,
    elections: &Elections,
    head: Result<Head, Status>,
    body: &mut Upload,
) -> Result<Task, Status> {
    let head = head?;
    let query = Query::of(&head)?;
    let activity = match &query {
        Some(query) => query.activity(),
        None if head.is_election => elections.activity(&head),
        None => head.activity(),
    };
    if activity != Activity::Upkeep {
        session.note(head.method.as_str(), head.path());
    }
    session.report(activity);
    body.read_start().await?;
    Ok(match query {
        Some(query) => Task::Watch(query),
        None if head.is_election => match Box::pin(elections.relay(session, &head, body)).await {
            Ok(response) => Task::Reply(response, activity),
            Err(status) => Task::Relay(Err(status), activity),
        },
        None if !head.is_read_only() && elections.has_lapsed() => {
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
