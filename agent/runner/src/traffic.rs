//! Tells the scheduler of a guest's traffic, and remembers where the latest came from.

use std::sync::Arc;

use hibernal_gateway::Activity;
use hibernal_scheduler::{Schedule, Time};
use parking_lot::Mutex;

use crate::clock::Clock;
use crate::trim::Trimmer;

#[derive(Clone, Copy)]
pub enum Source {
    Api,
    /// A connection to this port of the guest's.
    Inbound(u16),
    Outbound,
}

pub struct Traffic {
    pub clock: Clock,
    trimmer: Arc<Trimmer>,
    pub schedule: Mutex<Schedule>,
    latest: Mutex<Option<(Source, Time)>>,
}

impl Traffic {
    pub fn new(clock: Clock, trimmer: Arc<Trimmer>, schedule: Schedule) -> Self {
        Self { clock, trimmer, schedule: Mutex::new(schedule), latest: Mutex::default() }
    }

    pub fn work(&self, source: Source) {
        self.schedule.lock().work(self.note(source));
        self.trimmer.after_work();
    }

    pub fn api(&self, activity: Activity) {
        match activity {
            Activity::Work => self.work(Source::Api),
            Activity::Poll => self.schedule.lock().polled(self.note(Source::Api)),
            Activity::Upkeep => {}
        }
    }

    fn note(&self, source: Source) -> Time {
        let now = self.clock.now();
        *self.latest.lock() = Some((source, now));
        now
    }

    pub fn latest(&self) -> Option<(Source, Time)> {
        *self.latest.lock()
    }
}
