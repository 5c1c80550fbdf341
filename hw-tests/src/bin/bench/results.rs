//! The contents of `results.json`. Memory is in MiB, and latency in milliseconds per hop.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::search::Bracket;

const FILE: &str = "results.json";

/// Everything measured so far: the rows of each scenario, in order of size.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Results {
    pub ring: Vec<Row<Comparison>>,
    pub heap: Vec<Row<Comparison>>,
    pub squeeze: Vec<Row<SmallBudget>>,
    pub go: Vec<Row<Comparison>>,
    pub scale: Vec<Row<Scale>>,
    pub neighbours: Vec<Row<Neighbours>>,
    pub idle_hour: Vec<Row<IdleHour>>,
    pub limit: Vec<Row<Limits>>,
    pub ring_limit: Vec<Row<Limits>>,
}

impl Results {
    /// Reads the results in `folder`. There are none before the first run.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => serde_json::from_slice(&read.with_context(|| format!("cannot read {}", path.display()))?)
                .with_context(|| format!("{} does not hold results; move it away", path.display())),
        }
    }

    /// Puts `row` into the `table` of the results in `folder`, in place of any row of the same shape.
    pub fn merge<T>(folder: &Path, table: Table<T>, row: Row<T>) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        // Two runs may share the file.
        let lock = fs::File::open(folder)?;
        lock.lock()?;
        let mut results = Self::load(folder)?;
        let rows = table(&mut results);
        rows.retain(|other| other.shape != row.shape);
        rows.push(row);
        rows.sort_by_key(|row| row.shape);
        let partial = folder.join(FILE).with_extension("partial");
        fs::write(&partial, serde_json::to_string_pretty(&results)? + "\n")?;
        Ok(fs::rename(partial, folder.join(FILE))?)
    }
}

/// Picks one scenario's rows.
pub type Table<T> = fn(&mut Results) -> &mut Vec<Row<T>>;

/// One measurement, with what was run and where.
#[derive(Serialize, Deserialize)]
pub struct Row<T> {
    pub shape: Shape,
    pub origin: Origin,
    pub figures: T,
}

/// The make-up of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub operators: usize,
    /// How many distinct modules the operators share.
    pub modules: usize,
    pub heap_mib: usize,
}

/// Where a row comes from.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub date: String,
    pub commit: String,
    pub machine: String,
    pub control_plane: String,
    #[serde(default)]
    pub host_flags: Vec<String>,
}

/// One ring in Hibernal, and the same ring as processes.
#[derive(Default, Serialize, Deserialize)]
pub struct Comparison {
    pub hosted: HostedFigures,
    pub native_rust: Option<NativeFigures>,
    pub native_go: Option<NativeFigures>,
}

/// A ring in `hibernald`.
#[derive(Default, Serialize, Deserialize)]
pub struct HostedFigures {
    pub active: Memory,
    pub idle: Memory,
    /// The idle PSS by kind of mapping.
    pub idle_profile: BTreeMap<String, f64>,
    pub resident: Latency,
    pub waking_warm: Latency,
    pub waking_cold: Latency,
    /// The size of one module's compiled code.
    #[serde(default)]
    pub code_bytes: Option<u64>,
}

/// A ring of processes.
#[derive(Default, Serialize, Deserialize)]
pub struct NativeFigures {
    pub active: Memory,
    pub idle: Memory,
    pub latency: Latency,
}

/// An active ring with and without a memory limit.
#[derive(Serialize, Deserialize)]
pub struct SmallBudget {
    pub limit_mib: usize,
    pub unlimited: Latency,
    pub unlimited_memory: Memory,
    /// The figures under the limit, or why the ring did not run there.
    pub limited: Result<Limited, String>,
}

/// A ring under a memory limit.
#[derive(Serialize, Deserialize)]
pub struct Limited {
    /// From the launch until a change has gone round.
    pub start_seconds: f64,
    pub latency: Latency,
    pub memory: Memory,
    pub swap_outs: u64,
}

/// The searches for the smallest memory limit of some operators.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Limits {
    /// The Deployments of a workload.
    pub programs: Vec<String>,
    pub loads: Vec<Load>,
}

impl Limits {
    /// Makes this load the last, with the trials that it already has.
    pub fn resume(&mut self, every_seconds: f64, deadline_seconds: f64) {
        let earlier = self.loads.extract_if(.., |load| load.every_seconds == every_seconds).last();
        let sides = earlier.filter(|load| load.deadline_seconds == deadline_seconds).map(|load| load.sides);
        self.loads.push(Load { every_seconds, deadline_seconds, sides: sides.unwrap_or_default() });
    }

    /// The load that was resumed last.
    pub fn current(&mut self) -> Result<&mut Load> {
        self.loads.last_mut().context("a load is under way")
    }
}

/// The trials at one pace of changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub every_seconds: f64,
    pub deadline_seconds: f64,
    pub sides: BTreeMap<Side, Vec<Trial>>,
}

impl Load {
    pub fn bracket(&self, side: Side) -> Bracket {
        let trials = self.sides.get(&side).into_iter().flatten();
        Bracket::of(trials.filter_map(|trial| Some((trial.limit_mib?, trial.failure.is_none()))))
    }

    /// Drops the trials that failed under a limit, of each side that passed under another.
    pub fn forget_failures(&mut self) {
        for trials in self.sides.values_mut() {
            if trials.iter().any(|trial| trial.failure.is_none() && trial.limit_mib.is_some()) {
                trials.retain(|trial| trial.failure.is_none() || trial.limit_mib.is_none());
            }
        }
    }
}

