//! Moves a guest's pages between its memory and its slot in the store. Both directions block.

use std::io;
use std::time::{Duration, Instant};

use hibernal_sandbox::Guest;
use hibernal_scheduler::SwapOut;
use hibernal_swap::{Interrupt, Run, SaveError, Slot, Terms};

use crate::failure::Failure;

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
    pub guest: Box<Guest>,
    pub slot: Slot,
}

impl Swapper {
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
        let dirty = runs.iter().map(|run| run.bytes.len()).sum::<usize>().max(1) as f32;
        let may_rewrite = may_rewrite.map_or(u64::MAX, |share| (share * dirty) as u64);
        let outcome = match self.slot.save_on(&runs, Terms { interrupt, may_rewrite }) {
            Ok(saved) => Ok(SwapOut { took: began.elapsed(), bytes: saved.bytes, written: saved.written }),
            Err(SaveError::Interrupted) => Err(Refusal::Interrupted),
            Err(SaveError::Wear) => Err(Refusal::Wear),
            Err(error) => Err(Refusal::Failed { cause: error.to_string(), retry_after: error.retry_after() }),
        };
        (outcome, self.slot.take_rewritten() as f32 / dirty)
    }

    /// Frees the memory of a guest that has not run since it was saved.
    pub fn release(&mut self) -> Result<(), Failure> {
        self.guest.release().map_err(|error| Failure::internal(format!("cannot release its memory: {error}")))
    }

    pub fn restore(&mut self) -> Result<(), Failure> {
        let restored = self.guest.restore(|write| self.slot.load(write).map(drop).map_err(io::Error::other));
        restored.map_err(|error| Failure::new("SwapLost", format!("its swapped memory could not be restored: {error}")))
    }
}
