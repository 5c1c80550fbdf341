//! Checksums of a code file's pages. They are taken when the whole file is checked, and kept in RAM.

use std::io;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// That of the page with this number in its file.
pub(crate) fn of_page(number: usize, page: &[u8]) -> u32 {
    xxh3_64_with_seed(page, number as u64) as u32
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
        let page = rustix::param::page_size();
        for (at, unit) in (offset..).step_by(self.unit).zip(bytes.chunks(self.unit)) {
            let sum = (at / page..).zip(unit.chunks(page)).fold(0, |sum, (number, it)| sum ^ of_page(number, it));
            if self.sums.get((at - self.range.start) / self.unit) != Some(&sum) {
                return Err(io::Error::other(format!("it is damaged at byte {at}")));
            }
        }
        Ok(())
    }
}
