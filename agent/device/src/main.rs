//! `hibernal-device STEP`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Parser;
use hibernal_device::{
    Root, access, configure, console, datastore, disk, first_boot, k3s, os, privileged, requests, rescue, reset,
    settings, stick,
};

/// The steps of a Hibernal appliance. Its systemd units run them.
#[derive(Parser)]
#[command(version)]
enum Step {
    /// Adopt the boot partition's configuration if the device has none, and set up this boot from it
    Configure,
    /// Succeed if a block device is, or is part of, the disk that holds the root
    OnBootDisk {
        /// The device's folder in sysfs
        device: PathBuf,
    },
    /// Wait for the API server, and give hibernald and people their rights
    GrantAccess,
    /// Delete the first bundles that hibernald has dealt with
    DropFirstBundles,
    /// Mount a USB stick in the sideload folder
    MountStick {
        /// The kernel's name for it, such as sdb1
        device: String,
    },
    /// Undo mount-stick
    UnmountStick {
        /// The kernel's name for it, such as sdb1
        device: String,
    },
    /// Answer the fleet's signed requests on a mounted stick
    ReadRequests {
        /// The kernel's name for it, such as sdb1
        device: String,
    },
    /// Put changed settings into effect, and take them back if they are on trial and not confirmed
    ApplySettings,
    /// Serve the connection to the rescue port that is standard input
    Rescue,
    /// Mend what a power cut or a wrong clock has left of k3s's files, and write its settings
    PrepareK3s,
    /// Restart k3s if its Node is gone, and clean up after it once that is Ready
    CheckNode,
    /// Back up the datastore
    BackUpDatastore,
    /// Erase the data partition, if a reset was ordered
    FinishReset,
    /// Succeed if a certificate of the control plane expires soon, or is not yet valid
    RenewalDue,
    /// Do the one step that hibernald asks for on standard input
    #[command(name = "errand")]
    Privileged,
    /// Find out what became of an OS update, and restore the datastore if Kubernetes has gone back
    StartOs,
    /// Mark the slot on trial good once it is healthy, or else restart into the other
    JudgeOs {
        /// How long it has to become healthy
        #[arg(long, value_name = "SECONDS")]
        patience: u32,
    },
    /// Print the device's state
    Status,
    /// Show the device's state on its consoles, whenever it changes
    Console,
}

/// To systemd's `ExecCondition`, every lower status means no and only this one means failure.
const FAILED: u8 = 255;

fn run(step: Step, root: &Root) -> anyhow::Result<bool> {
    match step {
        Step::OnBootDisk { device } => return disk::holds_root(&device),
        Step::RenewalDue => return k3s::renewal_due(root, SystemTime::now()),
        Step::Configure => configure::run(root)?,
        Step::GrantAccess => access::run(root)?,
        Step::DropFirstBundles => first_boot::drop_finished_bundles(root)?,
        Step::MountStick { device } => stick::mount(root, &device)?,
        Step::UnmountStick { device } => stick::unmount(root, &device)?,
        Step::ReadRequests { device } => requests::run(root, &device)?,
        Step::ApplySettings => settings::apply(root)?,
        Step::Rescue => rescue::run(root)?,
        Step::PrepareK3s => k3s::prepare(root)?,
        Step::CheckNode => k3s::check_node(root)?,
        Step::FinishReset => reset::finish(root)?,
        Step::BackUpDatastore => datastore::back_up(root)?,
        Step::Privileged => privileged::run(root)?,
        Step::StartOs => os::start(root)?,
        Step::JudgeOs { patience } => os::judge(root, Duration::from_secs(patience.into()))?,
        Step::Status => print!("{}", console::Status::gather(root)),
        Step::Console => console::run(root),
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Step::parse(), &Root::new("/")) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("hibernal-device: {error:#}");
            ExitCode::from(FAILED)
        }
    }
}
