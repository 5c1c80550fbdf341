//! Why an operator is not Ready.

use std::fmt::{self, Display};

/// The longest message, which is what an Event can hold.
const MAX_MESSAGE_BYTES: usize = 1000;

/// The reasons of the `Ready` condition. A status keeps them as text, because a later daemon may have more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "docs/troubleshooting.md explains each")]
pub enum Reason {
    Running,
    Starting,
    Compiling,
    NotReady,
    NodeBusy,
    Suspended,
    Unschedulable,
    InvalidSpec,
    ConfigMapMissing,
    SecretMissing,
    ServiceAccountMissing,
    ServiceMissing,
    ServiceConflict,
    ListenFailed,
    ApiError,
    Forbidden,
    ModuleMissing,
    ModuleUnreadable,
    ModuleNotAllowed,
    ModuleTooLarge,
    InvalidModule,
    DigestMismatch,
    DownloadFailed,
    StoreFull,
    CompileFailed,
    Exited,
    Trapped,
    OutOfMemory,
    Spinning,
    LeaseLost,
    CodeDamaged,
    SwapLost,
    Stopped,
    InternalError,
}

impl Reason {
    /// Whether a condition's `reason` is this one.
    pub fn is(self, reason: &str) -> bool {
        self.to_string() == reason
    }
}

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A reason and message for the `Ready` condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// One word.
    pub reason: Reason,
    /// The details.
    pub message: String,
}

impl Failure {
    /// The message may quote a guest or a user, so it is made safe to print and cut to length.
    pub fn new(reason: Reason, message: impl Display) -> Self {
        let message = message.to_string();
        let words: Vec<_> = message.split_whitespace().take(MAX_MESSAGE_BYTES).collect();
        let mut message = hibernal_base::inert(&words.join(" "));
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self { reason, message }
    }

    /// Refuses what is not an object's name, before it can become part of a request's path.
    pub fn check_name(field: &str, name: &str) -> Result<(), Self> {
        if hibernal_base::name::is_subdomain(name) {
            return Ok(());
        }
        Err(Self::invalid_spec(format!("{field} {name:?} is not a name of lower-case letters, digits, '-' and '.'")))
    }

    /// A mistake in the resource.
    pub fn invalid_spec(message: impl Display) -> Self {
        Self::new(Reason::InvalidSpec, message)
    }

    /// The machine is short of descriptors, processes or memory. That passes, and is not the operator's fault.
    pub fn node_busy(cause: impl Display) -> Self {
        Self::new(Reason::NodeBusy, format!("the operator waits for the node: {cause}"))
    }

    /// A fault of the daemon's own, such as a panic in one of its tasks.
    pub fn internal(message: impl Display) -> Self {
        Self::new(Reason::InternalError, message)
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
