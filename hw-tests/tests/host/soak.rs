//! Rings in both languages, in a memory cgroup, under seeded random faults. It needs root: `make soak`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use futures::future::try_join_all;
use hibernal_hw_tests::cgroup::Cgroup;
use hibernal_hw_tests::{Guest, LoopDisk, Operator, Relay, Ring, eventually, files_under};
use serde_json::json;
use tokio::time::sleep;

use crate::bad_resources::create_raw;
use crate::disk_faults::lab_with_disk;
use crate::shortages::set_out_of_descriptors;
use crate::support::{Lab, NAMESPACE, fixed, millis, seconds, with_env};

const RINGS: [(Guest, usize); 5] =
    [(Guest::Rust(0), 4), (Guest::Rust(1), 4), (Guest::Rust(2), 4), (Guest::Rust(3), 4), (Guest::Go(0), 2)];
const LIMIT: usize = 256 << 20;
/// That makes 100,000 in half an hour.
const SWAPS_PER_MINUTE: f64 = 3400.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Fault {
    Kill,
    BadResource,
    RottenCode,
    RottenTables,
    RottenPages,
    FrozenDisk,
    LargeEvent,
    Restore,
    ApiRestart,
    CutConnections,
    SilentConnections,
    RevokedToken,
    NoDescriptors,
    NoMemory,
    NoCpu,
}

struct Soak {
    disk: LoopDisk,
    lab: Lab,
    cgroup: Cgroup,
    relay: Relay,
    rings: Vec<Ring>,
    operators: Vec<Operator>,
    rng: Rng,
    /// Each operator's swap-outs as last read. They start over with the daemon and with its tenure.
    counted: BTreeMap<String, u64>,
    swaps: u64,
    changes: u64,
    faults: BTreeMap<Fault, u32>,
}

impl Soak {
    async fn start(seed: u64) -> Result<Self> {
        let (mut lab, disk) = lab_with_disk("").await?;
        let (cgroup, relay) = (Cgroup::create(None)?, Relay::start(&lab.cluster).await?);
        cgroup.limit(LIMIT)?;
        (lab.host.wrapper, lab.host.kubeconfig) = (cgroup.wrapper(), relay.kubeconfig(lab.cluster.kubeconfig())?);
        lab.restart_host().await?;
        let (mut rings, mut operators) = (Vec::new(), Vec::new());
        for (at, (guest, hops)) in RINGS.into_iter().enumerate() {
            let spec = with_env(fixed(millis(0)), "HEAP_MIB", at % 2);
            let (ring, members) = lab.ring(&format!("ring{at}"), &vec![guest; hops], spec).await?;
            rings.push(ring);
            operators.extend(members);
        }
        let (rng, (counted, swaps, changes, faults)) = (Rng::with_seed(seed), Default::default());
        Ok(Self { disk, lab, cgroup, relay, rings, operators, rng, counted, swaps, changes, faults })
    }

    async fn begin(&mut self) -> Result<()> {
        self.changes += self.rings.len() as u64;
        try_join_all(self.rings.iter_mut().map(Ring::begin)).await.map(drop)
    }

    /// Every change must arrive. The metrics then show that the daemon lives, since nothing here restarts it.
    async fn arrivals(&mut self) -> Result<()> {
        try_join_all(self.rings.iter_mut().map(Ring::arrival)).await?;
        let metrics = self.lab.host.metrics().await?;
        for operator in &self.operators {
            let now = metrics.swap_outs(operator).unwrap_or(0);
            let before = self.counted.insert(format!("{}/{}", operator.namespace, operator.name), now).unwrap_or(0);
            self.swaps += now.checked_sub(before).unwrap_or(now);
        }
        Ok(())
    }

