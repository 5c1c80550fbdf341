//! What a loaded module has on disk: its code file and its tables. No page of them is used before it is checked.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustix::mm::{Advice, MprotectFlags, mprotect};

use crate::checksums::{Checksums, Remainder};
use crate::fault::Fault;
use crate::guard::Guard;
use crate::pagemap::Pagemap;
use crate::tables::Tables;
use crate::{Wake, mapping};

/// How often a running guest looks for code that the kernel has dropped, and would read back unchecked.
const RECHECK_EVERY: Duration = Duration::from_secs(1);

/// Changes when a file is written to.
#[derive(PartialEq)]
pub(crate) struct Stamp(u64, i64, i64);

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self(metadata.len(), metadata.mtime(), metadata.mtime_nsec())
    }
}

pub(crate) struct Image {
    pub(crate) file: File,
    pub(crate) stamp: Stamp,
    /// Where the whole file is mapped.
    pub(crate) addresses: Range<usize>,
    pub(crate) text: Range<usize>,
    pub(crate) checksums: Checksums,
    /// With the time at which it was last checked.
    pub(crate) remainder: Mutex<(Remainder, Instant)>,
    pub(crate) guard: Mutex<Guard>,
    pub(crate) tables: Option<Mutex<Tables>>,
    pub(crate) rechecked: Mutex<Instant>,
    /// Which addresses of a guest's memory, counted from its start, are a view of the file, and from where in it.
    pub(crate) data: OnceLock<Option<(Range<usize>, usize)>>,
    pub(crate) damage: OnceLock<String>,
    /// Shared by all that rely on the tables.
    pub(crate) users: RwLock<()>,
}

impl Image {
    /// Whether nothing is known to be wrong. Deleting or replacing the file is harmless; writing to it is not.
    pub(crate) fn is_intact(&self) -> bool {
        if !self.file.metadata().is_ok_and(|metadata| Stamp::of(&metadata) == self.stamp) {
            self.damaged(&"it has been written to");
        }
        self.damage.get().is_none()
    }

