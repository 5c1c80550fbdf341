//! Moves a guest's pages between its memory and its slot in the store. Both directions block.

use std::io;
use std::time::{Duration, Instant};

use hibernal_sandbox::Guest;
use hibernal_scheduler::SwapOut;
use hibernal_swap::{Interrupt, Run, SaveError, Slot};

use crate::failure::Failure;

/// Why a guest is still in memory, unharmed.
pub struct Refusal {
    /// `None` if the guest was needed.
    pub cause: Option<String>,
    pub retry_after: Option<Duration>,
}

pub struct Swapper {
    pub guest: Box<Guest>,
    pub slot: Slot,
}

impl Swapper {
    /// Copies the dirty pages out, and leaves the guest as it is.
    pub fn save(&mut self, interrupt: &Interrupt) -> Result<SwapOut, Refusal> {
        let began = Instant::now();
        let pages = self.guest.dirty_pages().map_err(|error| Refusal {
            cause: Some(format!("cannot read /proc/self/pagemap: {error}")),
            retry_after: None,
        })?;
        let runs: Vec<_> = pages.into_iter().map(|(address, bytes)| Run { address, bytes }).collect();
        match self.slot.save(&runs, interrupt) {
            Ok(saved) => Ok(SwapOut { took: began.elapsed(), bytes: saved.bytes, written: saved.written }),
            Err(SaveError::Interrupted) => Err(Refusal { cause: None, retry_after: None }),
            Err(error) => Err(Refusal { cause: Some(error.to_string()), retry_after: error.retry_after() }),
        }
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
