//! Faults that are the disk's doing, and leaving a guest that cannot go on because of one.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::{mem, ptr};

use sjlj2::{JumpPoint, catch_long_jump};

/// Says what a signal at an address means for the thread's current guest, and serves it if it can.
type Serve = fn(libc::c_int, usize) -> Fault;

static SERVE: OnceLock<Serve> = OnceLock::new();
/// For SIGSEGV and SIGBUS, these are wasmtime's.
static EARLIER: [(libc::c_int, OnceLock<libc::sigaction>); 3] =
    [(libc::SIGILL, OnceLock::new()), (libc::SIGSEGV, OnceLock::new()), (libc::SIGBUS, OnceLock::new())];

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

/// Runs `work`, unless it meets a [`Fault::Fatal`]. Then its frames, on this stack and on a fiber's, are left as they
/// are. Rust does not define skipping destructors so, but no other way out runs none of the damaged code. wasmtime keeps
/// a thread-local that points into the fiber's stack, and puts its next call on top of it, so that stack must stay.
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

/// Has `serve` judge faults. `start_wasmtime` makes an engine, and with the first one wasmtime installs its handler.
///
/// wasmtime sees an illegal instruction first, because that is how a guest traps. It sees a bad access second, because
/// it would take a closed page for a trap, and would look into the store of a guest that was left on this thread.
pub(crate) fn install_handler<T, E>(serve: Serve, start_wasmtime: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let install = |(signal, earlier): &(_, OnceLock<_>)| {
        // SAFETY: zeroes are an empty action, and `handle` has the signature that SA_SIGINFO asks for.
        earlier.get_or_init(|| unsafe {
            let [mut action, mut earlier] = mem::zeroed::<[libc::sigaction; 2]>();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK;
            libc::sigaction(*signal, &action, &mut earlier);
            earlier
        });
    };
    SERVE.get_or_init(|| serve);
    install(&EARLIER[0]);
    start_wasmtime().inspect(|_| EARLIER[1..].iter().for_each(install))
}

unsafe extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, context: *mut libc::c_void) {
    type Handler = unsafe extern "C" fn(libc::c_int, *mut libc::siginfo_t, *mut libc::c_void);

    // SAFETY: the kernel describes the signal, and each of ours has an address.
    let address = unsafe { (*info).si_addr() } as usize;
    let earlier = EARLIER.iter().find(|(other, _)| *other == signal).and_then(|(_, earlier)| earlier.get());
    match (SERVE.get().map_or(Fault::Foreign, |serve| serve(signal, address)), earlier) {
        // SAFETY: a guest is current only within `unless_fatal`, whose caller leaks what is skipped. The handlers do
        // not block their signal, so there is no mask to restore.
        (Fault::Fatal, _) => unsafe { JumpPoint::from_raw(EXIT.get()).long_jump(0) },
        // SAFETY: with that flag, the kernel would call the earlier handler in the same way.
        (Fault::Foreign, Some(earlier)) if earlier.sa_flags & libc::SA_SIGINFO != 0 => unsafe {
            mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, info, context);
        },
        // SAFETY: the action is as the kernel gave it. It applies when the fault repeats.
        (Fault::Foreign, Some(earlier)) => _ = unsafe { libc::sigaction(signal, earlier, ptr::null_mut()) },
        (Fault::Served, _) | (Fault::Foreign, None) => {}
    }
}
