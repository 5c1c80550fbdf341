//! Eviction and admission.

use std::time::Duration;

use hibernal_scheduler::Priority::{BestEffort, LatencyCritical, Normal};
use hibernal_scheduler::{
    Admission, Candidate, Disk, Entry, Memory, Priority, Request, Schedule, Settings, Time, Timers, evict,
};

fn at(millis: u64) -> Time {
    Duration::from_millis(millis).into()
}

fn using(usage: u64) -> Memory {
    Memory { limit: Some(1_000), usage, stall_percent: 0.0 }
}

fn wake(priority: Priority, bytes: u64) -> Request {
    Request { entry: Entry::Wake, priority, bytes }
}

#[test]
fn eviction_goes_by_priority_then_by_need_and_stops_when_there_is_room() {
    let residents =
        [("critical", LatencyCritical, 999), ("soon", Normal, 1), ("late", Normal, 60), ("best", BestEffort, 0)].map(
            |(id, priority, seconds)| (id, Candidate { priority, needed_in: Duration::from_secs(seconds), bytes: 100 }),
        );
    assert!(evict(&using(900), 0, residents).is_empty());
    assert_eq!(evict(&using(950), 0, residents), ["best", "late"]);
    assert_eq!(evict(&using(850), 200, residents), ["best", "late", "soon"]);
    assert_eq!(evict(&using(5_000), 0, residents), ["best", "late", "soon", "critical"]);

    let stalling = |stall_percent| Memory { limit: None, usage: 0, stall_percent };
    assert!(evict(&stalling(2.0), 0, residents).is_empty());
    assert_eq!(evict(&stalling(15.0), 0, residents), ["best"]);
    assert_eq!(evict(&stalling(60.0), 0, residents), ["best", "late", "soon"]);
}

#[test]
fn need_comes_from_habits_and_timers() {
    let needed_in = |period: u64, timer: Option<u64>| {
        let mut schedule = Schedule::new(Settings::default(), Disk::Ssd, Time::ZERO);
        (0..10).rev().for_each(|round| schedule.work(at(10_000_000 - round * period)));
        schedule.blocked(at(10_000_000), &Timers { exact: timer.map(|after| at(10_000_000 + after)), tickers: &[] });
        schedule.candidate(at(10_000_500), 1).unwrap().needed_in
    };
    assert!(needed_in(2_000, None) < needed_in(300_000, None));
    assert_eq!(needed_in(300_000, Some(1_500)), Duration::from_secs(1));
}

#[test]
fn a_burst_is_admitted_as_room_appears_by_priority() {
    let mut line = Admission::default();
    for (id, priority) in [("best", BestEffort), ("normal", Normal), ("critical", LatencyCritical)] {
        line.request(id, wake(priority, 300), at(0));
    }
    assert_eq!(line.admit(at(0), &using(500), true), ["critical"]);
    line.release(&"critical");
    assert!(line.admit(at(1), &using(800), true).is_empty());
    assert_eq!(line.admit(at(2), &using(400), true), ["normal", "best"]);
    assert_eq!(line.recheck_at(), None);
}

#[test]
fn without_a_limit_only_start_ups_and_stalls_stagger() {
    let mut line = Admission::default();
    (0..10).for_each(|id| line.request(id, Request { entry: Entry::Start, ..wake(Normal, 1) }, at(0)));
    assert_eq!(line.admit(at(0), &Memory::default(), true), [0, 1, 2, 3]);
    (10..12).for_each(|id| line.request(id, wake(BestEffort, 1), at(0)));
    assert_eq!(line.admit(at(0), &Memory::default(), true), [10, 11], "start-ups do not hold up events");

    let mut line = Admission::default();
    (0..3).for_each(|id| line.request(id, wake(Normal, 1), at(0)));
    assert_eq!(line.admit(at(0), &Memory { stall_percent: 50.0, ..Memory::default() }, true), [0]);
}

