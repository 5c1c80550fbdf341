//! Cuts a watch stream into whole events, so that a broken connection never leaves the guest half of one.

use std::mem;

use bytes::Bytes;

use super::event::Encoding;

/// The largest event that is gathered. After a larger one the stream is passed on unread.
pub(super) const MAX_FRAME_BYTES: usize = 8 << 20;
/// The big-endian length before each protobuf event.
pub(super) const PREFIX_BYTES: usize = 4;

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    /// One event, with its newline or length prefix.
    Frame(Bytes),
    /// Bytes whose place among the events is not known.
    Opaque(Bytes),
}

pub(super) struct Framer {
    encoding: Option<Encoding>,
    /// The start of an event. Unallocated between events.
    partial: Vec<u8>,
}

impl Framer {
    pub(super) fn new(encoding: Option<Encoding>) -> Self {
        Self { encoding, partial: Vec::new() }
    }

    /// Takes bytes from `input` until a piece is complete. `None` means that `input` is used up.
    pub(super) fn next(&mut self, input: &mut Bytes) -> Option<Piece> {
        let missing = match self.encoding {
            _ if input.is_empty() => return None,
            None => return Some(Piece::Opaque(mem::take(input))),
            Some(Encoding::Json) => input.iter().position(|byte| *byte == b'\n').map(|newline| newline + 1),
            Some(Encoding::Protobuf) => self.declared_size(input).map(|size| size - self.partial.len()),
        };
        match missing.filter(|missing| *missing <= input.len()) {
            Some(missing) if self.partial.is_empty() => Some(Piece::Frame(input.split_to(missing))),
            Some(missing) => {
                self.partial.extend_from_slice(&input.split_to(missing));
                Some(Piece::Frame(mem::take(&mut self.partial).into()))
            }
            None => {
                self.partial.extend_from_slice(&mem::take(input));
                if self.partial.len() <= MAX_FRAME_BYTES {
                    return None;
                }
                self.encoding = None;
                self.remainder()
            }
        }
    }

    /// What is left over at the end of a stream.
    pub(super) fn remainder(&mut self) -> Option<Piece> {
        (!self.partial.is_empty()).then(|| Piece::Opaque(mem::take(&mut self.partial).into()))
    }

    fn declared_size(&self, input: &[u8]) -> Option<usize> {
        let mut bytes = self.partial.iter().chain(input).copied();
        let prefix = [bytes.next()?, bytes.next()?, bytes.next()?, bytes.next()?];
        Some((u32::from_be_bytes(prefix) as usize).saturating_add(PREFIX_BYTES))
    }
}
