//! Cuts a watch stream into whole events, so that a broken connection does not leave the guest half of one.
//!
//! A large event for which [there is no room](crate::buffers) is passed on in parts instead.

use std::{mem, sync::Arc};

use bytes::Bytes;

use super::event::Encoding;
use crate::buffers::{Buffer, Buffers, Streaming};

/// The big-endian length before each protobuf event.
pub(super) const PREFIX_BYTES: usize = 4;

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    /// One event, with its newline or length prefix.
    Frame(Bytes),
    /// Part of an event, or of a stream that cannot be read.
    Opaque(Bytes),
}

pub(super) struct Framer {
    encoding: Option<Encoding>,
    account: Arc<Buffers>,
    /// The start of an event. Unallocated between events.
    partial: Buffer,
    /// The event of which a part has been passed on, and the bytes that it lacks if it has said so.
    streaming: Option<(Streaming, Option<usize>)>,
}

impl Framer {
    pub(super) fn new(encoding: Option<Encoding>, account: Arc<Buffers>) -> Self {
        Self { encoding, partial: Buffer::new(account.clone()), account, streaming: None }
    }

    /// Takes bytes from `input` until a piece is complete. `None` means that `input` is used up.
    pub(super) fn next(&mut self, input: &mut Bytes) -> Option<Piece> {
        let gathered = self.partial.as_ref().len();
        let missing = match (self.encoding, &self.streaming) {
            _ if input.is_empty() => return None,
            (None, _) => return Some(Piece::Opaque(mem::take(input))),
            (Some(Encoding::Json), _) => input.iter().position(|byte| *byte == b'\n').map(|newline| newline + 1),
            (Some(Encoding::Protobuf), Some((_, missing))) => *missing,
            (Some(Encoding::Protobuf), None) => self.declared_size(input).map(|size| size - gathered),
        };
        let part = input.split_to(missing.unwrap_or(usize::MAX).min(input.len()));
        let missing = missing.map(|missing| missing - part.len());
        let is_whole = missing == Some(0);
        if let Some((streaming, _)) = self.streaming.take() {
            self.streaming = (!is_whole).then_some((streaming, missing));
            return Some(Piece::Opaque(part));
        } else if is_whole && gathered == 0 {
            return Some(Piece::Frame(part));
        }
        match self.partial.extend(&part) {
            _ if is_whole => Some(Piece::Frame(self.take_partial())),
            true => None,
            false => Some(self.begin_streaming(missing)),
        }
    }

    /// What is left over at the end of a stream.
    pub(super) fn remainder(&mut self) -> Option<Piece> {
        (!self.partial.as_ref().is_empty()).then(|| self.begin_streaming(None))
    }

    /// Whether only a part of the latest event has been given out.
    pub(super) fn is_within_event(&self) -> bool {
        self.streaming.is_some()
    }

    fn begin_streaming(&mut self, missing: Option<usize>) -> Piece {
        self.streaming = Some((Streaming::new(self.account.clone()), missing));
        Piece::Opaque(self.take_partial())
    }

    fn take_partial(&mut self) -> Bytes {
        Bytes::from_owner(mem::replace(&mut self.partial, Buffer::new(self.account.clone())))
    }

    fn declared_size(&self, input: &[u8]) -> Option<usize> {
        let mut bytes = self.partial.as_ref().iter().chain(input).copied();
        let prefix = [bytes.next()?, bytes.next()?, bytes.next()?, bytes.next()?];
        Some((u32::from_be_bytes(prefix) as usize).saturating_add(PREFIX_BYTES))
    }
}
