//! `hibernald` runs Kubernetes operators as WebAssembly, and swaps idle ones to disk.

mod clock;
mod compiler;
mod console;
mod controller;
mod delivery;
mod failure;
mod governor;
mod host;
mod launch;
mod lifecycle;
mod log;
mod manage;
mod memory;
mod metrics;
mod network;
mod nodes;
mod operator;
mod options;
mod placement;
mod programs;
mod report;
mod running;
mod serve;
mod source;
mod systemd;
mod traffic;
mod trim;
mod update;

use std::process::ExitCode;

use clap::Parser;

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
