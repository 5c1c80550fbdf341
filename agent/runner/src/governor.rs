//! Keeps the daemon within its memory: it feeds readings to the scheduler, and evicts and admits as that decides.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_scheduler::{Admission, Memory, Request};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::clock::Clock;
use crate::memory;
use crate::running::Running;

/// The time between readings while any guest is resident, and the least time between two.
const ROUTINE: Duration = Duration::from_secs(1);
const SOONEST: Duration = Duration::from_millis(5);
/// With less room than this, a few time slices could fill it before the next reading.
const NEARLY_FULL: u64 = 256 << 20;
/// With this much room, memory can be spent on guesses.
const SPARE: u64 = 32 << 20;

#[derive(Default)]
struct State {
    admission: Admission<u64>,
    waiting: HashMap<u64, oneshot::Sender<()>>,
    next_id: u64,
    /// The last reading, plus what has been let in since.
    memory: Memory,
    /// The usage at the last reading, and the daemon's anonymous memory at that time.
    read: (u64, u64),
    /// No reading is planned, because no guest was resident.
    dormant: bool,
}

impl State {
    fn take_reading(&mut self, memory: Memory, anonymous: u64) {
        (self.memory, self.read) = (memory, (memory.usage, anonymous));
    }

    fn admit(&mut self, clock: Clock, can_evict: bool) {
        for id in self.admission.admit(clock.now(), &self.memory, can_evict) {
            self.waiting.remove(&id).map(|waiter| waiter.send(()));
        }
    }

    fn is_short(&self) -> bool {
        self.memory.is_short(self.admission.waiting_bytes())
    }
}

struct Inner {
    state: Mutex<State>,
    attention: Notify,
    clock: Clock,
    budget: Option<u64>,
}

pub struct Governor(Arc<Inner>);

/// Leave to take memory. Drop it once the memory is taken.
pub struct Grant {
    governor: Arc<Inner>,
    id: u64,
    bytes: u64,
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut state = self.governor.state.lock();
        state.admission.release(&self.id);
        if state.waiting.remove(&self.id).is_none() {
            state.memory.usage += self.bytes;
        }
        state.admit(self.governor.clock, true);
        if std::mem::take(&mut state.dormant) || state.is_short() {
            self.governor.attention.notify_one();
        }
    }
}

impl Governor {
    pub fn new(clock: Clock, budget: Option<u64>) -> Self {
        let mut state = State::default();
        state.take_reading(memory::read(budget), memory::anonymous());
        Self(Arc::new(Inner { state: Mutex::new(state), attention: Notify::new(), clock, budget }))
    }

    /// Waits for a turn to become resident. While memory is plentiful, a wake-up does not wait at all.
    pub async fn admit(&self, request: Request) -> Grant {
        let (tell, admitted) = oneshot::channel();
        let grant = {
            let mut state = self.0.state.lock();
            let id = state.next_id;
            state.next_id += 1;
            state.waiting.insert(id, tell);
            state.admission.request(id, request, self.0.clock.now());
            state.admit(self.0.clock, true);
            if state.is_short() {
                self.0.attention.notify_one();
            }
            Grant { governor: self.0.clone(), id, bytes: request.bytes }
        };
        let _ = admitted.await;
        grant
    }

    /// Whether `bytes` more are within the limit, counting what guests have taken since the last reading. It is cheap enough to
    /// ask before every time slice.
    pub fn check_room(&self, bytes: u64) -> bool {
        let mut state = self.0.state.lock();
        let (usage, anonymous) = state.read;
        let Some(limit) = state.memory.limit.filter(|limit| limit.saturating_sub(usage + bytes) < NEARLY_FULL) else {
            return true;
        };
        state.memory.usage = (usage + memory::anonymous()).saturating_sub(anonymous);
        if state.is_short() {
            self.0.attention.notify_one();
        }
        state.memory.usage + bytes <= limit
    }

    /// Whether a third of the limit is free, or [`SPARE`].
    pub fn has_spare(&self) -> bool {
        let limit = self.0.state.lock().memory.limit;
        limit.is_none_or(|limit| self.check_room((limit / 3).min(SPARE)))
    }

    /// Whether a few guests could each take `bytes` at once, and leave the daemon room to react.
    pub fn is_modest(&self, bytes: u64) -> bool {
        self.0.state.lock().memory.limit.is_none_or(|limit| bytes <= limit / 8)
    }

    /// A guest has left memory.
    pub fn freed(&self) {
        if self.0.state.lock().is_short() {
            self.0.attention.notify_one();
        }
    }
}

/// Takes readings for ever, but only while they can matter.
pub async fn run(governor: &Governor, resident: impl Fn() -> Vec<Arc<Running>>) {
    let Inner { state, attention, clock, budget } = &*governor.0;
    loop {
        let (anonymous, reading) = (memory::anonymous(), memory::read(*budget));
        let waiting = {
            let mut state = state.lock();
            // From here on a guest that comes in asks for attention, so none is missed by the count below.
            state.take_reading(reading, anonymous);
            state.dormant = true;
            state.admission.waiting_bytes()
        };
        let resident = resident();
        let mut can_evict = true;
        if reading.is_short(waiting) {
            let now = clock.now();
            let candidates = resident.iter().filter_map(|guest| Some((guest, guest.candidate(now)?)));
            let chosen = hibernal_scheduler::evict(&reading, waiting, candidates);
            can_evict = !chosen.is_empty();
            chosen.into_iter().for_each(|guest| guest.evict());
        }
        let next = {
            let mut state = state.lock();
            state.admit(*clock, can_evict);
            state.dormant &= resident.is_empty();
            (!state.dormant).then(|| clock.now() + ROUTINE).into_iter().chain(state.admission.recheck_at()).min()
        };
        drop(resident);

        tokio::time::sleep(SOONEST).await;
        tokio::select! {
            () = attention.notified() => {}
            () = clock.sleep_until(next) => continue,
        }
        // Most wake-ups are housekeeping that is over in a moment, and does not need a reading of its own.
        if !state.lock().is_short() {
            let _ = tokio::time::timeout(ROUTINE, attention.notified()).await;
        }
    }
}
