//! Finding the fields of keys and certificates.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use yasna::{ASN1Result, BERReader};

/// The DER of one field of a sequence.
pub(crate) fn nth(sequence: BERReader<'_, '_>, position: usize) -> ASN1Result<Vec<u8>> {
    let fields = sequence.collect_sequence_of(|field| field.read_der())?;
    fields.into_iter().nth(position).ok_or(yasna::ASN1Error::new(yasna::ASN1ErrorKind::Eof))
}

/// The DER in a text that is one PEM block.
pub(crate) fn pem_body(text: &str) -> Option<Vec<u8>> {
    let lines: Vec<_> = text.lines().collect();
    let [begin, body @ .., end] = &lines[..] else { return None };
    let framed = begin.starts_with("-----BEGIN ") && *end == begin.replace("BEGIN", "END");
    BASE64_STANDARD.decode(body.concat()).ok().filter(|der| framed && !der.is_empty())
}
