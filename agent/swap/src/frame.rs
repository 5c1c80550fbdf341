//! Frames: the unit of reading, sealing and interruption.
//!
//! ```text
//! header (postcard)   per entry: page number less the previous one, and length; per block: entries, and length
//! blocks              each has some entries, one after another; LZ4 unless that is no smaller
//! ```
//!
//! An entry of [`PAGE`] bytes is a whole page. A shorter one is a [difference](crate::diff).
//! Frames never outlive the process, so they carry no version.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::pages::PAGE;

/// The most that a frame's entries add up to.
pub(crate) const BODY: usize = 8 * PAGE;
/// The same for a block. Unpacking one page costs unpacking its block, and a smaller one compresses worse.
const BLOCK: usize = 2 * PAGE;
/// More than a header takes per entry, including its share of the rest of the frame and its seal.
pub(crate) const ENTRY_OVERHEAD: usize = 40;
/// Keeps the header of a frame of tiny differences small.
const MOST_ENTRIES: usize = 512;

#[derive(Default, Serialize, Deserialize)]
struct Header {
    entries: Vec<(u64, u16)>,
    blocks: Vec<(u16, u16)>,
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
        let (mut stored, mut rest, mut entries) = (Vec::new(), &body[..], &header.entries[..]);
        while !entries.is_empty() {
            let (mut count, mut size) = (0, 0);
            while let Some(&(_, len)) = entries.get(count).filter(|&&(_, len)| size + usize::from(len) <= BLOCK) {
                (count, size) = (count + 1, size + usize::from(len));
            }
            let block;
            ((block, rest), entries) = (rest.split_at(size), &entries[count..]);
            compressed.resize(lz4_flex::block::get_maximum_output_size(size), 0);
            let len = lz4_flex::block::compress_into(block, &mut compressed).expect("the buffer fits the worst case");
            stored.extend_from_slice(if len < size { &compressed[..len] } else { block });
            header.blocks.push((count as u16, len.min(size) as u16));
        }
        Some(Ok([postcard::to_stdvec(&header).expect("integers always serialise"), stored].concat()))
    })
}

/// Unpacks the blocks that have a `wanted` page into `body`, and gives each of their entries' page number and length.
pub(crate) fn unpack(frame: &[u8], mut body: &mut [u8], wanted: impl Fn(u64) -> bool) -> Option<Vec<(u64, u16)>> {
    let (mut header, mut stored): (Header, _) = postcard::take_from_bytes(frame).ok()?;
    let mut previous = 0;
    for (number, _) in &mut header.entries {
        *number += previous;
        previous = *number;
    }
    let (mut unpacked, mut rest) = (Vec::new(), &header.entries[..]);
    for (count, len) in header.blocks {
        let (entries, block) = (rest.split_off(..usize::from(count))?, stored.split_off(..usize::from(len))?);
        if !entries.iter().any(|&(number, _)| wanted(number)) {
            continue;
        }
        let part = body.split_off_mut(..entries.iter().map(|&(_, len)| usize::from(len)).sum())?;
        if block.len() < part.len() {
            (lz4_flex::block::decompress_into(block, part).ok()? == part.len()).then_some(())?;
        } else {
            part.copy_from_slice(block.get(..part.len())?);
        }
        unpacked.extend(entries);
    }
    Some(unpacked)
}
