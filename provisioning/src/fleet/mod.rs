//! The commands that make devices: a fleet's keys, each device's disk, and the kubeconfig that reaches it.

#[cfg(target_os = "linux")]
mod block;
mod enrol;
mod flash;
mod folder;
mod image;
mod kubeconfig;
mod patched;
mod restore;
mod settings;
mod target;
mod update;
mod vm;

pub use target::confirm;
pub use update::{Args as UpdateArgs, run as make_update};

/// A command that works on a fleet folder, and needs no device.
#[derive(clap::Subcommand)]
pub enum Command {
    Init(folder::InitArgs),
    Flash(flash::Args),
    Configure(flash::ConfigureArgs),
    Kubeconfig(kubeconfig::Args),
    Vm(vm::Args),
}

/// Runs `command`.
pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Init(args) => folder::init(&args),
        Command::Flash(args) => flash::run(&args),
        Command::Configure(args) => flash::configure(&args),
        Command::Kubeconfig(args) => kubeconfig::run(&args),
        Command::Vm(args) => vm::run(&args),
    }
}
