//! Frames: the unit of compression, sealing and interruption.
//!
//! ```text
//! header (postcard)   compressed?, then per entry: page number less the previous one, and length
//! body                the entries, one after another; LZ4 unless that is no smaller
//! ```
//!
//! An entry of [`PAGE`] bytes is a whole page. A shorter one is a [difference](crate::diff).
//! Frames never outlive the process, so they carry no version.

use serde::{Deserialize, Serialize};

use crate::pages::PAGE;

/// The most that a frame's entries add up to.
pub(crate) const BODY: usize = 16 * PAGE;
/// More than a header takes per entry, including its share of the rest of the frame and its seal.
pub(crate) const ENTRY_OVERHEAD: usize = 40;
/// Keeps the header of a frame of tiny differences small.
const MOST_ENTRIES: usize = 512;

#[derive(Default, Serialize, Deserialize)]
struct Header {
    compressed: bool,
    entries: Vec<(u64, u16)>,
}

/// Packs entries, given as page number and bytes in ascending order, into frames as they are asked for.
pub(crate) fn pack<'a>(entries: impl Iterator<Item = (u64, &'a [u8])>) -> impl Iterator<Item = Vec<u8>> {
    let mut entries = entries.peekable();
    let (mut body, mut compressed) = (Vec::new(), Vec::new());
    std::iter::from_fn(move || {
        entries.peek()?;
        let (mut header, mut previous) = (Header::default(), 0);
        body.clear();
        while header.entries.len() < MOST_ENTRIES
            && let Some((number, bytes)) = entries.next_if(|(_, bytes)| body.len() + bytes.len() <= BODY)
        {
            header.entries.push((number - previous, bytes.len() as u16));
            body.extend_from_slice(bytes);
            previous = number;
        }
        compressed.resize(lz4_flex::block::get_maximum_output_size(body.len()), 0);
        let len = lz4_flex::block::compress_into(&body, &mut compressed).expect("the buffer fits the worst case");
        header.compressed = len < body.len();
        let header_bytes = postcard::to_stdvec(&header).expect("integers always serialise");
        Some([&header_bytes[..], if header.compressed { &compressed[..len] } else { &body }].concat())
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
