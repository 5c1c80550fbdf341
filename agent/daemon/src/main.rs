//! `hibernald` runs Kubernetes operators as WebAssembly, and swaps idle ones to disk.

mod controller;
mod delivery;
mod manage;
mod metrics;
mod node;
mod options;
mod placement;
mod serve;
mod systemd;
mod tasks;

use std::process::ExitCode;

use clap::Parser;
use hibernal_runner::compiler;
use options::{Command, Invocation};

#[global_allocator]
static ALLOCATOR: hibernal_sandbox::Allocator = hibernal_sandbox::Allocator;

fn run(invocation: Invocation) -> anyhow::Result<()> {
    match (invocation.command, invocation.required) {
        (Some(Command::Compile(job)), _) => compiler::run(&job),
        (Some(Command::EngineId { target }), _) => {
            println!("{}", hibernal_sandbox::engine_id(target).map_err(anyhow::Error::msg)?);
            Ok(())
        }
        (None, Some(required)) => serve::run(required, invocation.options),
        (None, None) => unreachable!("clap requires the flags unless there is a subcommand"),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Invocation::parse()) else { return ExitCode::SUCCESS };
    eprintln!("hibernald: {error:#}");
    compiler::exit_code(&error)
}
