//! Faults that are the disk's doing, and leaving a guest that cannot go on because of one.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::{mem, ptr};

use sjlj2::{JumpPoint, catch_long_jump};

use crate::wait::Shared;

const SIGNALS: [libc::c_int; 3] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL];

static EARLIER: OnceLock<[libc::sigaction; 3]> = OnceLock::new();

thread_local! {
    static EXIT: Cell<*mut ()> = const { Cell::new(ptr::null_mut()) };
}

/// What became of a fault.
pub(crate) enum Fault {
    /// It is not for a page of ours.
    Foreign,
    /// The access can be repeated.
    Served,
    /// The page is damaged or unreadable.
    Fatal,
}

/// Runs `work`, unless it meets a [`Fault::Fatal`]. Then all that it was using must be leaked: its frames, on this
/// stack and on a fiber's, are left as they are. Rust does not define skipping destructors so, but no other way out
/// runs none of the damaged code. wasmtime's only hold thread-locals, which its next call stacks on top of.
pub(crate) fn unless_fatal<T>(work: impl FnOnce() -> T) -> Option<T> {
    let work = ManuallyDrop::new(work);
    let outcome = catch_long_jump(|exit| {
        EXIT.set(exit.as_raw());
        ManuallyDrop::into_inner(work)()
    });
    EXIT.set(ptr::null_mut());
    match outcome {
        ControlFlow::Continue(done) => Some(done),
        ControlFlow::Break(_) => None,
    }
}

/// Whether a signal was a fault of the thread's current guest, and has been served. It does not return from a fatal one.
///
/// # Safety
/// `info` is the kernel's description of the signal that is being handled.
#[inline(never)]
pub(crate) unsafe fn serve(signal: libc::c_int, info: *const libc::siginfo_t) -> bool {
    // SAFETY: the caller's promise. Each of these signals has an address.
    let (address, mut fault) = (unsafe { (*info).si_addr() } as usize, Fault::Foreign);
    Shared::with_current(|shared| fault = shared.handle_fault(signal, address));
    match fault {
        // SAFETY: a guest is current only within `unless_fatal`, whose caller leaks what is skipped. The handlers do
        // not block their signal, so there is no mask to restore.
        Fault::Fatal => unsafe { JumpPoint::from_raw(EXIT.get()).long_jump(0) },
        fault => matches!(fault, Fault::Served),
    }
}

/// Call it before wasmtime installs its own handler, which then passes on the faults that are no traps.
pub(crate) fn install_handler() {
    unsafe extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: this is the handler, and the earlier one is as the kernel gave it. That gets the fault when it repeats.
        unsafe {
            if !serve(signal, info)
                && let Some((earlier, at)) = EARLIER.get().zip(SIGNALS.iter().position(|other| *other == signal))
            {
                libc::sigaction(signal, &earlier[at], ptr::null_mut());
            }
        }
    }

    EARLIER.get_or_init(|| {
        // SAFETY: zeroes are an empty action, and `handle` has the signature that SA_SIGINFO asks for.
        let install = |signal| unsafe {
            let [mut action, mut earlier] = mem::zeroed::<[libc::sigaction; 2]>();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, &mut earlier);
            earlier
        };
        SIGNALS.map(install)
    });
}
