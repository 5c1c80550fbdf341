//! The rules, run by simulated nodes with unrelated clocks, which stall at any point, lose answers and restart.

use super::*;

const TICK: Duration = Duration::from_millis(500);

/// The Leases, under the API server's rule that a write must name the version that it replaces.
#[derive(Default)]
struct Datastore {
    leases: BTreeMap<String, NodeLease>,
    version: u64,
}

impl Datastore {
    fn is_current(&self, lease: &NodeLease) -> bool {
        self.leases.get(&lease.node).and_then(|stored| stored.version.clone()) == lease.version
    }

    fn write(&mut self, lease: &NodeLease) -> bool {
        let accepted = self.is_current(lease);
        if accepted {
            self.version += 1;
            self.leases
                .insert(lease.node.clone(), NodeLease { version: Some(self.version.to_string()), ..lease.clone() });
        }
        accepted
    }
}

/// How far a round has come. Each holds when it began.
enum Stage {
    Resting(Duration),
    Read(Duration, Vec<NodeLease>),
    Judged(Duration, Vec<NodeLease>, Box<Hold>),
    Written(Duration, Vec<NodeLease>, Box<Hold>, bool),
    Confirmed(Cleanup),
}

struct Node {
    lease_holder: LeaseHolder,
    permit: Permit,
    stage: Stage,
    /// What its clock showed at the start of the simulation.
    offset: Duration,
    stalled_until: Duration,
}

impl Node {
    fn new(name: &str, offset: Duration) -> Self {
        let lease_holder = LeaseHolder::new(name.into(), format!("daemon-{name}"));
        Self {
            lease_holder,
            permit: Permit::default(),
            stage: Stage::Resting(offset),
            offset,
            stalled_until: Duration::ZERO,
        }
    }

    fn step(&mut self, store: &mut Datastore, named: &BTreeSet<String>, time: Duration, loses_answer: bool) {
        let now = time + self.offset;
        self.stage = match std::mem::replace(&mut self.stage, Stage::Resting(now)) {
            Stage::Resting(until) if now < until => Stage::Resting(until),
            Stage::Resting(_) => Stage::Read(now, store.leases.values().cloned().collect()),
            Stage::Read(began, leases) => {
                match self.lease_holder.judge(&leases, named, NodeInfo::default(), &mut self.permit, now) {
                    Verdict::Hold(hold) => Stage::Judged(began, leases, hold),
                    Verdict::Displaced(contest) => {
                        contest.map(|lease| store.write(&lease));
                        Stage::Resting(now + Duration::from_secs(3))
                    }
                }
            }
            Stage::Judged(began, leases, hold) => {
                match hold.write == Write::No || (store.write(&hold.lease) && !loses_answer) {
                    false if hold.write == Write::Must => Stage::Resting(now),
                    stored => Stage::Written(began, leases, hold, stored),
                }
            }
            Stage::Written(began, leases, hold, stored) => {
                self.lease_holder.confirm(&hold, stored, &mut self.permit, began, now);
                Stage::Confirmed(self.lease_holder.cleanup(&leases, Some(named), now))
            }
            Stage::Confirmed(cleanup) => {
                cleanup.end.iter().for_each(|lease| _ = store.write(lease));
                for lease in cleanup.delete {
                    store.is_current(&lease).then(|| store.leases.remove(&lease.node));
                }
                Stage::Resting(now + Duration::from_secs(3))
            }
        };
    }

    fn writes(&self, time: Duration) -> bool {
        self.permit.may_write(time + self.offset)
    }

    fn runs(&self, time: Duration) -> bool {
        self.permit.tenure(time + self.offset).is_some()
    }
}

/// Nodes and one operator, which any node claims once its owner's term is over.
#[derive(Default)]
struct World {
    store: Datastore,
    nodes: Vec<Node>,
    time: Duration,
    owner: Option<(String, String)>,
    /// When each term could last send a write.
    last_write: BTreeMap<String, Duration>,
}

impl World {
    fn join(&mut self, name: &str, offset: u64) {
        self.nodes.push(Node::new(name, Duration::from_secs(offset)));
    }

    fn tick(&mut self, mut loses_answer: impl FnMut() -> bool) {
        self.time += TICK;
        let named = self.owner.iter().map(|(node, _)| node.clone()).collect();
        for node in &mut self.nodes {
            if node.stalled_until <= self.time {
                node.step(&mut self.store, &named, self.time, loses_answer());
            }
            if node.writes(self.time) {
                self.last_write.insert(node.lease_holder.term.clone(), self.time);
            }
        }
        let is_over = |(node, term): &(String, String)| {
            self.store.leases.get(node).is_some_and(|lease| lease.term.as_ref() != Some(term))
        };
        let awake = self.nodes.iter().find(|node| node.writes(self.time) && node.stalled_until <= self.time);
        if let Some(heir) = awake.filter(|_| self.owner.as_ref().is_none_or(is_over)) {
            let before = self.owner.replace((heir.lease_holder.node.clone(), heir.lease_holder.term.clone()));
            if let Some((_, term)) = before.filter(|(node, _)| *node != heir.lease_holder.node) {
                let quiet = self.time - self.last_write[&term];
                assert!(quiet >= IN_FLIGHT, "taken over {quiet:?} after its last write");
            }
        }
    }