    /// Does harm while changes are under way, and ends it.
    async fn inject(&mut self, fault: Fault) -> Result<()> {
        *self.faults.entry(fault).or_default() += 1;
        let (ring, length) = (self.rng.usize(..RINGS.len()), millis(self.rng.u64(500..3000)));
        if fault == Fault::Restore {
            self.lab.cluster.back_up().await?;
            for _ in 0..15 {
                self.begin().await?;
                self.arrivals().await?;
            }
            self.lab.cluster.restore().await?;
            self.lab.cluster.serves("/apis/ring.hibernal.dev/v1/testresources").await?;
            self.rings.iter_mut().for_each(Ring::watch_again);
        }
        self.begin().await?;
        let Self { disk, lab, relay, rng, .. } = self;
        match fault {
            Fault::Kill => lab.restart_host().await?,
            Fault::BadResource => {
                let url = lab.host.add_guest(RINGS[0].0).await?;
                let bad =
                    Operator::new(NAMESPACE, "bad", &url).with(json!({"resources": {"limits": {"memory": true}}}));
                create_raw(lab, &bad).await?;
                bad.not_ready(&lab.cluster, "spec.resources.limits.memory").await?;
                lab.cluster.delete(&bad.manifest()).await?;
            }
            Fault::RottenCode => {
                let (guest, file) = (RINGS[ring].0, lab.code_file(RINGS[ring].0).await?);
                // The daemon keeps the damaged file. A sound one takes its name, to save the time of compiling.
                let damaged = file.with_extension("damaged");
                std::fs::hard_link(&file, &damaged)?;
                lab.host.seed_code(&lab.host.module_dir().join(guest.file_name())).await?;
                disk.rot(&damaged, |_| rng.u8(..20) == 0)?;
                std::fs::remove_file(damaged)?;
            }
            Fault::RottenTables => disk.rot(&lab.tables_file()?, |_| rng.u8(..20) == 0)?,
            Fault::RottenPages => {
                // A file may be deleted meanwhile.
                let files = files_under(&lab.host.data_dir().join("swap"));
                disk.set_frozen(true)?;
                files.iter().for_each(|file| drop(disk.rot(file, |_| rng.u8(..100) == 0)));
                disk.set_frozen(false)?;
            }
            Fault::FrozenDisk => {
                disk.set_frozen(true)?;
                sleep(length).await;
                disk.set_frozen(false)?;
            }
            Fault::LargeEvent => {
                drop(try_join_all(self.rings.iter_mut().map(|it| it.begin_with_padding(1_200_000))).await?)
            }
            Fault::Restore => {}
            Fault::ApiRestart => lab.cluster.restart().await?,
            Fault::CutConnections => relay.cut(),
            Fault::SilentConnections => relay.freeze(),
            Fault::RevokedToken => {
                let metadata = json!({"namespace": format!("ring{ring}"), "name": "ring"});
                let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
                lab.cluster.delete(&account).await?;
                sleep(length).await;
                lab.cluster.apply(&account).await?;
            }
            Fault::NoDescriptors => {
                set_out_of_descriptors(&lab.host, true)?;
                sleep(length).await;
                set_out_of_descriptors(&lab.host, false)?;
            }
            Fault::NoMemory => {
                // Version 1 refuses a limit that it cannot reclaim down to.
                eventually("the limit to be lowered", async || self.cgroup.limit(LIMIT / 3)).await?;
                self.arrivals().await?;
                self.cgroup.limit(LIMIT)?;
            }
            Fault::NoCpu => {
                let end = Instant::now() + length;
                let spin = move || while Instant::now() < end {};
                try_join_all((0..16).map(|_| tokio::task::spawn_blocking(spin))).await?;
            }
        }
        self.arrivals().await
    }

    /// Goes through the faults in random order, with laps between them, until both the time and the swaps are reached.
    async fn run(&mut self, faults: &[Fault], began: Instant, until: Duration) -> Result<()> {
        let due = |after: Duration| (after.as_secs_f64() / 60.0 * SWAPS_PER_MINUTE) as u64;
        let mut order = Vec::new();
        while began.elapsed() < until || self.swaps < due(until) {
            if order.is_empty() {
                order = faults.to_vec();
                self.rng.shuffle(&mut order);
            }
            let fault = order.pop().context("there are faults")?;
            println!("{:4} s, {} swaps: {fault:?}", began.elapsed().as_secs(), self.swaps);
            self.inject(fault).await.with_context(|| format!("after {fault:?}"))?;
            let calm = Instant::now();
            while calm.elapsed() < seconds(if self.swaps < due(began.elapsed()) { 20 } else { 6 }) {
                self.begin().await?;
                self.arrivals().await.with_context(|| format!("in a lap after {fault:?}"))?;
                sleep(millis(if self.swaps < due(began.elapsed() + seconds(90)) { 20 } else { 500 })).await;
            }
        }
        Ok(())
    }

    /// The daemon's private KiB and its descriptors, once all operators sleep and the heap has been trimmed.
    async fn at_rest(&self) -> Result<(u64, usize)> {
        self.lab.host.swapped(&self.operators).await?;
        let mut least = (u64::MAX, usize::MAX);
        for _ in 0..70 {
            sleep(millis(500)).await;
            least.0 = least.0.min(self.lab.host.private_bytes()? >> 10);
            least.1 = least.1.min(self.lab.host.descriptors()?.len());
        }
        Ok(least)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, and takes half an hour"]
async fn no_change_is_lost_and_nothing_leaks() -> Result<()> {
    let setting = |name, default| std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(default);
    let (seed, length) = (setting("SEED", 1), seconds(60 * setting("MINUTES", 30)));
    let (mut soak, began) = (Soak::start(seed).await?, Instant::now());
    // A kill would hide a leak, so the last comes at the start of the warm-up.
    soak.run(&[Fault::Kill], began, length / 60).await?;
    soak.run(&Fault::value_variants()[1..], began, length / 4).await?;
    let warm = soak.at_rest().await?;
    println!("after the warm-up: {warm:?} KiB and descriptors");
    soak.run(&Fault::value_variants()[1..], began, length).await?;
    let end = soak.at_rest().await?;

    let Soak { lab, swaps, changes, faults, .. } = &soak;
    let (log, took) = (lab.host.log(), began.elapsed().as_secs());
    let ends = ["CodeDamaged", "SwapLost", "gone back in time"].map(|cause| (cause, log.matches(cause).count()));
    println!("seed {seed}: {took} s, {swaps} swaps, {changes} changes, {faults:?}, {ends:?}");
    println!("KiB and descriptors went from {warm:?} to {end:?}");
    let bad = ["panicked", "ballast is damaged", "Trapped", "Spinning", "hibernald failed", "at one of its pages"];
    let bad = log.lines().find(|line| bad.iter().any(|word| line.contains(word)));
    ensure!(bad.is_none() && soak.cgroup.kills()? == 0, "the log has {bad:?}, or the kernel killed a process");
    // Idle connections come and go, and the heap's fragments vary.
    ensure!(end.0 <= warm.0 + warm.0 / 10 && end.1 <= warm.1 + 2, "the daemon has grown");
    Ok(())
}
