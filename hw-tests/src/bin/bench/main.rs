//! Measures Hibernal's memory and latency beside the same operators as native processes, on one API server.

mod hosted;
mod idle_hour;
mod lab;
mod limit;
mod native;
mod neighbours;
mod options;
mod report;
mod results;
mod scenarios;
mod search;
mod usage;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use hibernal_hw_tests::{cgroup, units};
use tokio::signal::unix::{SignalKind, signal};

use crate::lab::Lab;
use crate::options::{Options, Plan, Step};

#[tokio::main]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: Options) -> Result<()> {
    let (step, trial) = (options.step, options.trial.clone());
    let plan = Plan::from(options);
    let measured = match step {
        Step::Report => Ok(()),
        Step::Run => {
            // Dropping the measurement ends its processes and removes its cgroups and files.
            let mut terminate = signal(SignalKind::terminate())?;
            tokio::select! {
                outcome = limit::trial::run(&plan, trial.as_deref().unwrap_or_default()), if trial.is_some() => return outcome,
                outcome = measure(&plan), if trial.is_none() => outcome,
                _ = tokio::signal::ctrl_c() => bail!("interrupted"),
                _ = terminate.recv() => bail!("terminated"),
            }
        }
    };
    let reported = report::write(&plan.out);
    measured.and(reported)
}

/// Runs every scenario, even after one has failed.
async fn measure(plan: &Plan) -> Result<()> {
    let lab = Lab::start(plan).await?;
    let mut failed = Vec::new();
    for &scenario in &plan.scenarios {
        let began = Instant::now();
        match scenarios::run(scenario, &lab).await {
            Ok(()) => eprintln!("{scenario:?} took {:.0?}", began.elapsed()),
            Err(error) => {
                eprintln!("{scenario:?} failed: {error:#}");
                failed.push(scenario);
            }
        }
    }
    ensure!(failed.is_empty(), "these scenarios failed, as shown above: {failed:?}");
    Ok(())
}
