//! Measures how fast a disk commits writes.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::extents::{self, BLOCK};

/// How many blocks are rewritten in turn. They lie 1 MiB apart.
const BLOCKS: u64 = 16;
/// More commits than a disk that is throttled to a platter's rate lets through in one burst.
const RUN: usize = 32;
/// Two runs, so that one stall cannot spoil both.
const COMMITS: usize = 2 * RUN;
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// How long the disk takes to commit one block. Other load only ever adds to that, so both figures lean low.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Latency {
    /// The lower quartile.
    pub(crate) single: Duration,
    /// The mean of the fastest [`RUN`] commits in a row.
    pub(crate) sustained: Duration,
}

impl Latency {
    /// Sums up what [`time_commits`] gave.
    pub(crate) fn of(times: &[Duration]) -> Self {
        let run = RUN.min(times.len());
        let fastest = times.windows(run).map(|times| times.iter().sum::<Duration>()).min().unwrap_or_default();
        let mut sorted = times.to_vec();
        sorted.sort();
        Self { single: sorted[sorted.len() / 4], sustained: fastest / run as u32 }
    }
}

/// Times at least two commits to a new file at `path`. No time passes between them uncounted.
///
/// Only rewrites are timed. A first write also commits the file system's journal, which on a busy machine measures
/// the processor.
pub(crate) fn time_commits(path: &Path) -> io::Result<Vec<Duration>> {
    let file = extents::create(path)?;
    let write = |number: u64, byte| file.write_all_at(&[byte; BLOCK as usize], (number % BLOCKS) << 20);
    (0..BLOCKS).try_for_each(|number| write(number, 0x5a))?;
    file.sync_all()?;
    let (began, mut spent, mut times) = (Instant::now(), Duration::ZERO, Vec::new());
    while times.len() < 2 || (times.len() < COMMITS && spent < TIME_LIMIT) {
        write(times.len() as u64, 0x80 | times.len() as u8)?;
        file.sync_data()?;
        let time = began.elapsed() - spent;
        spent += time;
        times.push(time);
    }
    Ok(times)
}

/// What [`time_commits`] wrote in order to give `times`.
pub(crate) fn bytes_written(times: &[Duration]) -> u64 {
    (BLOCKS + times.len() as u64) * BLOCK
}
