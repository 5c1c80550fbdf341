//! Reads the list of timers that a guest's runtime gives to `report_timers` before it blocks.
//!
//! Whatever does not add up leaves the guest's own deadline exact. `docs/writing-operators.md` has the layout.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::abi::{Errno, Mem, Outcome, u32_at, u64_at};
use crate::wait::Shared;
use crate::{Timer, Timers};

const ENTRY_BYTES: usize = 40;
const MAX_ENTRIES: u32 = 2048;
/// So much of a name is read, with its type arguments, and so much is kept.
const MAX_NAME_BYTES: u32 = 16 << 10;
const KEPT_NAME_BYTES: usize = 256;
/// So many functions' names are kept. Timers of any others have none.
const MAX_NAMES: usize = 256;

#[derive(Default)]
pub(super) struct TimerReport {
    at: u32,
    count: u32,
    /// By address and length.
    names: BTreeMap<(u32, u32), Arc<str>>,
}

impl TimerReport {
    /// Notes where the list is. It is read only if the guest does block.
    pub(super) fn locate(&mut self, at: u32, count: u32) -> Outcome {
        (self.at, self.count) = (at, if count <= MAX_ENTRIES { count } else { 0 });
        if self.count == count { Ok(()) } else { Err(Errno::Invalid) }
    }

    /// The timers of a guest that asked to be woken when its clock reads `deadline`.
    pub(super) fn timers(&mut self, mem: &Mem, shared: &Shared, deadline: u64) -> Option<Timers> {
        let entries = mem.slice(self.at, self.count as usize * ENTRY_BYTES).ok()?.as_chunks::<ENTRY_BYTES>().0;
        // The guest turned its earliest timer into a delay a moment before it called, so that one is not later.
        entries.iter().find(|entry| (1..=deadline).contains(&u64_at(&entry[..], 0)))?;
        let moment = |nanos: u64| shared.instant(nanos).filter(|_| nanos > 0);
        let listed = entries.iter().filter(|entry| u64_at(&entry[..], 0) > 0).filter_map(|entry| {
            Some(Timer {
                next: moment(u64_at(entry, 0).max(deadline))?,
                period: Duration::from_nanos(u64_at(entry, 8)),
                last_tick: moment(u64_at(entry, 16)),
                awaited: moment(u64_at(entry, 24)),
                function: self.name(mem, u32_at(entry, 32), u32_at(entry, 36).min(MAX_NAME_BYTES)),
            })
        });
        Some(Timers { exact: None, listed: listed.collect() })
    }

    fn name(&mut self, mem: &Mem, at: u32, bytes: u32) -> Option<Arc<str>> {
        if bytes > 0 && self.names.len() < MAX_NAMES && !self.names.contains_key(&(at, bytes)) {
            self.names.insert((at, bytes), shorten(&String::from_utf8_lossy(mem.slice(at, bytes as usize).ok()?)));
        }
        self.names.get(&(at, bytes)).cloned()
    }
}

/// The name as Go's stack traces give it, with `[...]` for any type arguments.
fn shorten(name: &str) -> Arc<str> {
    let generic = name.split_once('[').and_then(|(start, rest)| Some((start, rest.rsplit_once(']')?.1)));
    let name = generic.map_or_else(|| name.into(), |(start, end)| format!("{start}[...]{end}"));
    name[..name.floor_char_boundary(KEPT_NAME_BYTES)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    /// The address and the length of the name at the start of the memory.
    const NAMED: u64 = 8 << 32;
    const ENTRIES: [[u64; 5]; 2] = [[3 * SECOND, SECOND, 2 * SECOND, 9 * SECOND, NAMED], [90 * SECOND, 0, 0, 0, 0]];

    fn memory() -> Vec<u8> {
        [b"main.run".to_vec(), ENTRIES.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect()].concat()
    }

    fn read(mut memory: Vec<u8>, shared: &Shared, deadline: u64) -> Option<Timers> {
        let mut report = TimerReport::default();
        report.locate(8, 2).unwrap();
        report.timers(&Mem(&mut memory), shared, deadline)
    }

    #[test]
    fn each_timer_is_read_with_its_function() {
        let shared = Shared::new(Default::default(), false);
        let at = |seconds| shared.instant(seconds * SECOND);
        let listed = read(memory(), &shared, 3 * SECOND).unwrap().listed;
        let facts = |timer: &Timer| (Some(timer.next), timer.last_tick, timer.awaited, timer.function.clone());
        assert_eq!(facts(&listed[0]), (at(3), at(2), at(9), Some("main.run".into())));
        assert_eq!(facts(&listed[1]), (at(90), None, None, None));
    }

    #[test]
    fn a_name_loses_its_type_arguments_before_it_is_cut() {
        let fields = "Names []string; ".repeat(50);
        assert_eq!(&*shorten(&format!("q.(*Typed[go.shape.struct {{ {fields} }}]).loop")), "q.(*Typed[...]).loop");
        assert_eq!(&*shorten("q.newQueue[go.shape.string]"), "q.newQueue[...]");
        assert_eq!(*shorten(&"世".repeat(100)), "世".repeat(85));
    }

    #[test]
    fn a_deadline_that_no_timer_explains_stays_exact() {
        assert_eq!(read(memory(), &Shared::new(Default::default(), false), 2 * SECOND), None);
        assert_eq!(TimerReport::default().locate(0, MAX_ENTRIES + 1), Err(Errno::Invalid));
    }
}
