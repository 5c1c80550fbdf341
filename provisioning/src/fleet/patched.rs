//! A file with changes that stay in memory, so that an image is never altered and no secret reaches a temporary file.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

/// The unit of changes and of copying. A multiple of every sector size.
pub const CHUNK: u64 = 1 << 20;

/// A file and the chunks that differ from it.
pub struct Patched {
    file: File,
    size: u64,
    changed: BTreeMap<u64, Vec<u8>>,
}

/// A part of a [`Patched`] file, as a stream of its own.
pub struct Window<'a> {
    whole: &'a mut Patched,
    range: Range<u64>,
    position: u64,
}

impl Patched {
    /// The first `size` bytes of `file`, unchanged.
    pub fn new(file: File, size: u64) -> Self {
        Self { file, size, changed: BTreeMap::new() }
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The chunk that starts at `offset`. Only the last is shorter than [`CHUNK`].
    pub fn chunk(&self, offset: u64) -> io::Result<Vec<u8>> {
        self.changed.get(&offset).cloned().map_or_else(|| read_chunk(&self.file, offset, self.size), Ok)
    }

    /// The bytes in `range`, which must be inside the file.
    pub fn window(&mut self, range: Range<u64>) -> Window<'_> {
        Window { whole: self, range, position: 0 }
    }
}

/// The chunk at `offset` in the first `size` bytes of `file`.
pub fn read_chunk(mut file: &File, offset: u64, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; CHUNK.min(size - offset) as usize];
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

impl Window<'_> {
    /// The chunk at the position, and the part of it that up to `wanted` bytes take. Moves past them.
    fn advance(&mut self, wanted: usize) -> Option<(u64, Range<usize>)> {
        let at = self.range.start.checked_add(self.position).filter(|at| *at < self.range.end)?;
        let within = at % CHUNK;
        let length = (wanted as u64).min(CHUNK - within).min(self.range.end - at);
        self.position += length;
        Some((at - within, within as usize..(within + length) as usize))
    }
}

impl Read for Window<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some((offset, part)) = self.advance(buffer.len()) else { return Ok(0) };
        let buffer = &mut buffer[..part.len()];
        if let Some(chunk) = self.whole.changed.get(&offset) {
            buffer.copy_from_slice(&chunk[part]);
        } else {
            self.whole.file.seek(SeekFrom::Start(offset + part.start as u64))?;
            self.whole.file.read_exact(buffer)?;
        }
        Ok(buffer.len())
    }
}

impl Write for Window<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((offset, part)) = self.advance(bytes.len()) else { return Ok(0) };
        let Patched { file, size, changed } = self.whole;
        let chunk = match changed.entry(offset) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(read_chunk(file, offset, *size)?),
        };
        let length = part.len();
        chunk[part].copy_from_slice(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Window<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => (self.range.end - self.range.start).checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_acts_as_a_copy_would_and_leaves_the_file_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        let original: Vec<u8> = (0..3 * CHUNK + 512).map(|_| random.u8(..)).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&original).unwrap();
        let (mut copy, size) = (original.clone(), original.len() as u64);
        let mut patched = Patched::new(file.try_clone().unwrap(), size);
        let mut window = patched.window(1000..size - 100);
        for _ in 0..200 {
            let at = random.usize(1..=3) * CHUNK as usize - random.usize(..5000);
            let mut bytes = vec![random.u8(..); random.usize(..5000).min(copy.len() - 100 - at)];
            window.seek(SeekFrom::Start(at as u64 - 1000)).unwrap();
            if random.u8(..4) == 0 {
                window.write_all(&bytes).unwrap();
                copy[at..][..bytes.len()].copy_from_slice(&bytes);
            } else {
                window.read_exact(&mut bytes).unwrap();
                assert_eq!(bytes, copy[at..][..bytes.len()]);
            }
        }
        window.seek(SeekFrom::End(0)).unwrap();
        assert!(window.write_all(b"past the end").is_err());
        assert!((0..4).flat_map(|chunk| patched.chunk(chunk * CHUNK).unwrap()).eq(copy));
        assert!((0..4).flat_map(|chunk| read_chunk(&file, chunk * CHUNK, size).unwrap()).eq(original));
    }
}