#[test]
fn nothing_waits_for_room_that_never_comes() {
    let mut line = Admission::default();
    (0..3).for_each(|id| line.request(id, wake(Normal, u64::MAX), at(0)));
    assert_eq!(line.admit(at(0), &using(2_000), false), [0]);
    // Nobody releases a grant, and eviction achieves nothing.
    for id in 1..3 {
        let now = line.recheck_at().unwrap();
        assert_eq!((now, line.admit(now, &using(2_000), true)), (at(id * 1_000), vec![id]));
    }
}

#[test]
fn a_stream_of_critical_wakes_does_not_starve_a_best_effort_one() {
    let mut line = Admission::default();
    line.request(0, wake(BestEffort, 600), at(0));
    let admitted_at = (1..1_000).find(|&step| {
        line.request(step, wake(LatencyCritical, 600), at(step * 10));
        let admitted = line.admit(at(step * 10), &using(0), true);
        admitted.iter().for_each(|id| line.release(id));
        admitted.contains(&0)
    });
    assert_eq!(admitted_at, Some(400));
}

#[test]
fn seeded_bursts_stay_within_the_limit_and_all_get_in() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let requests: Vec<_> = (0..200)
            .map(|_| Request {
                entry: if random.bool() { Entry::Wake } else { Entry::Start },
                priority: [BestEffort, Normal, LatencyCritical][random.usize(..3)],
                bytes: random.u64(1..300),
            })
            .collect();
        let mut line = Admission::default();
        requests.iter().enumerate().for_each(|(id, &request)| line.request(id, request, at(0)));

        let (mut entering, mut resident, mut served) = (Vec::new(), Vec::new(), 0);
        let size = |ids: &[usize]| ids.iter().map(|&id| requests[id].bytes).sum::<u64>();
        for now in (0..5_000).map(at) {
            entering.extend(line.admit(now, &using(100 + size(&resident)), !resident.is_empty()));
            assert!(100 + size(&resident) + size(&entering) <= 1_000, "seed {seed}");
            for id in entering.extract_if(.., |_| random.bool()) {
                line.release(&id);
                resident.push(id);
                served += 1;
            }
            let candidates = resident.iter().map(|&id| {
                let Request { priority, bytes, .. } = requests[id];
                (id, Candidate { priority, needed_in: Duration::ZERO, bytes })
            });
            let evicted = evict(&using(100 + size(&resident)), line.waiting_bytes(), candidates);
            resident.retain(|id| !evicted.contains(id) || random.bool());
        }
        assert_eq!(served, requests.len(), "seed {seed}");
    }
}

#[test]
fn with_little_room_a_go_program_starts_alone_for_up_to_a_minute_and_small_ones_pass_it() {
    let start = |mib: u64| Request { entry: Entry::Start, ..wake(Normal, mib << 20) };
    for (used_mib, first) in [(300, &[0, 2][..]), (100, &[0, 1, 2])] {
        let mut line = Admission::default();
        let memory = Memory { limit: Some(458 << 20), usage: used_mib << 20, ..Memory::default() };
        [5, 5, 1].into_iter().zip(0..).for_each(|(mib, id)| line.request(id, start(mib), at(0)));
        assert_eq!(line.admit(at(0), &memory, true), first);
        assert_eq!(line.admit(at(0) + Duration::from_secs(59), &memory, true), [0; 0]);
        assert_eq!(line.admit(at(0) + Duration::from_secs(60), &memory, true).len(), 3 - first.len());
    }
}

#[test]
fn start_ups_that_are_large_for_the_limit_go_one_at_a_time_and_wakes_pass_them() {
    let (mut line, memory) = (Admission::default(), Memory { limit: Some(1000), ..Memory::default() });
    (0..3).for_each(|id| line.request(id, Request { entry: Entry::Start, ..wake(Normal, 200) }, at(0)));
    assert_eq!(line.admit(at(0), &memory, true), [0]);
    line.request(9, wake(BestEffort, 200), at(0));
    assert_eq!(line.admit(at(0), &memory, true), [9]);
    line.release(&0);
    assert_eq!(line.admit(at(0), &memory, true), [1]);
}
