//! The path through a protobuf watch event to its type, version and code.
//!
//! ```text
//! frame       length: u32, big-endian | WatchEvent
//! WatchEvent  1: type    2: { 1: "k8s\0" | Unknown }
//! Unknown     1: { 1: apiVersion  2: kind }    2: an object, or a Status
//! object      1: { 6: resourceVersion }
//! Status      1: metadata  2: status  3: message  4: reason  6: code
//! ```

use super::{event::Fields, frames::PREFIX_BYTES};
use crate::status::Status;

const MAGIC: &[u8] = b"k8s\0";
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

pub(super) fn fields(frame: &[u8]) -> Option<Fields<'_>> {
    let event = frame.get(PREFIX_BYTES..)?;
    let kind = str::from_utf8(field(event, 1, DELIMITED)?).ok()?;
    let unknown = field(field(event, 2, DELIMITED)?, 1, DELIMITED)?.strip_prefix(MAGIC)?;
    let object = field(unknown, 2, DELIMITED)?;
    let version = field(object, 1, DELIMITED).and_then(|metadata| str::from_utf8(field(metadata, 6, DELIMITED)?).ok());
    let code = field(object, 6, VARINT).and_then(|mut code| take_varint(&mut code)?.try_into().ok());
    Some(Fields { kind, version, code })
}

/// A request's object with the version `new`, if it has the version `old`.
pub(crate) fn replace_version(body: &[u8], old: &str, new: &str) -> Option<Vec<u8>> {
    let unknown = body.strip_prefix(MAGIC)?;
    let object = field(unknown, 2, DELIMITED)?;
    field(field(object, 1, DELIMITED)?, 6, DELIMITED).filter(|version| *version == old.as_bytes())?;
    // A message that is given twice is merged, and the later version wins.
    let object = [object, &delimited(1, &delimited(6, new.as_bytes()))].concat();
    Some([MAGIC, &delimited(1, field(unknown, 1, DELIMITED)?), &delimited(2, &object)].concat())
}

/// The bytes of a message's first field with this number and wire type.
fn field(mut message: &[u8], number: u64, wire_type: u64) -> Option<&[u8]> {
    loop {
        let tag = take_varint(&mut message)?;
        let length = match tag & 7 {
            VARINT => message.iter().position(|byte| byte & 0x80 == 0)? + 1,
            FIXED_64 => 8,
            DELIMITED => take_varint(&mut message)?.try_into().ok()?,
            FIXED_32 => 4,
            _ => return None,
        };
        let value = message.split_off(..length)?;
        if tag == number << 3 | wire_type {
            return Some(value);
        }
    }
}

fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

pub(super) fn error_frame(status: &Status) -> Vec<u8> {
    let object = [
        delimited(1, b""),
        delimited(2, b"Failure"),
        delimited(3, status.message.as_bytes()),
        delimited(4, status.reason().as_bytes()),
        varint(6 << 3 | VARINT),
        varint(status.code.as_u16().into()),
    ];
    frame("ERROR", "Status", &object.concat())
}

/// An event about an object of a `v1` kind.
pub(super) fn frame(event_type: &str, kind: &str, object: &[u8]) -> Vec<u8> {
    let type_meta = [delimited(1, b"v1"), delimited(2, kind.as_bytes())].concat();
    let raw = [MAGIC, &delimited(1, &type_meta), &delimited(2, object)].concat();
    let event = [delimited(1, event_type.as_bytes()), delimited(2, &delimited(1, &raw))].concat();
    [&(event.len() as u32).to_be_bytes(), event.as_slice()].concat()
}

pub(super) fn delimited(number: u64, value: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | DELIMITED), &varint(value.len() as u64), value].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
