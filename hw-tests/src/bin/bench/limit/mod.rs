//! Finds the smallest memory limit at which each side still handles its changes in time.
//!
//! The search goes in rounds. The trials of a round first all start, and then make their changes by turns, so that they
//! seldom want the processor or the disk at the same moment. One that thrashes still slows the others, so a failure
//! counts only once a trial has run alone.

mod pods;
mod subject;
pub mod trial;
mod workload;
mod zram;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_hw_tests::{Guest, compiled};

use self::trial::{Operators, Order, Running};
use self::workload::Workload;
use self::zram::Zram;
use crate::lab::Lab;
use crate::results::{Limits, Results, Row, Shape, Side, Table, Trial, quantile};

/// A round has at most this many trials, each with an API server, and each needs about this much of a period.
const MOST_TRIALS: usize = 8;
const TURN: Duration = Duration::from_millis(1500);
/// How far the search moves while it knows little, once it has the answer for another load, and with trials alone.
const LONG_STRIDE: f64 = 1.25;
const SHORT_STRIDE: f64 = 1.15;
const LAST_STRIDE: f64 = 1.05;
/// A search starts between a side's anonymous memory and its PSS, and not below this many MiB.
const LEAST_GUESS: usize = 48;

/// A search, and what it has found so far.
struct Search<'a> {
    lab: &'a Lab<'a>,
    operators: Operators,
    sides: Vec<Side>,
    zram: Option<Zram>,
    table: Table<Limits>,
    shape: Shape,
    found: Limits,
}

/// Searches for the operators in `folder`.
pub async fn workload(lab: &Lab<'_>, folder: &Path) -> Result<()> {
    let workload = Workload::read(folder)?;
    for program in &workload.programs {
        compiled(&workload.folder.join(&program.module)).await?;
    }
    let has_go_limit = workload.programs.iter().any(|program| program.go_mem_limit.is_some());
    let count = workload.programs.len();
    let shape = Shape { operators: count, modules: count, heap_mib: 0 };
    let names = workload.programs.iter().map(|program| program.deployment.clone()).collect();
    let found = Limits { programs: names, loads: Vec::new() };
    let operators = Operators::Workload(workload.folder);
    let mut search = Search::new(lab, operators, has_go_limit, |results| &mut results.limit, shape, found).await?;
    search.run(&[6, 30].map(Duration::from_secs), Some(Duration::from_secs(2))).await
}

/// Searches for a ring of distinct Rust operators. A lap may take twice as long as it does in Hibernal without a limit.
pub async fn ring(lab: &Lab<'_>, shape: Shape) -> Result<()> {
    for number in 0..shape.operators as u16 {
        lab.prepare(Guest::Rust(number)).await?;
    }
    let (operators, found) = (Operators::Ring(shape.operators), Limits::default());
    let mut search = Search::new(lab, operators, false, |results| &mut results.ring_limit, shape, found).await?;
    search.run(&[Duration::from_secs(10)], None).await
}

impl<'a> Search<'a> {
    async fn new(
        lab: &'a Lab<'a>,
        operators: Operators,
        has_go_limit: bool,
        table: Table<Limits>,
        shape: Shape,
        found: Limits,
    ) -> Result<Self> {
        let mut sides = lab.plan.limits.sides.clone();
        sides.retain(|&side| (has_go_limit || side != Side::Gomemlimit) && (lab.plan.native || side == Side::Hibernal));
        let mut earlier = Results::load(&lab.plan.out)?;
        let is_same = |row: &Row<Limits>| row.shape == shape && row.figures.programs == found.programs;
        let earlier = table(&mut earlier).drain(..).find(|row| is_same(row) && !lab.plan.limits.limits.is_empty());
        let found = earlier.map_or(found, |row| row.figures);
        let zram = if sides.contains(&Side::Zram) { Some(Zram::create().await?) } else { None };
        Ok(Self { lab, operators, sides, zram, table, shape, found })
    }

