//! How a host call that blocks tells the outside what the guest is waiting for.
//!
//! No host call sets a timer of its own. It leaves its deadline here, and the guest's owner chooses when to step it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fault::{self, Fault};
use crate::image::Image;
use crate::mapping::Mapping;
use crate::pager::Pager;

/// What a blocked guest's clock is waiting for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timers {
    /// The earliest deadline of which nothing more is known.
    pub exact: Option<Instant>,
    /// The timers that the guest's runtime describes.
    pub listed: Vec<Timer>,
}

/// One of a guest's timers.
#[derive(Clone, Debug, PartialEq)]
pub struct Timer {
    /// When it is due.
    pub next: Instant,
    /// How long a wait it was set for.
    pub period: Duration,
    /// When the loop that it belongs to last ran, if it belongs to one.
    pub last_tick: Option<Instant>,
    /// A moment that this loop has compared the clock with, and has not yet run after.
    pub awaited: Option<Instant>,
    /// The function that set it.
    pub function: Option<Arc<str>>,
}

/// A host call that is waiting.
pub(crate) struct Blocked {
    pub(crate) timers: Timers,
    /// An address in the call's deepest frame on the fiber.
    pub(crate) frame: usize,
}

/// What a guest's host calls share with its owner, who cannot reach into the store while the fiber holds it.
pub(crate) struct Shared {
    pub(crate) blocked: Mutex<Option<Blocked>>,
    /// When the present step began.
    pub(crate) stepped: Mutex<Instant>,
    /// A component's memories.
    pub(crate) memories: Mutex<Vec<Weak<Mapping>>>,
    /// A module's memory, as it was when the guest last blocked.
    pub(crate) exported: Mutex<Range<usize>>,
    pub(crate) stack: Mutex<Weak<Mapping>>,
    pub(crate) born: Instant,
    /// Its program's code. A guest that is leaked must not keep it.
    image: Weak<Image>,
    /// Without one, all of its pages come back at once.
    pub(crate) pager: Option<Pager>,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Shared>>> = const { RefCell::new(None) };
}

/// The guest's monotonic clock starts here, because Go takes a reading of 0 for a fault.
const CLOCK_START: u64 = 1_000_000_000;

impl Shared {
    pub(crate) fn new(image: Weak<Image>, is_paged: bool) -> Arc<Self> {
        let born = Instant::now();
        Arc::new(Self {
            blocked: Mutex::default(),
            stepped: Mutex::new(born),
            memories: Mutex::default(),
            exported: Mutex::default(),
            stack: Mutex::default(),
            born,
            pager: is_paged.then(|| Pager::new(image.clone())),
            image,
        })
    }

    /// Opens the page that a fault was for, if one of the current guest's guards has it.
    pub(crate) fn serve_fault(signal: libc::c_int, address: usize) -> Fault {
        let mut fault = Fault::Foreign;
        Self::with_current(|shared| fault = shared.handle_fault(signal, address));
        fault
    }

    fn handle_fault(&self, signal: libc::c_int, address: usize) -> Fault {
        let Some(image) = self.image.upgrade() else { return Fault::Foreign };
        let is_in_memory = || self.memories().iter().any(|memory| memory.contains(&address));
        match signal {
            libc::SIGSEGV if self.pager.as_ref().is_some_and(|pager| pager.handle_fault(address)) => Fault::Served,
            // A pointer from a page that was given up.
            libc::SIGSEGV if address < rustix::param::page_size() && image.damage.get().is_some() => Fault::Fatal,
            libc::SIGSEGV => image.handle_fault(address),
            // The kernel has read a page again since it was checked.
            _ if image.addresses.contains(&address) || is_in_memory() => {
                image.damaged(&format!("signal {signal} at one of its pages"));
                Fault::Fatal
            }
            _ => Fault::Foreign,
        }
    }

    /// Why some of the guest's memory did not come back, if that is so.
    pub(crate) fn lost(&self) -> Option<&str> {
        self.pager.as_ref()?.lost()
    }

    /// Runs `work` with this as the thread's current guest. All that touches its program's code or tables does so.
    /// `None` if those are damaged; see [`fault::unless_fatal`].
    pub(crate) fn enter<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Option<T> {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                CURRENT.set(None);
            }
        }

        // This gives the thread a signal stack that is deep enough for the handlers.
        wasmtime::Engine::tls_eager_initialize();
        *self.stepped.lock() = Instant::now();
        CURRENT.set(Some(self.clone()));
        let _leave = Leave;
        fault::unless_fatal(work)
    }

    /// For wasmtime's callbacks, which are not told whose memory they make. Never inlined, because a fiber changes
    /// threads and must not keep a thread-local's address.
    #[inline(never)]
    pub(crate) fn with_current(use_it: impl FnOnce(&Self)) {
        CURRENT.with_borrow(|current| current.as_deref().map(use_it));
    }

    /// The linear memories, in address order.
    pub(crate) fn memories(&self) -> Vec<Range<usize>> {
        let supplied = self.memories.lock();
        let supplied = supplied.iter().filter_map(|memory| Some(memory.upgrade()?.range()));
        let mut memories: Vec<_> = supplied.chain([self.exported.lock().clone()]).collect();
        memories.retain(|memory| !memory.is_empty());
        memories.sort_by_key(|memory| memory.start);
        memories
    }

    /// The guest's monotonic clock, in nanoseconds.
    pub(crate) fn now(&self) -> u64 {
        CLOCK_START + self.born.elapsed().as_nanos() as u64
    }

    /// When that clock reads `nanos`, unless that is beyond any uptime.
    pub(crate) fn instant(&self, nanos: u64) -> Option<Instant> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let age = Duration::from_nanos(nanos.saturating_sub(CLOCK_START));
        (age < CENTURY).then(|| self.born + age)
    }

    /// Blocks the guest until `ready` is. While it is not, `timers` says when it should be asked again.
    ///
    /// Several waits may be pending in one host call. They end together, and the earliest deadline counts.
    pub(crate) async fn wait<T>(
        &self,
        mut timers: impl FnMut() -> Timers,
        mut ready: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> T {
        struct Unblock<'a>(&'a Shared);
        impl Drop for Unblock<'_> {
            fn drop(&mut self) {
                *self.0.blocked.lock() = None;
            }
        }

        let _unblock = Unblock(self);
        poll_fn(|cx| {
            let poll = ready(cx);
            if poll.is_pending() {
                let mut timers = timers();
                let mut blocked = self.blocked.lock();
                timers.exact =
                    blocked.take().and_then(|other| other.timers.exact).into_iter().chain(timers.exact).min();
                *blocked = Some(Blocked { timers, frame: &raw const poll as usize });
            }
            poll
        })
        .await
    }

    /// Blocks the guest until a socket is ready.
    pub(crate) async fn wait_for<T>(&self, ready: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        self.wait(Timers::default, ready).await
    }
}
