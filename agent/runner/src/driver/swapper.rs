//! Moves a guest's pages between its memory and its slot in the store. Both directions block.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_api::{Failure, Reason};
use hibernal_sandbox::{Backing, Guest, Wake};
use hibernal_scheduler::SwapOut;
use hibernal_swap::{Interrupt, Run, SaveError, Slot, Terms};
use parking_lot::Mutex;

/// Why a guest is still in memory, unharmed.
pub enum Refusal {
    /// It was needed.
    Interrupted,
    /// The sleep is not worth the writes.
    Wear,
    Failed {
        cause: String,
        retry_after: Option<Duration>,
    },
}

pub struct Swapper {
    pub guest: ManuallyDrop<Box<Guest>>,
    slot: Arc<SharedSlot>,
    /// The size of the pages in the slot.
    saved_bytes: u64,
}

/// A running guest reads from it, and a save writes to it. Those never overlap.
struct SharedSlot(Mutex<Slot>);

impl Backing for SharedSlot {
    fn load(&self, ranges: &[Range<u64>], write: &mut dyn FnMut(u64, &[u8])) -> io::Result<()> {
        self.0.lock().load_within(ranges, write).map(drop).map_err(io::Error::other)
    }
}

impl Swapper {
    pub fn new(guest: Box<Guest>, slot: Slot) -> Self {
        Self { guest: ManuallyDrop::new(guest), slot: Arc::new(SharedSlot(Mutex::new(slot))), saved_bytes: 0 }
    }

    /// Copies the dirty pages out, and leaves the guest as it is. It may write the share `may_rewrite` of them again,
    /// and also gives the share that it did.
    pub fn save(&mut self, interrupt: &Interrupt, may_rewrite: Option<f32>) -> (Result<SwapOut, Refusal>, f32) {
        let began = Instant::now();
        let pages = match self.guest.dirty_pages() {
            Ok(pages) => pages,
            Err(error) => {
                let cause = format!("cannot read /proc/self/pagemap: {error}");
                return (Err(Refusal::Failed { cause, retry_after: None }), 0.0);
            }
        };
        let runs: Vec<_> = pages.into_iter().map(|(address, bytes)| Run { address, bytes }).collect();
        let (partial, mut slot) = (self.guest.is_paged(), self.slot.0.lock());
        let held: u64 = runs.iter().map(|run| run.bytes.len() as u64).sum();
        let dirty = held.max(if partial { self.saved_bytes } else { 1 }).max(1) as f32;
        let may_rewrite = may_rewrite.map_or(u64::MAX, |share| (share * dirty) as u64);
        let outcome = match slot.save_on(&runs, Terms { interrupt, may_rewrite, partial }) {
            Ok(saved) => {
                self.saved_bytes = saved.bytes;
                Ok(SwapOut { took: began.elapsed(), bytes: saved.bytes, written: saved.written })
            }
            Err(SaveError::Interrupted) => Err(Refusal::Interrupted),
            Err(SaveError::Wear) => Err(Refusal::Wear),
            Err(error) => Err(Refusal::Failed { cause: error.to_string(), retry_after: error.retry_after() }),
        };
        (outcome, slot.take_rewritten() as f32 / dirty)
    }

    /// Frees the memory of a guest that has not run since it was saved.
    pub fn release(&mut self) -> Result<(), Failure> {
        self.guest.release().map_err(|error| Failure::internal(format!("cannot release its memory: {error}")))
    }

    pub fn restore(&mut self, wake: Option<Wake>, has_room: bool) -> Result<(), Failure> {
        let restored = self.guest.restore(self.slot.clone(), wake, has_room);
        restored.map_err(|error| {
            Failure::new(Reason::SwapLost, format!("its swapped memory could not be restored: {error}"))
        })
    }
}

impl Drop for Swapper {
    /// Taking a guest apart reads its code, so it is kept off the threads that other guests need.
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let guest = unsafe { ManuallyDrop::take(&mut self.guest) };
        tokio::task::spawn_blocking(move || drop(guest));
    }
}
