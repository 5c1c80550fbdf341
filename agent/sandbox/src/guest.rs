//! One running guest: stepping it, and taking its pages away and back.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use wasmtime::{Trap, WasmBacktrace};
use wasmtime_wasi::I32Exit;

use crate::limits::OverLimit;
use crate::mapping::{blank, discard, set_accessible};
use crate::pager::{Backing, Pager, fill};
use crate::run::Run;
use crate::wait::Shared;
use crate::{Launch, Program, Timers, Wake};

/// Room below a blocked call's deepest frame for the few shallow frames that suspend the fiber.
const STACK_MARGIN: usize = if cfg!(debug_assertions) { 16 << 10 } else { 2 << 10 };

/// How long a guest is taken to be starting.
const START_UP: Duration = Duration::from_secs(1);

/// How a step ended.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// The guest used up its time slice, and wants another.
    Yielded,
    /// The guest waits for a socket, which will use the waker, or for these timers, which are the caller's to keep.
    Blocked(Timers),
    /// The guest is over.
    Ended(End),
}

/// Why a guest is over.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum End {
    #[error("exited with status {0}")]
    Exited(i32),
    #[error("ran out of memory: {0}")]
    OutOfMemory(String),
    #[error("trapped: {cause}")]
    Trapped { cause: String, backtrace: String },
    #[error("was stopped, because its compiled code was damaged on disk: {0}")]
    CodeDamaged(String),
    #[error("was stopped, because its swapped memory could not be restored: {0}")]
    MemoryLost(String),
}

impl End {
    fn of(result: wasmtime::Result<i32>) -> Self {
        let error = match result {
            Ok(status) => return Self::Exited(status),
            Err(error) => error,
        };
        if let Some(I32Exit(status)) = error.downcast_ref() {
            return Self::Exited(*status);
        }
        if let Some(over) = error.downcast_ref::<OverLimit>() {
            return Self::OutOfMemory(over.to_string());
        }
        Self::Trapped {
            cause: error.downcast_ref::<Trap>().map_or_else(|| error.root_cause().to_string(), Trap::to_string),
            backtrace: error.downcast_ref::<WasmBacktrace>().map(crate::backtrace::describe).unwrap_or_default(),
        }
    }
}

/// Measures a guest without disturbing it.
#[derive(Clone)]
pub struct Meter {
    shared: Arc<Shared>,
    program: Arc<Program>,
}

impl Meter {
    /// The RAM that holds the guest's memory and its share of its code.
    pub fn resident_bytes(&self) -> u64 {
        let own = self.memory_bytes();
        if own == 0 { 0 } else { own + self.program.code_share() }
    }

    /// The RAM that holds its memory alone.
    pub fn memory_bytes(&self) -> u64 {
        let (known, from) = self.shared.pager.as_ref().map_or((0, 0), Pager::extent);
        let unknown = |memory: &Range<usize>| self.program.present_bytes(&(memory.start.max(from)..memory.end));
        known + self.shared.memories().iter().map(unknown).sum::<u64>()
    }
}

/// An instance of a [`Program`]. It runs only inside [`Guest::step`].
pub struct Guest {
    /// Owns the store, and with it the memories and the fiber. `None` if the code was damaged from the start.
    run: Option<Run>,
    shared: Arc<Shared>,
    program: Arc<Program>,
    resident: bool,
    /// It was left in the middle of a fault, so wasmtime may still look at its stack.
    abandoned: bool,
    /// Its program's guard still counts the code that only starting needs as in use.
    starting: bool,
}

impl Guest {
    /// Prepares a guest, which its first step instantiates. It may wait for the disk.
    pub fn new(program: Arc<Program>, launch: Launch) -> Self {
        let shared = Shared::new(Arc::downgrade(&program.image), program.is_paged);
        program.image.check_remainder();
        program.add_resident(None);
        let prepare = || shared.enter(|| Run::prepare(program.linked().clone(), launch, shared.clone()));
        let run = program.image.if_intact(prepare).flatten();
        Self { run, shared, starting: true, program, resident: true, abandoned: false }
    }

    /// Runs the guest until it blocks, ends, or has had its time slice.
    ///
    /// # Panics
    /// If its pages are out, or it is over.
    pub fn step(&mut self, waker: &Waker) -> Step {
        assert!(self.resident, "a guest was stepped while its pages were out");
        let (program, shared) = (&self.program, &self.shared);
        let damage = || Step::Ended(End::CodeDamaged(program.image.damage.get().cloned().unwrap_or_default()));
        let step = || {
            let run = self.run.as_mut().expect("an intact program was prepared");
            if self.starting && shared.born.elapsed() > START_UP {
                self.starting = false;
                program.started();
            }
            program.image.recheck(&program.runtime.pagemap);
            *shared.blocked.lock() = None;
            program.runtime.epochs.during(|| shared.enter(|| run.poll(&mut Context::from_waker(waker)).map(End::of)))
        };
        let Some(polled) = program.image.if_intact(step) else { return damage() };
        self.abandoned = polled.is_none();
        match (polled.filter(|_| program.image.damage.get().is_none()), shared.lost()) {
            (None, _) => damage(),
            (_, Some(cause)) => Step::Ended(End::MemoryLost(cause.into())),
            (Some(Poll::Ready(end)), _) => Step::Ended(end),
            (Some(Poll::Pending), _) => match &*shared.blocked.lock() {
                Some(blocked) => Step::Blocked(blocked.timers.clone()),
                None => Step::Yielded,
            },
        }
    }