    /// Runs `work`, which may rely on the code and the tables, unless they are known to be damaged.
    pub(crate) fn if_intact<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let _using = self.users.read();
        self.is_intact().then(work)
    }

    /// Brings back all of the tables, and so finds any damage to them.
    pub(crate) fn check_tables(&self) {
        self.tables.iter().for_each(|tables| tables.lock().reach(None).unwrap_or_else(|error| self.damaged(&error)));
    }

    /// Lets the stores of a damaged program be freed, whatever is left of its tables.
    pub(crate) fn give_up(&self) {
        let _alone = self.users.write();
        // SAFETY: all other use of the tables is within `if_intact`, which has ended and will not begin again.
        self.tables
            .iter()
            .filter(|_| self.damage.get().is_some())
            .for_each(|tables| unsafe { tables.lock().give_up() });
    }

    pub(crate) fn damaged(&self, cause: &dyn std::fmt::Display) {
        self.damage.get_or_init(|| cause.to_string());
    }

    /// Maps and checks the pages at `addresses`, which are a view of the file from `offset` on. Only a lack of memory
    /// makes the kernel drop them again.
    ///
    /// # Safety
    /// They are readable, and nothing writes to them meanwhile.
    pub(crate) unsafe fn check(&self, addresses: Range<usize>, offset: usize) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let bytes = || unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) };
        let mapped = mapping::populate(&addresses, Advice::LinuxPopulateRead);
        mapped.and_then(|()| self.checksums.check(offset, bytes())).inspect_err(|error| self.damaged(error))
    }

    /// Checks closed pages of the text. Until the guard opens them they have this `access`.
    fn check_text(&self, addresses: Range<usize>, access: MprotectFlags) -> io::Result<()> {
        // SAFETY: the program keeps the text mapped, and it is never written to.
        unsafe {
            mprotect(addresses.start as *mut _, addresses.len(), access)?;
            self.check(addresses.clone(), addresses.start - self.addresses.start)
        }
    }

    pub(crate) fn handle_fault(&self, address: usize) -> Fault {
        let reached = if self.text.contains(&address) {
            self.guard
                .lock()
                .reach(address..address + 1, &mut |run| self.check_text(run, MprotectFlags::READ))
                .map(drop)
        } else if let Some(mut tables) = self.tables.as_ref().map(Mutex::lock).filter(|it| it.surrounds(address)) {
            tables.reach(Some(address))
        } else {
            return Fault::Foreign;
        };
        reached.inspect_err(|error| self.damaged(error)).map_or(Fault::Fatal, |()| Fault::Served)
    }

    /// Checks what wasmtime is about to read in order to start a guest, unless that was done a moment ago.
    pub(crate) fn check_remainder(&self) {
        let (remainder, checked) = &mut *self.remainder.lock();
        if checked.elapsed() >= RECHECK_EVERY {
            remainder.check(&self.file).unwrap_or_else(|error| self.damaged(&error));
            *checked = Instant::now();
        }
    }

    pub(crate) fn expect(&self, wake: Wake) {
        self.guard.lock().expect(wake);
    }

    /// Checks and opens the code that the wake is expected to use. Any other is checked when it is reached.
    /// No guest may be running, because the pages are executable while they are checked. That saves changing them twice.
    pub(crate) fn open_expected(&self) {
        let access = MprotectFlags::READ | MprotectFlags::EXEC;
        let _ = self.guard.lock().open_expected(&mut |run| self.check_text(run, access));
        *self.rechecked.lock() = Instant::now();
    }

    /// Closes the code that is no longer in memory, unless that was done a moment ago.
    pub(crate) fn recheck(&self, pagemap: &Pagemap) {
        let Some(mut rechecked) = self.rechecked.try_lock().filter(|at| at.elapsed() >= RECHECK_EVERY) else { return };
        *rechecked = Instant::now();
        let _ = self.guard.lock().close_absent(&pagemap.present(&self.text).unwrap_or_default());
    }

    /// Unmaps the code. What is still in use comes back.
    pub(crate) fn close_code(&self) {
        // Held throughout, or a page that another guest has just opened would be unmapped, and come back unchecked.
        let mut guard = self.guard.lock();
        // SAFETY: the program keeps the text mapped, and only guests run it.
        let _ = unsafe { guard.close(self.text.clone()) };
        // SAFETY: it is an unmodified mapping of a file, so its pages come back from there.
        let _ = unsafe { mapping::discard(&self.addresses) };
    }

    /// The addresses of `memory` that began as a view of the file, and their place in it. wasmtime does not tell.
    pub(crate) fn data_view(&self, memory: &Range<usize>) -> io::Result<Option<(Range<usize>, usize)>> {
        if self.data.get().is_none() {
            let maps = BufReader::new(hibernal_base::wait_out(|| File::open("/proc/self/maps"))?);
            let mut views = maps.lines().map_while(Result::ok).filter_map(|line| file_mapping(&line));
            let view = views.find(|(addresses, _)| memory.contains(&addresses.start));
            self.data.get_or_init(|| view.map(|(it, offset)| (it.start - memory.start..it.end - memory.start, offset)));
        }
        let view = self.data.get().cloned().flatten();
        Ok(view.map(|(within, offset)| (memory.start + within.start..memory.start + within.end, offset)))
    }
}

/// The addresses and the offset in a line of `/proc/self/maps`, if a file is mapped there.
fn file_mapping(line: &str) -> Option<(Range<usize>, usize)> {
    let [start, end, _, offset, _, inode, ..] =
        line.splitn(2, '-').flat_map(str::split_whitespace).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let number = |text| usize::from_str_radix(text, 16).ok().filter(|_| inode != "0");
    Some((number(start)?..number(end)?, number(offset)?))
}
