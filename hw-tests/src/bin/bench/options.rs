//! The command line, and the sizes that it stands for.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, ValueEnum};
use hibernal_hw_tests::{cache_dir, repository};

use crate::results::Side;

/// Measures Hibernal beside the same operators as native processes.
///
/// Needs `make dist`, and native builds of ring-rust and ring-go beside this program. Each measured row replaces the
/// same row in OUT/results.json, so scenarios can be run one at a time. Tables and plots go beside that file.
#[derive(Parser)]
pub struct Options {
    /// What to do
    #[arg(value_enum, default_value_t = Step::Run)]
    pub step: Step,
    /// The folder for results [default: dist/bench, or dist/bench-quick]
    #[arg(long)]
    out: Option<PathBuf>,
    /// Use small sizes
    #[arg(long)]
    quick: bool,
    /// The scenarios to run [default: all but idle-hour and the two searches, which take an hour each]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Numbers of operators, in place of each scenario's own
    #[arg(long, value_delimiter = ',', value_parser = count())]
    sizes: Vec<usize>,
    /// Changes sent for each resident latency; waking latencies use a quarter as many
    #[arg(long, value_parser = count())]
    laps: Option<usize>,
    /// Leave out the native processes
    #[arg(long)]
    no_native: bool,
    /// The memory limit of the squeeze scenario, in MiB
    #[arg(long, default_value_t = 200, value_parser = count())]
    limit_mib: usize,
    /// How long idle-hour waits after the last change
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// How long idle-hour measures
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// The cgroup in which to make child cgroups [default: this process's own]
    #[arg(long)]
    cgroup: Option<PathBuf>,
    #[command(flatten)]
    limits: LimitOptions,
    /// Run one trial of a search
    #[arg(long, hide = true)]
    pub trial: Option<String>,
    /// Further flags for hibernald, such as --disk-class=ssd
    #[arg(last = true)]
    host_flags: Vec<String>,
}

/// For the scenarios that search for the smallest memory limit.
#[derive(Args)]
#[command(next_help_heading = "The search for the smallest limit")]
pub struct LimitOptions {
    /// A folder with a workload.yaml, for the limit scenario [default: two Go ring operators]
    #[arg(long, value_name = "DIR")]
    workload: Option<PathBuf>,
    /// What to compare
    #[arg(long, value_delimiter = ',', default_value = "hibernal,native,gomemlimit,zram")]
    pub sides: Vec<Side>,
    /// The time between changes, for each load [default: 6s,30s, and 10s for ring-limit]
    #[arg(long, value_delimiter = ',', value_parser = period)]
    pub every: Vec<Duration>,
    /// Within what time 95% of changes must be handled [default: 2s, and twice the unlimited lap for ring-limit]
    #[arg(long, value_parser = period)]
    pub deadline: Option<Duration>,
    /// The changes that each trial measures
    #[arg(long, default_value_t = 20, value_parser = count())]
    pub changes: usize,
    /// Limits to try one at a time, in MiB, in place of a search. They add to the trials in OUT with the same deadline
    #[arg(long, value_delimiter = ',', value_parser = count())]
    pub limits: Vec<usize>,
}

impl LimitOptions {
    pub fn workload(&self) -> PathBuf {
        self.workload.clone().unwrap_or_else(|| cache_dir().join("workload"))
    }
}

fn period(text: &str) -> anyhow::Result<Duration> {
    let period = humantime::parse_duration(text)?;
    anyhow::ensure!((1..=86_400_000).contains(&period.as_millis()), "it must be from 1ms to a day");
    Ok(period)
}

fn count() -> RangedU64ValueParser<usize> {
    (1..10_000).into()
}

/// What to do.
#[derive(Clone, Copy, ValueEnum)]
pub enum Step {
    /// Measure, then write the tables and plots
    Run,
    /// Only write the tables and plots
    Report,
}

/// One experiment.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Scenario {
    /// Rings of distinct Rust modules, beside native Rust and Go
    Ring,
    /// A ring whose operators hold 0 to 3 MiB each
    Heap,
    /// An active ring under a memory limit
    SmallBudget,
    /// Go modules, distinct and shared, beside native Go
    Go,
    /// Many operators that share ten modules
    Scale,
    /// A LatencyCritical ring, alone and beside spinning BestEffort operators
    Neighbours,
    /// What a Rust ring with one Go operator costs while nothing happens
    IdleHour,
    /// The smallest memory limit for a folder of operators, beside native processes
    Limit,
    /// The smallest memory limit for a ring of distinct Rust operators, beside native processes
    RingLimit,
}

/// What to measure, with every default filled in.
pub struct Plan {
    pub out: PathBuf,
    pub scenarios: Vec<Scenario>,
    pub laps: usize,
    pub native: bool,
    pub limit_mib: usize,
    pub settle: Duration,
    pub duration: Duration,
    pub cgroup: Option<PathBuf>,
    pub host_flags: Vec<String>,
    pub quick: bool,
    pub limits: LimitOptions,
    sizes: Vec<usize>,
}

impl From<Options> for Plan {
    fn from(options: Options) -> Self {
        let Options { quick, only, sizes, limit_mib, settle, duration, cgroup, host_flags, .. } = options;
        let usual = [
            Scenario::Ring,
            Scenario::Heap,
            Scenario::SmallBudget,
            Scenario::Go,
            Scenario::Scale,
            Scenario::Neighbours,
        ];
        let folder = if quick { "dist/bench-quick" } else { "dist/bench" };
        Self {
            out: options.out.unwrap_or_else(|| repository().join(folder)),
            scenarios: if only.is_empty() { usual.into() } else { only },
            laps: options.laps.unwrap_or(if quick { 8 } else { 20 }),
            native: !options.no_native,
            limit_mib,
            settle,
            duration,
            cgroup,
            host_flags,
            quick,
            limits: options.limits,
            sizes,
        }
    }
}

impl Plan {
    /// The numbers of operators that `scenario` runs.
    pub fn sizes(&self, scenario: Scenario) -> &[usize] {
        match (scenario, self.quick) {
            _ if !self.sizes.is_empty() => &self.sizes,
            (Scenario::Ring, false) => &[1, 10, 50, 100],
            (Scenario::Ring, true) => &[1, 10],
            (Scenario::Heap, false) => &[20],
            (Scenario::Limit, _) => &[],
            (Scenario::SmallBudget | Scenario::IdleHour | Scenario::RingLimit, false) => &[100],
            (Scenario::Heap | Scenario::SmallBudget | Scenario::IdleHour | Scenario::RingLimit, true) => &[10],
            (Scenario::Neighbours, _) => &[10],
            (Scenario::Go, false) => &[1, 5],
            (Scenario::Go, true) => &[1, 3],
            (Scenario::Scale, false) => &[250, 500, 1000],
            (Scenario::Scale, true) => &[25, 50, 100],
        }
    }

    /// The heaps, in MiB, that the heap scenario runs.
    pub fn heaps(&self) -> &[usize] {
        if self.quick { &[0, 3] } else { &[0, 1, 2, 3] }
    }

    /// Changes sent for each waking latency.
    pub fn waking_laps(&self) -> usize {
        self.laps.div_ceil(4)
    }
}
