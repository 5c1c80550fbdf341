//! Text files, however an editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Error;

/// Reads at most `limit` bytes of UTF-8, or of UTF-16 with a byte order mark.
pub fn read_text(path: &Path, limit: u64) -> Result<String, Error> {
    read_text_from(File::open(path).map_err(Error::file("read", path))?, path, limit)
}

/// The same from `source`, which errors call `path`.
pub(crate) fn read_text_from(source: impl Read, path: &Path, limit: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes).map_err(Error::file("read", path))?;
    Error::check_size(path.display(), bytes.len() as u64, limit)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    match text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        None => Ok(text.into_owned()),
        Some(at) => {
            let line = text[..at].matches('\n').count() + 1;
            Err(Error::bad_file(path, format!("line {line} is not UTF-8 text; save the file as UTF-8")))
        }
    }
}
