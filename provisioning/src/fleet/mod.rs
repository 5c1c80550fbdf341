//! The commands that make devices: a fleet's keys, each device's disk, and the kubeconfig that reaches it.

#[cfg(target_os = "linux")]
mod block;
pub mod enrol;
mod flash;
mod folder;
pub mod grants;
mod image;
pub mod inventory;
pub mod keyring;
pub mod kubeconfig;
mod overrides;
mod patched;
mod restore;
mod settings;
pub mod spreadsheet;
mod target;
mod update;
mod vm;

pub use folder::{Fleet, FleetFlag, make_folder, read_json, write_json};
pub use overrides::Overrides;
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
pub fn run(fleet: &FleetFlag, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Init(args) => folder::init(fleet, &args),
        Command::Flash(args) => flash::run(fleet, &args),
        Command::Configure(args) => flash::configure(fleet, &args),
        Command::Kubeconfig(args) => kubeconfig::run(fleet, &args),
        Command::Vm(args) => vm::run(fleet, &args),
    }
}
