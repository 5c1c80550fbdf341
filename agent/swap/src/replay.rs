//! Rebuilds pages from frames, newest first.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::LoadError;
use crate::frame::Contents;
use crate::pages::{PAGE, PageSet};
use crate::{diff, frame};

pub(crate) const MALFORMED: LoadError = LoadError::Damaged("a frame is malformed");

/// Picks, from frames that come newest first, those that a replay of the wanted pages needs.
pub(crate) struct Search<'a> {
    wanted: &'a PageSet,
    /// By rank, whether a whole version has turned up.
    found: Vec<bool>,
}

impl<'a> Search<'a> {
    pub fn new(wanted: &'a PageSet) -> Self {
        Self { wanted, found: vec![false; wanted.len()] }
    }

    pub fn needs(&mut self, frame: &Contents) -> bool {
        let mut needed = false;
        self.visit(frame, |_, _| needed = true);
        needed
    }

    /// Gives the rank of each entry that a replay would use, and whether the entry is a whole page.
    pub fn visit(&mut self, frame: &Contents, mut used: impl FnMut(usize, bool)) {
        if !self.wanted.overlaps(frame.bounds()) {
            return;
        }
        for (number, whole) in frame.entries() {
            if let Some(rank) = self.wanted.rank(number).filter(|&rank| !self.found[rank]) {
                self.found[rank] = whole;
                used(rank, whole);
            }
        }
    }
}

/// Keeps each wanted page's differences until its newest whole version turns up, and ignores
/// anything older. So every page is handed over once, in its final state.
pub(crate) struct Replay<'a> {
    wanted: &'a PageSet,
    /// By rank.
    done: Vec<bool>,
    /// By rank, newest first, as ranges of `diff_bytes`.
    diffs: BTreeMap<usize, Vec<Range<usize>>>,
    diff_bytes: Vec<u8>,
    body: Vec<u8>,
}

impl<'a> Replay<'a> {
    pub fn new(wanted: &'a PageSet) -> Self {
        let (done, body) = (vec![false; wanted.len()], vec![0; frame::BODY]);
        Self { wanted, done, diffs: BTreeMap::new(), diff_bytes: Vec::new(), body }
    }

    /// Hands the pages that this frame completes to `out`, as first page number and consecutive pages.
    pub fn feed(&mut self, frame: &[u8], out: &mut dyn FnMut(u64, &[u8])) -> Result<(), LoadError> {
        let is_wanted = |number| self.wanted.rank(number).is_some_and(|rank| !self.done[rank]);
        let entries = frame::unpack(frame, &mut self.body, is_wanted).ok_or(MALFORMED)?;
        let mut complete: Vec<(u64, Range<usize>)> = Vec::new();
        let mut end = 0;
        for &(number, len) in &entries {
            let entry = end..end + usize::from(len);
            end = entry.end;
            let Some(rank) = self.wanted.rank(number).filter(|&rank| !self.done[rank]) else { continue };
            if entry.len() < PAGE {
                let start = self.diff_bytes.len();
                self.diff_bytes.extend_from_slice(&self.body[entry]);
                self.diffs.entry(rank).or_default().push(start..self.diff_bytes.len());
                continue;
            }
            for diff in self.diffs.remove(&rank).into_iter().flatten().rev() {
                diff::apply(&self.diff_bytes[diff], &mut self.body[entry.clone()]).ok_or(MALFORMED)?;
            }
            self.done[rank] = true;
            match complete.last_mut() {
                Some((first, run)) if run.end == entry.start && *first + (run.len() / PAGE) as u64 == number => {
                    run.end = entry.end;
                }
                _ => complete.push((number, entry)),
            }
        }
        for (first, run) in complete {
            out(first, &self.body[run]);
        }
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.done.iter().all(|&done| done)
    }
}
