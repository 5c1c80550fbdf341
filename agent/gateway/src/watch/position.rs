//! How far a watch has got, and so whether another can take over from it.

use super::event::Event;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Position {
    /// In a streaming list, which only its closing bookmark ends.
    Listing,
    /// Begun with no version or with "0": an ADDED event may describe an existing object, and those come in any order.
    Unordered,
    /// Events come in order, but the last one's version is not known.
    Unknown,
    /// The guest has had every event up to this version, and none after it.
    At(String),
}

impl Position {
    pub(super) fn advance(&mut self, event: &Event<'_>) {
        let version = match (&*self, event) {
            (_, Event::Bookmark { version, ends_list: true }) => version,
            (_, Event::Error { .. }) | (Self::Listing, _) => return,
            (Self::Unordered, Event::Added { .. } | Event::Unreadable) => return,
            (_, Event::Unreadable) => return *self = Self::Unknown,
            (_, Event::Added { version } | Event::Changed { version } | Event::Bookmark { version, .. }) => version,
        };
        *self = Self::at(version).unwrap_or(Self::Unknown);
    }

    /// `None` for the two versions that mean "start with the present state".
    pub(super) fn at(version: &str) -> Option<Self> {
        (!matches!(version, "" | "0")).then(|| Self::At(version.to_owned()))
    }
}
