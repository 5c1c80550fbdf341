//! The Hibernal workstation CLI.

use clap::Parser;

/// Manage Hibernal devices.
#[derive(Parser)]
#[command(name = "hibernal", version)]
struct Cli {}

fn main() {
    Cli::parse();
}
