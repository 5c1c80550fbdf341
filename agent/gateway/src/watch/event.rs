//! The little that the gateway reads of a watch event. The guest gets the server's own bytes.

use http::{Response, header};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::protobuf;
use crate::status::Status;

/// The annotation on the bookmark that ends a streaming list.
const LIST_END: &[u8] = b"k8s.io/initial-events-end";

#[derive(Debug, PartialEq)]
pub(super) enum Event<'a> {
    Added {
        version: &'a str,
    },
    /// MODIFIED or DELETED.
    Changed {
        version: &'a str,
    },
    Bookmark {
        version: &'a str,
        ends_list: bool,
    },
    Error {
        code: u16,
    },
    Unreadable,
}

/// The fields of an event that matter, whichever its encoding.
pub(super) struct Fields<'a> {
    pub(super) kind: &'a str,
    pub(super) version: Option<&'a str>,
    pub(super) code: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Encoding {
    Json,
    Protobuf,
}

impl Encoding {
    /// `None` for a stream that the gateway cannot read.
    pub(super) fn of<B>(response: &Response<B>) -> Option<Self> {
        let content_type = response.headers().get(header::CONTENT_TYPE)?.to_str().ok()?;
        match content_type.split(';').next()?.trim() {
            _ if response.headers().contains_key(header::CONTENT_ENCODING) => None,
            "application/json" => Some(Self::Json),
            "application/vnd.kubernetes.protobuf" => Some(Self::Protobuf),
            _ => None,
        }
    }

    pub(super) fn peek(self, frame: &[u8]) -> Event<'_> {
        let fields = match self {
            Self::Json => json_fields(frame),
            Self::Protobuf => protobuf::fields(frame),
        };
        match fields {
            Some(Fields { kind: "ERROR", code, .. }) => Event::Error { code: code.unwrap_or(0) },
            Some(Fields { kind: "ADDED", version: Some(version), .. }) => Event::Added { version },
            Some(Fields { kind: "MODIFIED" | "DELETED", version: Some(version), .. }) => Event::Changed { version },
            Some(Fields { kind: "BOOKMARK", version: Some(version), .. }) => {
                // A bookmark holds no user's data, so a search is sound. It also finds the mark in a Table's row.
                let ends_list = frame.windows(LIST_END.len()).any(|window| window == LIST_END);
                Event::Bookmark { version, ends_list }
            }
            _ => Event::Unreadable,
        }
    }

    pub(super) fn error_frame(self, status: &Status) -> Vec<u8> {
        match self {
            Self::Json => format!("{}\n", json!({"type": "ERROR", "object": status.to_json()})).into_bytes(),
            Self::Protobuf => protobuf::error_frame(status),
        }
    }
}

fn json_fields(frame: &[u8]) -> Option<Fields<'_>> {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        r#type: &'a str,
        object: Object<'a>,
    }
    #[derive(Deserialize)]
    struct Object<'a> {
        #[serde(borrow)]
        metadata: Option<Metadata<'a>>,
        /// A number in a Status, but anything at all in a custom resource.
        code: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata<'a> {
        resource_version: Option<&'a str>,
    }

    let Envelope { r#type: kind, object } = serde_json::from_slice(frame).ok()?;
    let version = object.metadata.and_then(|metadata| metadata.resource_version);
    Some(Fields { kind, version, code: object.code.and_then(|code| code.get().parse().ok()) })
}
