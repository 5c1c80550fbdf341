//! Asks the API server, as the operator, whether what it refused is still refused. The guest sleeps through it.

use http::{HeaderValue, Method, StatusCode, header};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use crate::refusals::{Review, Verdict};
use crate::request::Head;
use crate::right::Right;
use crate::session::Session;
use crate::upload::Upload;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// Returns once the verdict is another than `known`. Cancel-safe.
pub(crate) async fn until_not(session: &Session, known: &Verdict) {
    while session.verdict() == *known {
        // Boxed, because nearly all operators only ever wait for the news.
        let next = session.refusals.lock().next_review();
        match next {
            Some(next) => Box::pin(review_when_due(session, next)).await,
            None => session.refusals_changed.notified().await,
        }
    }
}

async fn review_when_due(session: &Session, (due, right, name): (Instant, Right, String)) {
    tokio::select! {
        biased;
        () = sleep_until(due) => {}
        () = session.refusals_changed.notified() => return,
    }
    let review = review(session, &right, &name).await.unwrap_or(Review::Unanswered);
    session.refusals.lock().reviewed(&right, review, Instant::now());
}

async fn review(session: &Session, right: &Right, name: &str) -> Option<Review> {
    let ask = async |method, target: String, body: String| {
        let headers = [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))].into();
        let head = Head { method, target, headers, is_election: false };
        session.exchange(&head, &mut Upload::whole(body.into())).await.ok()
    };
    let answer = ask(Method::POST, REVIEWS.into(), right.review(name).to_string()).await?;
    if serde_json::from_slice::<Value>(answer.body()).ok()?["status"]["allowed"] == true {
        return Some(Review::Allowed);
    }
    let is_unserved = hibernal_base::name::is_subdomain(&right.group)
        && ask(Method::GET, format!("/apis/{}", right.group), String::new()).await?.status() == StatusCode::NOT_FOUND;
    Some(if is_unserved { Review::Unserved } else { Review::Refused })
}
