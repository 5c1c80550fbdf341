//! Gives the daemon's own unused memory back to the kernel after activity.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;

/// The wait before a trim, which is also the least time between two.
const DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Wanted {
    trim: Notify,
    started: AtomicBool,
}

pub struct Trimmer(Arc<Wanted>);

impl Trimmer {
    pub fn start() -> Self {
        let wanted = Arc::new(Wanted::default());
        let trimmer = Self(wanted.clone());
        tokio::spawn(async move {
            loop {
                wanted.trim.notified().await;
                tokio::time::sleep(DELAY).await;
                trim_heap();
                if wanted.started.swap(false, Relaxed) {
                    unmap_own_code();
                }
            }
        });
        trimmer
    }

    /// Something has freed heap memory.
    pub fn after_free(&self) {
        self.0.trim.notify_one();
    }

    /// Code has run that is needed only to start things.
    pub fn after_start(&self) {
        self.0.started.store(true, Relaxed);
        self.after_free();
    }
}

/// Sets the C allocator up for a small heap. Call it before starting threads.
pub fn configure_heap() {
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

fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it releases only memory that the allocator holds free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Unmaps the pages of the executable's code and constants. Those that steady running needs come back as they are
/// used; most of what starting touched does not.
fn unmap_own_code() {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the loader passes a valid description, with that many program headers.
        let (base, headers) = unsafe {
            ((*object).dlpi_addr, std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()))
        };
        let page = rustix::param::page_size() as u64;
        for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0)
        {
            let start = (base + header.p_vaddr).next_multiple_of(page);
            let bytes = ((base + header.p_vaddr + header.p_filesz) / page * page).saturating_sub(start);
            // SAFETY: whole pages of a read-only segment, which come back unchanged from the executable.
            unsafe { libc::madvise(start as *mut _, bytes as usize, libc::MADV_DONTNEED) };
        }
        // The executable comes first, and is the only one that is wanted.
        1
    }

    // SAFETY: `visit` keeps nothing that it is passed.
    unsafe { libc::dl_iterate_phdr(Some(visit), std::ptr::null_mut()) };
}
