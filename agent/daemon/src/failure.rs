//! Why an operator is not Ready.

use std::fmt::Display;

/// The longest message, which is what an Event can hold.
const MAX_MESSAGE_BYTES: usize = 1000;

/// A reason and message for the `Ready` condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

impl Failure {
    /// The message may quote a guest or a user, so it is made safe to print and cut to length.
    pub fn new(reason: &'static str, message: impl Display) -> Self {
        let message = message.to_string();
        let words: Vec<_> = message.split_whitespace().take(MAX_MESSAGE_BYTES).collect();
        let mut message = hibernal_api::manage::inert(&words.join(" "));
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self { reason, message }
    }

    pub fn invalid_spec(message: impl Display) -> Self {
        Self::new("InvalidSpec", message)
    }

    /// A fault of the daemon's own, such as a panic in one of its tasks.
    pub fn internal(message: impl Display) -> Self {
        Self::new("InternalError", message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_one_short_inert_line() {
        assert_eq!(Failure::internal("a\r\n  b\x1b[2J").message, r"a b\u{1b}[2J");
        assert!(Failure::internal("é".repeat(5000)).message.len() <= 1024);
    }
}
