//! SHA-256 digests, which name modules.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::str::FromStr;

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::file::FileError;

/// Text that is not a digest.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a digest; write sha256: and 64 hexadecimal digits")]
pub struct InvalidDigest(String);

/// A SHA-256 digest, written `sha256:` and 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    /// The digest of these bytes.
    pub fn of(bytes: &[u8]) -> Self {
        let mut hashing = Hashing::new(());
        hashing.context.update(bytes);
        hashing.finish()
    }

    /// The digest of all that `reader` gives.
    pub fn of_reader(reader: impl Read) -> io::Result<Self> {
        let mut hashing = Hashing::new(io::sink());
        io::copy(&mut BufReader::with_capacity(64 << 10, reader), &mut hashing)?;
        Ok(hashing.finish())
    }

    /// The digest of a file.
    pub fn of_file(path: &Path) -> Result<Self, FileError> {
        File::open(path).and_then(Self::of_reader).map_err(FileError::on("read", path))
    }

    /// Reads the 64 digits alone.
    pub fn from_hex(digits: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(digits, &mut bytes).ok().map(|()| Self(bytes))
    }

    /// The 32 bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The 64 digits alone.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl FromStr for Digest {
    type Err = InvalidDigest;

    fn from_str(text: &str) -> Result<Self, InvalidDigest> {
        text.strip_prefix("sha256:").and_then(Self::from_hex).ok_or_else(|| InvalidDigest(text.into()))
    }
}

impl TryFrom<String> for Digest {
    type Error = InvalidDigest;

    fn try_from(text: String) -> Result<Self, InvalidDigest> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Hashes the bytes that pass through a reader or a writer.
pub struct Hashing<T> {
    inner: T,
    context: Context,
}

impl<T> Hashing<T> {
    /// Starts to hash.
    pub fn new(inner: T) -> Self {
        Self { inner, context: Context::new(&SHA256) }
    }

    /// The digest of what has passed.
    pub fn finish(self) -> Digest {
        Digest(self.context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.context.update(&buffer[..length]);
        Ok(length)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        self.context.update(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABC: &str = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn digests_are_sha256() {
        assert_eq!(Digest::of(b"abc").to_string(), ABC);
        assert_eq!(Digest::of_reader(&b"abc"[..]).unwrap(), ABC.parse().unwrap());
    }

    #[test]
    fn upper_case_digits_as_windows_prints_them_are_the_same_digest() {
        assert_eq!(format!("sha256:{}", ABC[7..].to_uppercase()).parse::<Digest>().unwrap(), Digest::of(b"abc"));
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "sha256:", &ABC[7..], &ABC[..70], "sha256:../../etc/passwd", &ABC.replace("256", "512")] {
            assert!(text.parse::<Digest>().unwrap_err().to_string().contains("is not a digest"), "{text}");
        }
    }
}