    /// Frees the store, and with it the memories and all that the guest was given. It may wait for the disk.
    fn free(&mut self) {
        let (memories, stack, image) =
            (self.shared.memories(), self.shared.stack.lock().upgrade(), &self.program.image);
        let Some(mut run) = self.run.take() else { return };
        *self.shared.exported.lock() = 0..0;
        // Damage that showed half way through would leak the rest.
        image.check_tables();
        // The pending host call fails and the fiber unwinds, which reads no guest memory but runs some of the code.
        let unwound = image.if_intact(|| self.shared.enter(|| run.end_call()));
        self.abandoned |= unwound == Some(None);
        if unwound != Some(Some(())) {
            run.forget_call();
            // Freeing may still stop short, so what is large goes first.
            let unused = stack.as_ref().filter(|_| !self.abandoned).map(|stack| stack.range());
            // SAFETY: the guest never runs again, and all of these are still mapped.
            memories.iter().chain(&unused).for_each(|range| unsafe { blank(range) });
            image.give_up();
        }
        self.shared.enter(|| drop(run));
    }

    /// A handle that measures this guest from any thread.
    pub fn meter(&self) -> Meter {
        Meter { shared: self.shared.clone(), program: self.program.clone() }
    }

    /// Whether its pages come back only as it reaches them. [`Guest::dirty_pages`] then leaves out those that have not.
    pub fn is_paged(&self) -> bool {
        self.shared.pager.is_some()
    }

    /// The memory that such a wake is likely to take, for a guest that is paged.
    pub fn likely_bytes(&self, wake: Wake) -> Option<u64> {
        Some(self.shared.pager.as_ref()?.likely_bytes(wake))
    }

    /// Every page that [`Guest::release`] would lose, as ascending runs of an address and the bytes there.
    ///
    /// # Panics
    /// If its pages are out.
    pub fn dirty_pages(&self) -> io::Result<Vec<(u64, &[u8])>> {
        assert!(self.resident, "a guest's pages were read while they were out");
        // SAFETY: the ranges lie in accessible memories, which nothing can change or close while `self` is borrowed.
        let bytes = |run: Range<usize>| unsafe { std::slice::from_raw_parts(run.start as *const u8, run.len()) };
        // A component's memory reads as zeroes once released. A module's may read as its data section.
        let zero_is_free = self.program.is_component();
        let page = rustix::param::page_size();
        let needed =
            |start| !zero_is_free || bytes(start..start + page).as_chunks().0.iter().any(|word| *word != [0; 16]);

        let mut runs = Vec::new();
        for memory in self.shared.memories() {
            let dirty = self.program.runtime.pagemap.dirty(&memory, needed)?;
            runs.extend(dirty.into_iter().map(|run| (run.start as u64, bytes(run))));
        }
        Ok(runs)
    }

    /// Gives the guest's memory, its unused stack and, if no other guest needs them, its code pages back to the
    /// kernel. Its dirty pages are lost, even on error, and must be restored before the next step.
    ///
    /// # Panics
    /// If its pages are already out.
    pub fn release(&mut self) -> io::Result<()> {
        assert!(self.resident, "a guest was released while its pages were out");
        (self.resident, self.starting) = (false, false);
        self.program.remove_resident(true);

        if let Some(frame) = self.shared.blocked.lock().as_ref().map(|blocked| blocked.frame)
            && let Some(stack) = self.shared.stack.lock().upgrade().filter(|stack| stack.range().contains(&frame))
        {
            let page = rustix::param::page_size();
            // SAFETY: the fiber is suspended in a caller of the frame, so the pages well below it are dead.
            unsafe { discard(&(stack.range().start..(frame - STACK_MARGIN) / page * page)) }?;
        }
        // Closed first, a memory is one mapping again, and the kernel can free its page tables too.
        // SAFETY: only a step touches the memory. `resident` keeps steps away until it is restored, and a step's faults
        // lead to the pager. A module has one known memory, which never moves.
        self.shared.memories().iter().try_for_each(|memory| unsafe {
            match &self.shared.pager {
                Some(pager) => pager.close(memory.clone()),
                None => set_accessible(memory, false),
            }?;
            discard(memory)
        })
    }

    /// Takes its pages back from `backing`: all of them, or if it is paged, those that such a wake is likely to use
    /// and that there is room for. On error the guest stays out, and can only be dropped.
    pub fn restore(&mut self, backing: Arc<dyn Backing>, wake: Option<Wake>, has_room: bool) -> io::Result<()> {
        assert!(!self.resident, "a resident guest was restored");
        // First, so that the disk reads code while pages are unpacked.
        self.program.add_resident(wake);
        let restored = match &self.shared.pager {
            Some(pager) => pager.attach(backing, wake, has_room),
            // SAFETY: these are the guest's own memories, which only this exclusive borrow can reach.
            None => unsafe {
                let memories = self.shared.memories();
                memories
                    .iter()
                    .try_for_each(|memory| set_accessible(memory, true))
                    .and_then(|()| fill(&memories, &*backing, &Arc::downgrade(&self.program.image)).map(drop))
            },
        };
        self.program.open_expected();
        // The next step reports damaged code.
        let restored = restored.or_else(|error| if self.program.is_intact() { Err(error) } else { Ok(()) });
        self.resident = restored.is_ok();
        restored.inspect_err(|_| self.program.remove_resident(false))
    }
}

impl Drop for Guest {
    /// It may wait for the disk.
    fn drop(&mut self) {
        if !self.resident {
            self.program.add_resident(None);
        }
        self.free();
        self.shared.pager.iter().for_each(Pager::detach);
        self.program.remove_resident(false);
    }
}
