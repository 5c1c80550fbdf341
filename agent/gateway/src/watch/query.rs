//! Recognises a watch request, and words the upstream requests that serve it.

use std::time::Duration;

use form_urlencoded::Serializer;
use http::Method;
use tokio::time::Instant;

use super::position::Position;
use crate::{
    Activity, Timing,
    request::{Head, decode_path},
    status::Status,
};

/// Parameters that the gateway sets on every leg.
const REPLACED: [&str; 3] = ["watch", "allowWatchBookmarks", "timeoutSeconds"];
/// Parameters that say where a watch begins, and so apply to the first leg alone.
const STARTING: [&str; 3] = ["resourceVersion", "resourceVersionMatch", "sendInitialEvents"];

/// A guest's watch request.
pub(crate) struct Query {
    head: Head,
    pub(super) start: Position,
    pub(super) wants_bookmarks: bool,
    /// When the guest expects the watch to end.
    pub(super) deadline: Option<Instant>,
    /// From when it may as well end, if the guest wakes anyway.
    pub(super) may_end_from: Option<Instant>,
}

impl Query {
    /// `None` if the request is not a watch.
    pub(crate) fn of(head: &Head) -> Result<Option<Self>, Status> {
        let (path, query) = split(&head.target);
        let value = |name: &str| form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|it| it.1);
        // The API server reads every other value, even an empty one, as true.
        let flag = |name: &str| value(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"));
        if head.method != Method::GET || !is_watch(path, flag("watch") == Some(true)) {
            return Ok(None);
        }

        let seconds = value("timeoutSeconds").unwrap_or("0".into());
        let seconds: u64 = seconds.parse().map_err(|_| {
            Status::bad_request(format!("timeoutSeconds must be a whole number of seconds, not {seconds:?}"))
        })?;
        let timeout = Some(Duration::from_secs(seconds)).filter(|_| (1..=u32::MAX.into()).contains(&seconds));
        let (now, wants_bookmarks) = (Instant::now(), flag("allowWatchBookmarks") == Some(true));
        // A client that asks for bookmarks means to carry on where a watch ends. Another may take the end for a timeout.
        let may_end_from = timeout.filter(|_| wants_bookmarks).map(|timeout| now + timeout * 3 / 4);

        let at = value("resourceVersion").and_then(|version| Position::at(&version));
        let start = match flag("sendInitialEvents") {
            Some(true) => Position::Listing,
            Some(false) => at.unwrap_or(Position::Unknown),
            None => at.unwrap_or(Position::Unordered),
        };
        let deadline = timeout.map(|timeout| now + timeout);
        Ok(Some(Self { head: head.clone(), start, wants_bookmarks, deadline, may_end_from }))
    }

    /// A watch that carries on from a version is a renewal; one that fetches the present state is work.
    pub(crate) fn activity(&self) -> Activity {
        if matches!(self.start, Position::At(_)) { Activity::Upkeep } else { Activity::Work }
    }

    pub(super) fn path(&self) -> &str {
        self.head.path()
    }

    pub(super) fn first_leg(&self, timing: &Timing, bookmarks: bool) -> Head {
        self.leg(timing, bookmarks, None)
    }

    pub(super) fn later_leg(&self, timing: &Timing, version: &str) -> Head {
        self.leg(timing, true, Some(version))
    }

    fn leg(&self, timing: &Timing, bookmarks: bool, version: Option<&str>) -> Head {
        // The last leg ends with the guest's watch, because the server sends a bookmark just before a timeout.
        let left = self.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let seconds = left.min(timing.reauthorise_every).as_secs_f64().ceil().max(1.0);

        let (path, query) = split(&self.head.target);
        let is_kept = |key: &str| !REPLACED.contains(&key) && (version.is_none() || !STARTING.contains(&key));
        let query = Serializer::new(String::new())
            .extend_pairs(form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| is_kept(key)))
            .append_pair("watch", "true")
            .append_pair("timeoutSeconds", &seconds.to_string())
            .extend_pairs(bookmarks.then_some(("allowWatchBookmarks", "true")))
            .extend_pairs(version.map(|version| ("resourceVersion", version)))
            .finish();
        Head { target: format!("{path}?{query}"), ..self.head.clone() }
    }
}

fn split(target: &str) -> (&str, &str) {
    target.split_once('?').unwrap_or((target, ""))
}

/// The `watch` parameter counts only on a collection. The older form has `watch` in the path instead.
fn is_watch(path: &str, has_flag: bool) -> bool {
    let path = decode_path(path);
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let (["api", _, rest @ ..] | ["apis", _, _, rest @ ..]) = segments.as_slice() else { return false };
    match rest {
        ["watch", _, ..] => true,
        ["namespaces", _, "status" | "finalize"] => false,
        [_] | ["namespaces", _, _] => has_flag,
        _ => false,
    }
}
