//! Checksums of a code file's pages. They are taken when the whole file is checked, and kept in RAM.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// That of the page with this number in its file.
pub(crate) fn of_page(number: usize, page: &[u8]) -> u32 {
    xxh3_64_with_seed(page, number as u64) as u32
}

/// That of the pages of a file from `offset` on.
fn of_pages(offset: usize, bytes: &[u8]) -> u32 {
    let page = rustix::param::page_size();
    (offset / page..).zip(bytes.chunks(page)).fold(0, |sum, (number, it)| sum ^ of_page(number, it))
}

/// One checksum for all of a file's whole pages but its text: a guest's initial data, and what describes its traps.
pub(crate) struct Remainder {
    ranges: [Range<usize>; 2],
    sum: u32,
}

impl Remainder {
    /// As for [`Checksums::new`].
    pub(crate) fn new(pages: &[u32], text: Range<usize>) -> Self {
        let page = rustix::param::page_size();
        let others = pages[..text.start / page].iter().chain(&pages[text.end / page..]);
        Self { sum: others.fold(0, |sum, page| sum ^ page), ranges: [0..text.start, text.end..pages.len() * page] }
    }

    /// Reads it all, and fails unless it is as it was.
    pub(crate) fn check(&self, file: &File) -> io::Result<()> {
        const READ_BYTES: usize = 64 << 10;
        let (mut buffer, mut sum) = (vec![0; READ_BYTES], 0);
        for range in &self.ranges {
            for start in range.clone().step_by(READ_BYTES) {
                let part = &mut buffer[..READ_BYTES.min(range.end - start)];
                hibernal_base::wait_out(|| file.read_exact_at(part, start as u64))?;
                sum ^= of_pages(start, part);
            }
        }
        if sum == self.sum { Ok(()) } else { Err(io::Error::other("its data is damaged")) }
    }
}

/// One checksum for each unit of a range of a file.
pub(crate) struct Checksums {
    range: Range<usize>,
    unit: usize,
    sums: Box<[u32]>,
}

impl Checksums {
    /// `pages` has one for each whole page of the file. `range` and `unit` are in bytes, and whole pages.
    pub(crate) fn new(pages: &[u32], range: Range<usize>, unit: usize) -> Self {
        let page = rustix::param::page_size();
        let units = pages[range.start / page..range.end / page].chunks(unit / page);
        Self { sums: units.map(|pages| pages.iter().fold(0, |sum, page| sum ^ page)).collect(), range, unit }
    }

    /// Fails unless `bytes`, which are whole units of the file from `offset` on, are as they were.
    pub(crate) fn check(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        for (at, unit) in (offset..).step_by(self.unit).zip(bytes.chunks(self.unit)) {
            if self.sums.get((at - self.range.start) / self.unit) != Some(&of_pages(at, unit)) {
                return Err(io::Error::other(format!("it is damaged at byte {at}")));
            }
        }
        Ok(())
    }
}
