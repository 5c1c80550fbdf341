//! Who may enter memory: staggers wake-ups and start-ups.

use std::collections::VecDeque;
use std::time::Duration;

use crate::pressure::Memory;
use crate::settings::Priority;
use crate::time::{Time, earliest};

/// If eviction makes no room for this long, the next in line enters anyway.
const PATIENCE: Duration = Duration::from_secs(1);
/// A grant that is not released stops counting after this long.
const GRANT_LIFE: Duration = Duration::from_secs(5);
/// A start-up of this size is a Go program's, which reads through much of its code. On a slow board that takes long.
const LARGE_START: u64 = 4 << 20;
const LARGE_START_LIFE: Duration = Duration::from_secs(60);
/// With less room, large start-ups push each other's code out of the page cache, and none of them ends.
const ROOM_FOR_LARGE_STARTS: u64 = 256 << 20;
/// Start-ups under way at once, however much memory there is: their size is only a guess.
const MOST_STARTS: usize = 4;
/// Several start-ups under way are promised at most the limit over this.
const STARTS_SHARE: u64 = 4;
/// How many of the waiting operators eviction makes room for at a time.
const LOOKAHEAD: usize = 4;

/// Why an operator needs memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// It is swapped and has something to do.
    Wake,
    /// It is about to be instantiated, from code already compiled.
    Start,
}

/// An operator's request to become resident.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Why.
    pub entry: Entry,
    /// Its rank.
    pub priority: Priority,
    /// The memory that it is expected to take.
    pub bytes: u64,
}

impl Request {
    fn is_large_start(&self) -> bool {
        self.entry == Entry::Start && self.bytes >= LARGE_START
    }

    /// How long later requests of the highest rank may overtake this one. Being finite, it starves nobody.
    fn deference(&self) -> Duration {
        let rank = match self.priority {
            Priority::LatencyCritical => 0,
            Priority::Normal => 2,
            Priority::BestEffort => 4,
        };
        Duration::from_secs(rank + u64::from(self.entry == Entry::Start))
    }
}

#[derive(Debug)]
struct Ticket<Id> {
    id: Id,
    request: Request,
    /// While waiting, its place in line. Once granted, when the grant lapses.
    at: Time,
}

/// The line of operators that wait for memory.
///
/// Call [`admit`](Self::admit) after each request, release and swap-out, and at [`recheck_at`](Self::recheck_at).
#[derive(Debug)]
pub struct Admission<Id> {
    waiting: VecDeque<Ticket<Id>>,
    granted: Vec<Ticket<Id>>,
    /// Since when the head of the line has been refused for lack of memory.
    stuck_since: Option<Time>,
}

impl<Id> Default for Admission<Id> {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), granted: Vec::new(), stuck_since: None }
    }
}

impl<Id: Clone + PartialEq> Admission<Id> {
    /// Joins the line.
    pub fn request(&mut self, id: Id, request: Request, now: Time) {
        let at = now + request.deference();
        self.waiting.insert(self.waiting.partition_point(|ticket| ticket.at <= at), Ticket { id, request, at });
    }

    /// The operator's memory now shows in readings, or it no longer wants any.
    pub fn release(&mut self, id: &Id) {
        self.granted.retain(|ticket| ticket.id != *id);
        self.waiting.retain(|ticket| ticket.id != *id);
    }

    /// Lets in whoever may enter now.
    ///
    /// `can_evict` says whether any resident operator can be, or is being, swapped out. If none can,
    /// waiting cannot help, so operators enter one at a time even beyond the limit.
    pub fn admit(&mut self, now: Time, memory: &Memory, can_evict: bool) -> Vec<Id> {
        self.granted.retain(|ticket| now < ticket.at);
        let mut admitted = Vec::new();
        while let Some(place) = self.next_in_line(memory) {
            let alone = self.granted.is_empty();
            let demand = total(self.granted.iter().chain([&self.waiting[place]])).saturating_add(memory.usage);
            let fits = memory.limit.is_none_or(|limit| demand <= limit) && (alone || !memory.is_stalling());
            let hopeless = alone && !can_evict;
            if !fits && !hopeless && now - *self.stuck_since.get_or_insert(now) < PATIENCE {
                return admitted;
            }
            self.stuck_since = None;
            let ticket = self.waiting.remove(place).expect("the place was just found");
            admitted.push(ticket.id.clone());
            let life = if ticket.request.is_large_start() { LARGE_START_LIFE } else { GRANT_LIFE };
            self.granted.push(Ticket { at: now + life, ..ticket });
        }
        self.stuck_since = None;
        admitted
    }

    /// When to call [`admit`](Self::admit) again if nothing else happens. `None` while nobody waits.
    pub fn recheck_at(&self) -> Option<Time> {
        self.waiting.front()?;
        earliest(self.stuck_since.map(|since| since + PATIENCE), self.granted.iter().map(|ticket| ticket.at).min())
    }

    /// The memory promised to operators that are entering or next in line, for [`evict`](crate::evict).
    pub fn waiting_bytes(&self) -> u64 {
        total(self.granted.iter().chain(self.waiting.iter().take(LOOKAHEAD)))
    }

    fn next_in_line(&self, memory: &Memory) -> Option<usize> {
        self.waiting.iter().position(|ticket| self.has_turn(ticket, memory))
    }

    /// Start-ups also take page cache, so those under way may together be promised only a part of the limit.
    fn has_turn(&self, ticket: &Ticket<Id>, memory: &Memory) -> bool {
        let starts = || self.granted.iter().filter(|ticket| ticket.request.entry == Entry::Start);
        let share = memory.limit.map_or(u64::MAX, |limit| limit / STARTS_SHARE);
        let is_tight = memory.limit.is_some_and(|limit| limit.saturating_sub(memory.usage) < ROOM_FOR_LARGE_STARTS);
        let collides = is_tight && ticket.request.is_large_start() && starts().any(|it| it.request.is_large_start());
        let has_room = || !collides && starts().count() < MOST_STARTS && total(starts().chain([ticket])) <= share;
        ticket.request.entry == Entry::Wake || starts().next().is_none() || has_room()
    }
}

fn total<'a, Id: 'a>(tickets: impl Iterator<Item = &'a Ticket<Id>>) -> u64 {
    tickets.fold(0, |sum, ticket| sum.saturating_add(ticket.request.bytes))
}
