//! Gives the daemon's own unused memory back to the kernel after activity.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// The wait before a trim, which is also the least time between two.
const DELAY: Duration = Duration::from_secs(2);
/// Housekeeping frees little, so it is trimmed after only this often.
const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(30);
/// Threads for blocking work end after ten idle seconds, and only then free what the allocator has cached for them.
const THREADS_END_WITHIN: Duration = Duration::from_secs(12);
/// The most of the daemon's own code that one fault reads, when memory is cramped.
const PIECE_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Trimmer {
    wanted: Notify,
    /// More of the daemon's code has run than housekeeping needs.
    worked: AtomicBool,
}

impl Trimmer {
    /// Something has freed heap memory.
    pub fn after_free(&self) {
        self.wanted.notify_one();
    }

    /// An operator has had outside work, or the daemon has.
    pub fn after_work(&self) {
        self.worked.store(true, Relaxed);
    }
}

/// Trims for ever, but only after activity.
pub(crate) async fn run(trimmer: &Trimmer, all_asleep: impl Fn() -> bool) {
    let Trimmer { wanted, worked } = trimmer;
    let mut trimmed = Instant::now();
    loop {
        if tokio::time::timeout(THREADS_END_WITHIN, wanted.notified()).await.is_err() {
            trim_heap();
            wanted.notified().await;
        }
        tokio::time::sleep(DELAY).await;
        while !worked.load(Relaxed) && trimmed.elapsed() < HOUSEKEEPING_PERIOD {
            tokio::time::sleep(DELAY).await;
        }
        trimmed = Instant::now();
        let quiet = worked.load(Relaxed) && all_asleep();
        trim_heap();
        if quiet {
            worked.store(false, Relaxed);
            unmap_own_code();
        }
    }
}

/// Sets the C allocator up for a small heap. Call it before starting threads.
pub fn configure_heap() {
    // Where the kernel gives huge pages unasked, one byte of a guest's would take 2 MiB.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set the allocator's parameters.
    unsafe {
        // An arena for each thread would keep what that thread freed.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Fixed, or one large buffer would raise it. Below sled's unused histograms, which then take no RAM.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 384 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it releases only memory that the allocator holds free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// When the last operator falls asleep, the daemon lets go of its own code as it does of theirs. The pages that
/// housekeeping needs come back as they are used, and stay.
fn unmap_own_code() {
    own_code().into_iter().for_each(|segment| advise(segment.pages, libc::MADV_DONTNEED));
}

/// Has the executable read back in small pieces. The kernel caches it in large folios, and keeps each whole for one
/// page that is in use, which costs a small cgroup tens of megabytes.
///
/// Recent kernels read ahead in executable mappings whatever they are told, but never past a mapping's end. When memory
/// is tight, each such read pushes out the code that is needed next. So the code is split into many mappings, by advice
/// that has no other effect on a daemon that dumps no core.
pub fn cache_own_code_finely() {
    let piece = PIECE_BYTES.next_multiple_of(rustix::param::page_size());
    for Segment { pages, executable } in own_code() {
        advise(pages.clone(), libc::MADV_RANDOM);
        for start in pages.clone().step_by(2 * piece).filter(|_| executable) {
            advise(start..pages.end.min(start + piece), libc::MADV_DONTDUMP);
        }
    }
    unmap_own_code();
    if let Ok(executable) = std::fs::File::open("/proc/self/exe") {
        let _ = rustix::fs::fadvise(executable, 0, None, rustix::fs::Advice::DontNeed);
    }
}

/// The whole pages of a read-only segment of the executable.
struct Segment {
    pages: Range<usize>,
    executable: bool,
}

fn advise(pages: Range<usize>, advice: libc::c_int) {
    // SAFETY: these are pages of a `Segment`, which come back unchanged from the executable.
    unsafe { libc::madvise(pages.start as *mut _, pages.len(), advice) };
}

/// The executable's code and constants.
fn own_code() -> Vec<Segment> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, found: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the loader passes a valid description, with that many program headers, and our pointer.
        let (base, headers, found) = unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            ((*object).dlpi_addr, headers, &mut *found.cast::<Vec<Segment>>())
        };
        let page = rustix::param::page_size();
        for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0)
        {
            let start = (base + header.p_vaddr) as usize;
            let pages = start.next_multiple_of(page)..(start + header.p_filesz as usize) / page * page;
            found.push(Segment { pages, executable: header.p_flags & libc::PF_X != 0 });
        }
        // The executable comes first, and is the only one that is wanted.
        1
    }

    let mut found = Vec::new();
    // SAFETY: `visit` keeps nothing that it is passed, and `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
