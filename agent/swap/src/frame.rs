//! Frames: the unit of compression, sealing and interruption.
//!
//! ```text
//! header (postcard)   compressed?, then per entry: page number less the previous one, and length
//! body                the entries, one after another; LZ4 unless that is no smaller
//! ```
//!
//! An entry of [`PAGE`] bytes is a whole page. A shorter one is a [difference](crate::diff).
//! Frames never outlive the process, so they carry no version.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::pages::PAGE;

/// The most that a frame's entries add up to. Reading one page costs unpacking this much.
pub(crate) const BODY: usize = 8 * PAGE;
/// More than a header takes per entry, including its share of the rest of the frame and its seal.
pub(crate) const ENTRY_OVERHEAD: usize = 40;
/// Keeps the header of a frame of tiny differences small.
const MOST_ENTRIES: usize = 512;

#[derive(Default, Serialize, Deserialize)]
struct Header {
    compressed: bool,
    entries: Vec<(u64, u16)>,
}

/// Which pages a frame has entries for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Contents {
    first: u64,
    span: u64,
    /// For each entry, twice the step from the page before, and one more if it is a whole page.
    steps: Vec<u64>,
}

impl Contents {
    /// The first and the last page.
    pub fn bounds(&self) -> RangeInclusive<u64> {
        self.first..=self.first + self.span
    }

    /// Each entry's page, and whether it is whole.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = (u64, bool)> {
        let mut number = self.first;
        self.steps.iter().map(move |step| {
            number += step / 2;
            (number, step % 2 == 1)
        })
    }
}

/// The contents of a frame that [`pack`] has made.
pub(crate) fn contents(frame: &[u8]) -> Contents {
    let (Header { mut entries, .. }, _) = postcard::take_from_bytes(frame).expect("a frame starts with its header");
    let first = std::mem::take(&mut entries[0].0);
    let steps = entries.iter().map(|&(step, len)| 2 * step + u64::from(usize::from(len) == PAGE)).collect();
    Contents { first, span: entries.iter().map(|(step, _)| step).sum(), steps }
}

/// Packs entries, given as page number and bytes in ascending order, into frames as they are asked for.
pub(crate) fn pack<Bytes: AsRef<[u8]>, E>(
    entries: impl Iterator<Item = Result<(u64, Bytes), E>>,
) -> impl Iterator<Item = Result<Vec<u8>, E>> {
    let mut entries = entries.peekable();
    let (mut body, mut compressed) = (Vec::new(), Vec::new());
    std::iter::from_fn(move || {
        entries.peek()?;
        let (mut header, mut previous) = (Header::default(), 0);
        body.clear();
        while header.entries.len() < MOST_ENTRIES
            && let Some(entry) =
                entries.next_if(|entry| !matches!(entry, Ok((_, bytes)) if body.len() + bytes.as_ref().len() > BODY))
        {
            let (number, bytes) = match &entry {
                Ok((number, bytes)) => (*number, bytes.as_ref()),
                Err(_) => return entry.err().map(Err),
            };
            header.entries.push((number - previous, bytes.len() as u16));
            body.extend_from_slice(bytes);
            previous = number;
        }
        compressed.resize(lz4_flex::block::get_maximum_output_size(body.len()), 0);
        let len = lz4_flex::block::compress_into(&body, &mut compressed).expect("the buffer fits the worst case");
        header.compressed = len < body.len();
        let header_bytes = postcard::to_stdvec(&header).expect("integers always serialise");
        Some(Ok([&header_bytes[..], if header.compressed { &compressed[..len] } else { &body }].concat()))
    })
}

/// Unpacks a frame's body into `body`, and gives each entry's page number and length.
pub(crate) fn unpack(frame: &[u8], body: &mut [u8]) -> Option<Vec<(u64, u16)>> {
    let (mut header, stored): (Header, _) = postcard::take_from_bytes(frame).ok()?;
    let body = body.get_mut(..header.entries.iter().map(|&(_, len)| usize::from(len)).sum())?;
    if header.compressed {
        (lz4_flex::block::decompress_into(stored, body).ok()? == body.len()).then_some(())?;
    } else {
        body.copy_from_slice(stored.get(..body.len())?);
    }
    let mut previous = 0;
    for (number, _) in &mut header.entries {
        *number += previous;
        previous = *number;
    }
    Some(header.entries)
}
