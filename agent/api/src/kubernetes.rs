//! Kubernetes' own Events, Statuses and errors, as Hibernal makes them.

use std::error::Error;
use std::fmt::Display;

use http::StatusCode;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Status, Time};
use k8s_openapi::jiff::Timestamp;
use kube::client::AuthError;
use kube::runtime::watcher;
use serde_json::Value;

/// A request that the API server refused, or did not get.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {message}")]
pub struct RequestError {
    action: String,
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    message: String,
}

impl RequestError {
    /// Whether the same request might succeed later.
    pub fn may_pass(&self) -> bool {
        matches!(self.code, None | Some(401 | 408 | 409 | 429 | 500..))
    }

    /// For `map_err`: says what the request was for.
    pub fn to(action: impl Display) -> impl FnOnce(kube::Error) -> Self {
        move |error| match error {
            kube::Error::Api(it) => Self { action: action.to_string(), code: Some(it.code), message: it.message },
            other => Self { action: action.to_string(), code: None, message: cause(&other) },
        }
    }
}

/// An error's innermost cause. Some of kube's errors print their debug form, so show them with this or [`explain`].
pub fn cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or_default()
}

/// An error and its causes. A cause that an earlier one quotes is left out.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    causes(error).fold(String::new(), |text, part| match text.as_str() {
        "" => part,
        _ if text.contains(&part) => text,
        _ => format!("{text}: {part}"),
    })
}

fn causes<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = String> + 'e {
    let plain =
        |link: &(dyn Error + 'static)| match (link.downcast_ref::<Box<kube::core::Status>>(), link.downcast_ref()) {
            (Some(status), _) => Some(status.message.trim().to_owned()),
            (_, Some(AuthError::AuthExecRun { out, .. })) => Some(format!(
                "the credential plugin failed with {}: {}",
                out.status,
                String::from_utf8_lossy(&out.stderr).trim()
            )),
            // These only print the next link, after a type's name or in its debug form.
            _ if (link.is::<kube::Error>() || link.is::<watcher::Error>()) && link.source().is_some() => None,
            _ => Some(link.to_string()),
        };
    std::iter::successors(Some(error), |&link| link.source()).filter_map(plain)
}

/// An Event that `hibernald` on `node` records. It is a `core/v1` one: kube's `Recorder` writes to `events.k8s.io`,
/// which the roles of existing installations do not allow.
pub fn event(about: ObjectReference, node: &str, warning: bool, reason: &str, message: &str) -> Event {
    let (name, now) = (about.name.as_deref().unwrap_or_default().to_ascii_lowercase(), Some(Time(Timestamp::now())));
    let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    Event {
        metadata: ObjectMeta { name: Some(format!("{stem}.{:016x}", fastrand::u64(..))), ..ObjectMeta::default() },
        involved_object: about,
        type_: Some(if warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some("hibernald".into()), host: Some(node.into()) }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}

/// The body of an answer with the failure `code`, as Kubernetes clients expect it.
pub fn status(code: StatusCode, message: &str) -> Status {
    let reason = match code.as_u16() {
        410 => "Expired".into(),
        413 | 431 => "RequestEntityTooLarge".into(),
        422 => "Invalid".into(),
        500 | 502 => "InternalError".into(),
        _ => code.canonical_reason().unwrap_or_default().replace(' ', ""),
    };
    Status {
        status: Some("Failure".into()),
        code: Some(code.as_u16().into()),
        reason: Some(reason),
        message: Some(message.into()),
        ..Status::default()
    }
}

/// Whether `found` is `wanted` but for further fields, such as those that the API server fills in.
pub fn includes(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(wanted)) => wanted.iter().all(|(key, value)| includes(&found[key], value)),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(found, wanted)| includes(found, wanted))
        }
        _ => found == wanted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_error_is_shown_by_its_message_alone() {
        let status = kube::core::Status::failure("secrets is forbidden", "Forbidden").boxed();
        let error = watcher::Error::InitialListFailed(kube::Error::Api(status));
        assert_eq!([cause(&error), explain(&error)], ["secrets is forbidden"; 2]);
    }
}