/// One way to run the operators.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Hibernal,
    /// Processes
    Native,
    /// Processes with the workload's GOMEMLIMIT
    Gomemlimit,
    /// Processes that swap to zram, whose memory counts towards the limit
    Zram,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hibernal => "Hibernal",
            Self::Native => "Native",
            Self::Gomemlimit => "Native, GOMEMLIMIT",
            Self::Zram => "Native, zram",
        })
    }
}

/// One side under one limit.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Trial {
    pub limit_mib: Option<usize>,
    /// Why it did not pass.
    pub failure: Option<String>,
    /// From the start of the installation until a change of each kind had been handled.
    pub start_seconds: f64,
    /// How long each measured change took.
    pub seconds: Vec<f64>,
    /// The medians of a sample at a random moment after each change.
    pub memory: Option<Memory>,
}

/// Many operators.
#[derive(Serialize, Deserialize)]
pub struct Scale {
    /// From the launch until every operator is Ready.
    pub ready_seconds: f64,
    /// From the launch until a change has gone round.
    pub start_seconds: f64,
    pub idle: Memory,
    pub idle_profile: BTreeMap<String, f64>,
}

/// A LatencyCritical ring, alone and beside spinning BestEffort operators.
#[derive(Serialize, Deserialize)]
pub struct Neighbours {
    pub alone: Spread,
    pub crowded: Spread,
    /// The cores that each spinner got while the ring ran.
    pub spinner_cores: Vec<f64>,
    /// For each start of a ring operator, the time from its instantiation to its first API request.
    pub first_request_ms: Vec<f64>,
}

/// The summary of too many laps to keep.
#[derive(Serialize, Deserialize)]
pub struct Spread {
    pub laps: usize,
    pub median: f64,
    pub p99: f64,
}

/// A host that has nothing to do.
#[derive(Serialize, Deserialize)]
pub struct IdleHour {
    pub settle_seconds: f64,
    pub seconds: f64,
    pub samples: u32,
    /// For each operator, the share of samples that found it swapped out. The Go operator is `go`.
    pub swapped_percent: BTreeMap<String, f64>,
    pub swap_ins: u64,
    /// Of one core. It includes serving the samples.
    pub cpu_percent: f64,
    pub written_mib: f64,
    /// The API server's writes to its datastore, by resource.
    pub datastore_writes: BTreeMap<String, u64>,
    pub memory: Memory,
}

/// The memory of some processes and their children.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Memory {
    pub pss: f64,
    /// The part of `pss` that no file backs.
    pub anonymous: f64,
    /// What their cgroup is charged, with page cache and kernel memory. Absent where no cgroup can be made.
    pub cgroup: Option<f64>,
}

/// The times that changes took to go round a ring, each divided by its hops.
#[derive(Default, Serialize, Deserialize)]
pub struct Latency(Vec<f64>);

impl Latency {
    /// Adds a change that took `lap` to pass `operators`. The benchmark's own write and watch are one more hop.
    pub fn add(&mut self, lap: Duration, operators: usize) {
        let hops = operators + 1;
        self.0.push((lap.as_secs_f64() * 1e6 / hops as f64).round() / 1e3);
    }

    /// The median, which is not a number if nothing was added.
    pub fn median(&self) -> f64 {
        quantile(&self.0, 0.5)
    }

    pub fn spread(&self) -> Spread {
        Spread { laps: self.0.len(), median: self.median(), p99: quantile(&self.0, 0.99) }
    }
}

/// The value that `share` of `values` lie below: one of them, or the mean of two. Not a number if there are none.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return f64::NAN };
    let place = last as f64 * share;
    (sorted[place.floor() as usize] + sorted[place.ceil() as usize]) / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_replaces_only_the_row_of_its_shape() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let ring: Table<Comparison> = |results| &mut results.ring;
        let heap: Table<Comparison> = |results| &mut results.heap;
        for (table, operators, pss) in [(ring, 50, 1.0), (ring, 10, 2.0), (heap, 50, 3.0), (ring, 50, 4.0)] {
            let mut figures = Comparison::default();
            figures.hosted.idle.pss = pss;
            let shape = Shape { operators, modules: operators, heap_mib: 0 };
            Results::merge(folder.path(), table, Row { shape, origin: Origin::default(), figures })?;
        }
        let results = Results::load(folder.path())?;
        let pss = |rows: &[Row<Comparison>]| rows.iter().map(|row| row.figures.hosted.idle.pss).collect::<Vec<_>>();
        assert_eq!((pss(&results.ring), pss(&results.heap)), (vec![2.0, 4.0], vec![3.0]));
        Ok(())
    }

    #[test]
    fn trials_are_kept_only_for_the_same_pace_and_deadline() {
        let mut limits = Limits::default();
        let mut add = |every, deadline, limit, failure: Option<&str>| {
            limits.resume(every, deadline);
            let load = limits.loads.last_mut().unwrap();
            let trial = Trial { limit_mib: Some(limit), failure: failure.map(Into::into), ..Trial::default() };
            load.sides.entry(Side::Native).or_default().push(trial);
            let before = load.bracket(Side::Native);
            load.forget_failures();
            [before.failed, before.passed, load.bracket(Side::Native).failed]
        };
        assert_eq!(add(6.0, 2.0, 64, None), [None, Some(64), None]);
        assert_eq!(add(30.0, 2.0, 32, Some("late")), [Some(32), None, Some(32)]);
        assert_eq!(add(6.0, 2.0, 48, Some("late")), [Some(48), Some(64), None]);
        assert_eq!(add(6.0, 1.0, 80, None), [None, Some(80), None]);
    }

    #[test]
    fn the_median_is_per_hop() {
        let mut latency = Latency::default();
        for (lap, median) in [(90, 9.0), (10, 5.0), (20, 2.0)] {
            latency.add(Duration::from_millis(lap), 9);
            assert_eq!(latency.median(), median);
        }
    }
}
