//! What a guest may write in order to sleep until a timer.
//!
//! Sleep earns credit, and writing pages that were written before spends it. Both are shares of the guest's dirty
//! pages, so a large guest, which frees more, may write more.

use std::time::Duration;

use crate::cost::Disk;
use crate::time::Time;

const FIRST_CREDIT: f32 = 0.5;
const MOST_CREDIT: f32 = 1.0;
/// Time in memory earns this part of what sleep does, so that one large change cannot keep a guest there for good.
const RESIDENT_RATE: f32 = 1.0 / 30.0;

/// What a sleep of `length` earns.
fn earned(disk: Disk, length: Duration) -> f32 {
    let seconds_per_rewrite = match disk {
        Disk::Ssd => 60.0,
        Disk::Hdd => 120.0,
        Disk::Flash => 300.0,
    };
    length.as_secs_f32() / seconds_per_rewrite
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Wear {
    /// As it stood at `since`.
    credit: f32,
    since: Time,
    /// Work that no timer of the guest's caused has changed its pages, so the next swap-out is free.
    excused: bool,
}

impl Wear {
    pub fn new(now: Time) -> Self {
        Self { credit: FIRST_CREDIT, since: now, excused: false }
    }

    pub fn excuse(&mut self) {
        self.excused = true;
    }

    fn resident_credit(&self, disk: Disk, now: Time) -> f32 {
        MOST_CREDIT.min(self.credit + RESIDENT_RATE * earned(disk, now - self.since))
    }

    /// What may be spent at `now` on a sleep of `length`, if there is a limit.
    pub fn allowance(&self, disk: Disk, now: Time, length: Duration) -> Option<f32> {
        (!self.excused).then(|| (self.resident_credit(disk, now) + earned(disk, length)).max(0.0))
    }

    pub fn spend(&mut self, disk: Disk, now: Time, share: f32) {
        let left = self.resident_credit(disk, now) - if self.excused { 0.0 } else { share };
        self.credit = left.max(-MOST_CREDIT);
        self.since = now;
    }

    pub fn slept(&mut self) {
        self.excused = false;
    }

    pub fn woke(&mut self, disk: Disk, now: Time) {
        self.credit = MOST_CREDIT.min(self.credit + earned(disk, now - self.since));
        self.since = now;
    }
}
