//! The requests that the management API and the rescue port both answer, under `hosts/NODE/`.
//!
//! | Request | Answer |
//! |---|---|
//! | `GET status` | The device's state, as JSON |
//! | `GET logs` | The system's log; takes `unit`, `tailLines` and `previous` |
//! | `GET metrics` | What `hibernald` has at `/metrics`. This needs no privileged step |
//! | `POST reboot` | Nothing; the device then restarts |
//! | `GET settings` | The settings and the fate of their last change, as JSON |
//! | `POST settings` with a signed change | The same |
//! | `POST confirm?serial=N` | The same |

use std::str::FromStr;

use crate::Request;

/// The longest body, in bytes.
pub const LARGEST_BODY: usize = 512 << 10;

/// The step that a request stands for, and the type of its answer.
pub fn parse(method: &str, subresource: &str, query: &str, body: &[u8]) -> Result<(Request, &'static str), String> {
    const JSON: &str = "application/json";
    const TEXT: &str = "text/plain; charset=utf-8";
    Ok(match (method, subresource) {
        ("GET", "status") => (Request::Status, JSON),
        ("GET", "logs") => {
            let lines = parameter(query, "tailLines")?.unwrap_or(200);
            let previous = parameter(query, "previous")?.unwrap_or(false);
            (Request::Journal { unit: parameter(query, "unit")?, lines, previous }, TEXT)
        }
        ("POST", "reboot") => (Request::Reboot, TEXT),
        ("GET", "settings") => (Request::Settings, JSON),
        ("POST", "settings") => (Request::Signed { envelope: String::from_utf8_lossy(body).into() }, JSON),
        ("POST", "confirm") => {
            (Request::ConfirmSettings { serial: parameter(query, "serial")?.ok_or("give the change's serial")? }, JSON)
        }
        _ => return Err(format!("there is no {method} at this path")),
    })
}

fn parameter<T: FromStr<Err: std::fmt::Display>>(query: &str, key: &str) -> Result<Option<T>, String> {
    let found = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == key);
    found.map(|(_, value)| value.parse().map_err(|error| format!("{key}={value:.80?}: {error}"))).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_get_changes_nothing_and_parameters_are_checked() {
        let step = |method, subresource, query| parse(method, subresource, query, b"").map(|(request, _)| request);
        assert!(step("GET", "reboot", "").is_err() && step("GET", "confirm", "serial=1").is_err());
        assert!(step("POST", "reset", "").is_err() && step("POST", "confirm", "").is_err());
        assert!(step("GET", "logs", "tailLines=-1").unwrap_err().contains("tailLines"));
        let journal = Request::Journal { unit: Some("a@b".into()), lines: 200, previous: true };
        assert_eq!(step("GET", "logs", "unit=a%40b&previous=true"), Ok(journal));
    }
}
