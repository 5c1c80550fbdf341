//! Asks the kernel which pages of a range hold private data.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// `/proc/self/pagemap`, which has eight bytes for each page.
pub(crate) struct Pagemap(File);

impl Pagemap {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    /// The runs of pages in `range` that exist nowhere else: in RAM or in the kernel's swap, and backed by no file.
    pub(crate) fn dirty(&self, range: &Range<usize>, keep: impl Fn(usize) -> bool) -> io::Result<Vec<Range<usize>>> {
        self.runs(range, |address, entry| entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0 && keep(address))
    }

    /// The runs of pages in `range` that count towards this process's resident size.
    pub(crate) fn present(&self, range: &Range<usize>) -> io::Result<Vec<Range<usize>>> {
        self.runs(range, |_, entry| entry & PRESENT != 0)
    }

    fn runs(&self, range: &Range<usize>, wanted: impl Fn(usize, u64) -> bool) -> io::Result<Vec<Range<usize>>> {
        let page = rustix::param::page_size();
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut buffer = [[0; 8]; 512];
        for start in range.clone().step_by(buffer.len() * page) {
            let count = buffer.len().min((range.end - start).div_ceil(page));
            self.0.read_exact_at(buffer[..count].as_flattened_mut(), (start / page * 8) as u64)?;
            let entries = (start..).step_by(page).zip(&buffer[..count]);
            for (address, _) in entries.filter(|(address, entry)| wanted(*address, u64::from_ne_bytes(**entry))) {
                match runs.last_mut() {
                    Some(run) if run.end == address => run.end += page,
                    _ => runs.push(address..address + page),
                }
            }
        }
        Ok(runs)
    }
}