    /// The command line overrides the `periods` and the `deadline`.
    async fn run(&mut self, periods: &[Duration], deadline: Option<Duration>) -> Result<()> {
        let options = &self.lab.plan.limits;
        let mut deadline = options.deadline.or(deadline);
        let mut guesses: BTreeMap<Side, usize> = BTreeMap::new();
        for (index, &every) in if options.every.is_empty() { periods } else { &options.every }.iter().enumerate() {
            let deadline_seconds = deadline.unwrap_or(every).as_secs_f64();
            self.found.resume(every.as_secs_f64(), deadline_seconds);
            if index == 0 && (options.limits.is_empty() || deadline.is_none()) {
                let unlimited = self.sides.iter().filter(|&&side| side != Side::Zram).map(|&side| (side, None));
                self.round(unlimited.collect()).await?;
                let load = self.found.current()?;
                let first = |side| load.sides.get(&side)?.first();
                for &side in &self.sides {
                    let memory = first(side).or(first(Side::Native)).and_then(|trial| trial.memory);
                    guesses.insert(
                        side,
                        memory.map_or(0, |it| f64::midpoint(it.anonymous, it.pss) as usize).max(LEAST_GUESS),
                    );
                }
                if deadline.is_none() {
                    let laps = first(Side::Hibernal).filter(|trial| trial.failure.is_none());
                    let lap = quantile(&laps.context("Hibernal did not run unlimited")?.seconds, 0.5);
                    // In whole milliseconds, so that --deadline can name it again.
                    let twice = Duration::from_millis((2e3 * lap).round() as u64);
                    load.deadline_seconds = deadline.insert(twice).as_secs_f64();
                }
            }
            if options.limits.is_empty() {
                let slots = (every.div_duration_f64(TURN) as usize).clamp(1, MOST_TRIALS);
                self.narrow(&mut guesses, if index == 0 { LONG_STRIDE } else { SHORT_STRIDE }, slots).await?;
                if slots > 1 {
                    self.found.current()?.forget_failures();
                    self.narrow(&mut guesses, LAST_STRIDE, 1).await?;
                }
            }
            for &limit in &options.limits {
                for side in self.sides.clone() {
                    self.round(vec![(side, Some(limit))]).await?;
                }
            }
        }
        Ok(())
    }

    /// Runs rounds of up to `slots` trials until every side's limit is known, and leaves those in `guesses`.
    async fn narrow(&mut self, guesses: &mut BTreeMap<Side, usize>, stride: f64, slots: usize) -> Result<()> {
        loop {
            let load = self.found.current()?;
            let next = |side: Side, width| load.bracket(side).next(guesses[&side], stride, width);
            let open: Vec<_> = self.sides.iter().copied().filter(|&side| !next(side, 1).is_empty()).collect();
            if open.is_empty() {
                guesses.extend(self.sides.iter().filter_map(|&side| Some((side, load.bracket(side).passed?))));
                return Ok(());
            }
            let width = (slots / open.len()).max(1);
            let round =
                open.iter().flat_map(|&side| next(side, width).into_iter().map(move |limit| (side, Some(limit))));
            let trials = round.take(slots).collect();
            self.round(trials).await?;
        }
    }

    async fn round(&mut self, trials: Vec<(Side, Option<usize>)>) -> Result<()> {
        let load = self.found.current()?;
        let [every, deadline] = [load.every_seconds, load.deadline_seconds].map(Duration::from_secs_f64);
        let (changes, zram) = (self.lab.plan.limits.changes, self.zram.as_ref().map(|zram| zram.number));
        let start = async |&(side, limit_mib)| {
            let operators = self.operators.clone();
            Running::start(&Order { operators, side, limit_mib, every, deadline, changes, zram }).await
        };
        let cores = std::thread::available_parallelism()?.get();
        let running: Vec<_> = stream::iter(&trials).map(start).buffered(cores).try_collect().await?;
        let finish = async |(turn, running): (u32, Running)| {
            tokio::time::sleep(every * turn / trials.len() as u32).await;
            running.finish().await
        };
        for (&(side, _), trial) in trials.iter().zip(try_join_all((0..).zip(running).map(finish)).await?) {
            eprintln!("  {side}, a change every {every:?}, {}", describe(&trial));
            load.sides.entry(side).or_default().push(trial);
        }
        self.lab.record(self.table, self.shape, self.found.clone())
    }
}

fn describe(trial: &Trial) -> String {
    let limit = trial.limit_mib.map_or("unlimited".into(), |limit| format!("{limit} MiB"));
    let memory = trial.memory.map_or(f64::NAN, |memory| memory.anonymous);
    format!(
        "{limit}: {}; started in {:.0} s; median {:.2} s, slowest {:.2} s; {memory:.1} MiB anonymous",
        trial.failure.as_deref().unwrap_or("passed"),
        trial.start_seconds,
        quantile(&trial.seconds, 0.5),
        quantile(&trial.seconds, 1.0),
    )
}