    fn pass(&mut self, seconds: u64) {
        (0..seconds * 2).for_each(|_| self.tick(|| false));
    }

    fn owner(&self) -> &str {
        &self.owner.as_ref().unwrap().0
    }
}

#[test]
fn an_operator_is_never_taken_from_a_node_that_may_still_write() {
    let mut takeovers = 0;
    for seed in 0..300 {
        println!("seed {seed}");
        let (mut world, mut rng) = (World::default(), fastrand::Rng::with_seed(seed));
        world.join("a", rng.u64(..1000));
        for _ in 0..2000 {
            let at = rng.usize(..world.nodes.len());
            let (name, offset) = (world.nodes[at].lease_holder.node.clone(), world.nodes[at].offset);
            match rng.u32(..400) {
                0 if world.nodes.len() < 3 => world.join(["b", "c"][world.nodes.len() - 1], rng.u64(..1000)),
                1 => world.nodes[at] = Node::new(&name, offset),
                2..6 => world.nodes[at].stalled_until = world.time + TICK * rng.u32(..240),
                _ => {}
            }
            let before = world.owner.clone();
            world.tick(|| rng.u8(..20) == 0);
            takeovers += usize::from(before.is_some() && world.owner != before);
        }
        world.nodes.iter_mut().for_each(|node| node.stalled_until = Duration::ZERO);
        world.pass(60);
        let owner = world.nodes.iter().find(|node| node.lease_holder.node == world.owner()).unwrap();
        assert!(owner.writes(world.time) && owner.lease_holder.term == world.owner.as_ref().unwrap().1);
    }
    assert!(takeovers > 300, "only {takeovers} takeovers were tried");
}

#[test]
fn a_lone_node_writes_its_lease_once_and_runs_through_any_outage() {
    let mut world = World::default();
    world.join("a", 0);
    world.pass(600);
    world.nodes[0] = Node::new("a", Duration::ZERO);
    world.pass(3);
    let tenure = world.nodes[0].permit.tenure(world.time);
    world.nodes[0].stalled_until = world.time + Duration::from_secs(3600);
    world.pass(3610);
    assert!(tenure.is_some() && world.nodes[0].permit.tenure(world.time) == tenure);
    assert_eq!(world.store.version, 1);
}

#[test]
fn an_outage_stops_all_nodes_and_moves_nothing() {
    let mut world = World::default();
    ["a", "b"].iter().for_each(|name| world.join(name, 0));
    world.pass(30);
    let (owner, end) = (world.owner.clone(), world.time + Duration::from_secs(300));
    (world.nodes[0].stalled_until, world.nodes[1].stalled_until) = (end + LEASE, end);
    world.pass(LEASE.as_secs());
    assert!(world.nodes.iter().all(|node| !node.runs(world.time)));
    world.pass(400);
    assert!(world.nodes.iter().all(|node| node.runs(world.time)) && world.owner == owner);
}

#[test]
fn the_last_node_takes_over_and_is_alone_again() {
    let mut world = World::default();
    ["a", "b"].iter().for_each(|name| world.join(name, 0));
    world.pass(30);
    world.nodes.remove(0);
    world.pass(50);
    assert_eq!(world.owner(), "b");
    world.pass(60);
    let version = world.store.version;
    world.pass(600);
    assert_eq!((world.store.version, world.store.leases.len()), (version, 1));
    assert_eq!(world.nodes[0].permit.runs_until(), None);
}

#[test]
fn of_two_daemons_with_one_name_the_newer_runs_until_it_is_gone() {
    let mut world = World::default();
    world.join("a", 0);
    world.pass(30);
    world.join("a", 0);
    world.nodes[1].lease_holder.holder = "twin".into();
    world.pass(10);
    for _ in 0..300 {
        world.pass(1);
        assert!(!world.nodes[0].runs(world.time) && world.nodes[1].runs(world.time));
    }
    world.nodes.pop();
    world.pass(100);
    assert!(world.nodes[0].runs(world.time));
}

#[test]
fn of_two_clones_only_the_later_runs() {
    let (mut store, mut clones) = (Datastore::default(), [(); 2].map(|()| Node::new("a", Duration::ZERO)));
    clones[1].lease_holder = LeaseHolder::new("a".into(), "daemon-a.elsewhere".into());
    for tick in 0..400 {
        for clone in &mut clones[..if tick < 20 { 1 } else { 2 }] {
            clone.step(&mut store, &BTreeSet::new(), TICK * tick, false);
        }
    }
    assert_eq!(clones.each_ref().map(|clone| clone.permit.tenure(TICK * 400).is_some()), [false, true]);
    assert!(clones[0].lease_holder.is_clone(&store.leases["a"]));
}
