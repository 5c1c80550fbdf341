//! The clock that interrupts running guests. It stops while none runs, so that an idle host uses no CPU.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use wasmtime::Engine;

/// A guest that has run this long yields at the next tick.
pub(crate) const SLICE: Duration = Duration::from_millis(2);

#[derive(Default)]
struct State {
    running: AtomicUsize,
    stopped: AtomicBool,
}

pub(crate) struct Epochs {
    state: Arc<State>,
    thread: Thread,
}

impl Epochs {
    pub(crate) fn start(engines: [Engine; 2]) -> io::Result<Self> {
        let state = Arc::new(State::default());
        let ticking = state.clone();
        let thread = thread::Builder::new().name("epoch".into()).spawn(move || {
            let _essential = hibernal_base::Essential("the clock that interrupts guests");
            while !ticking.stopped.load(SeqCst) {
                if ticking.running.load(SeqCst) == 0 {
                    thread::park();
                }
                thread::sleep(SLICE);
                engines.iter().for_each(Engine::increment_epoch);
            }
        })?;
        Ok(Self { state, thread: thread.thread().clone() })
    }

    /// Keeps the clock going during `run`.
    pub(crate) fn during<T>(&self, run: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a State);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.running.fetch_sub(1, SeqCst);
            }
        }

        if self.state.running.fetch_add(1, SeqCst) == 0 {
            self.thread.unpark();
        }
        let _leave = Leave(&self.state);
        run()
    }
}

impl Drop for Epochs {
    fn drop(&mut self) {
        self.state.stopped.store(true, SeqCst);
        self.thread.unpark();
    }
}
