//! Replays a trace of wake-ups through the scheduler, and compares its cost with the offline optimum.

mod replay;
mod trace;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hibernal_scheduler::Policy;

const LARGEST_TRACE: u64 = 512 << 20;

/// Replays a trace of wake-ups through Hibernal's scheduler, and compares its cost with the best possible.
///
/// Cost is the seconds spent idle in memory, plus the swap cost for each swap. The optimum knows
/// the future, and pays the lesser of the gap and the swap cost for each idle gap.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// A list of times, one a line, in seconds or as 2024-01-31T12:00:00Z; or a CSV file with the
    /// columns func, end_timestamp and duration.
    trace: PathBuf,
    /// What one swap costs, as the idle time at which it breaks even.
    #[arg(long, value_name = "DURATION", value_delimiter = ',', default_value = "2s,30s,120s", value_parser = duration)]
    swap_cost: Vec<Duration>,
    /// Replay the Fixed policy with this idle time, in place of Predictive.
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    fixed: Option<Duration>,
}

fn duration(text: &str) -> Result<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)?,
    };
    ensure!((0.001..=86_400.0).contains(&duration.as_secs_f64()), "give a time from 1ms to 24h");
    Ok(duration)
}

fn run(args: &Args) -> Result<()> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(&args.trace)?.take(LARGEST_TRACE + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LARGEST_TRACE, "it is larger than {} MiB; split it", LARGEST_TRACE >> 20);
        trace::parse(&encoding_rs::UTF_8.decode(&bytes).0)
    };
    let series = read().with_context(|| format!("cannot read the trace {}", args.trace.display()))?;
    let policy = args.fixed.map_or(Policy::Predictive, |after| Policy::Fixed { after });

    let mut out = io::stdout().lock();
    writeln!(out, "{} events in {} series", series.iter().map(Vec::len).sum::<usize>(), series.len())?;
    writeln!(out, "swap cost      cost s   optimum s  ratio    swaps  restored ahead  in vain")?;
    for &swap_cost in &args.swap_cost {
        let mut total = replay::Outcome::default();
        series.iter().for_each(|events| replay::replay(events, policy, swap_cost, &mut total));
        let replay::Outcome { cost, optimum, swaps, ahead, in_vain } = total;
        let (seconds, ratio) = (swap_cost.as_secs_f64(), cost / optimum);
        writeln!(out, "{seconds:>7} s {cost:>11.1} {optimum:>11.1} {ratio:>6.3} {swaps:>8} {ahead:>15} {in_vain:>8}")?;
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Err(error) if error.downcast_ref::<io::Error>().is_none_or(|io| io.kind() != io::ErrorKind::BrokenPipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
