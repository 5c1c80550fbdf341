//! `hibernal vm`: a device in QEMU.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_base::file::write_atomically;
use hibernal_config::{API_PORT, Role};

use super::flash::flash;
use super::folder::FleetFlag;
use super::image::{Architecture, Image};
use super::kubeconfig::{self, ADMINISTRATOR};
use super::settings::Settings;
use crate::terminal;

/// Where Debian, Fedora, Arch and Homebrew put UEFI firmware, below a `share` folder.
const X86_64_FIRMWARE: [&str; 4] =
    ["OVMF/OVMF_CODE_4M.fd", "OVMF/OVMF_CODE.fd", "edk2/x64/OVMF_CODE.4m.fd", "qemu/edk2-x86_64-code.fd"];
const AARCH64_FIRMWARE: [&str; 2] = ["AAVMF/AAVMF_CODE.fd", "qemu/edk2-aarch64-code.fd"];
/// What QEMU's DHCP server gives the machine.
const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// Without this, making the data partition takes its whole size from this computer's disk.
const SPARSE: &str = "discard=unmap,detect-zeroes=unmap";
const SHARE_FOLDERS: [&str; 3] = ["/usr/share", "/usr/local/share", "/opt/homebrew/share"];

/// Try an image in QEMU, with its console on this terminal
#[derive(clap::Args)]
pub struct Args {
    /// The image to flash first. Without it, the machine's disk boots as it is
    image: Option<PathBuf>,
    /// The device's name in the fleet
    #[arg(long, default_value = "vm")]
    name: String,
    /// The machine's disk, such as a file from `hibernal flash` [default: disk.img in the device's folder]
    #[arg(long, value_name = "FILE")]
    disk: Option<PathBuf>,
    /// A bundle to install at first boot; may be repeated
    #[arg(long = "bundle", value_name = "FILE.hib", requires = "image")]
    bundles: Vec<PathBuf>,
    /// The port on 127.0.0.1 that leads to the API server
    #[arg(long, default_value_t = 16443, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The machine's memory in MiB
    #[arg(long, value_name = "MIB", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(256..))]
    memory: u32,
    /// Let the machine open connections, through NAT. Without this it can only answer on --port
    #[arg(long)]
    online: bool,
    /// Emulate the processor even if this computer can virtualise it
    #[arg(long, env = "HIBERNAL_EMULATE", value_parser = clap::builder::FalseyValueParser::new())]
    emulate: bool,
    /// The UEFI firmware's code [default: the system's OVMF or AAVMF]
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Overwrite the machine's disk without asking
    #[arg(short, long)]
    yes: bool,
    /// More arguments for QEMU
    #[arg(last = true)]
    qemu: Vec<OsString>,
}

/// Flashes if asked to, and becomes QEMU.
pub fn run(fleet: &FleetFlag, args: &Args) -> Result<()> {
    let (fleet, name, port) = (fleet.open()?, &args.name, args.port);
    let known = fleet.device(name)?;
    let disk = args.disk.clone().unwrap_or_else(|| fleet.path(name, "disk.img"));
    ensure!(args.image.is_some() || disk.is_file(), "there is no file {}; name an image to flash", disk.display());
    let mut qemu = command(args, Image::open(args.image.as_ref().unwrap_or(&disk))?.architecture()?, &disk)?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| format!("cannot use port {port}; try --port"))?;
    if let Some(image) = &args.image {
        let server = kubeconfig::server_in(&fleet.path(name, kubeconfig::FILE));
        let is_machine = server.is_some_and(|server| server.host_str() == Some("127.0.0.1"));
        ensure!(known.is_none() || is_machine, "{name} is a real device in the fleet; choose another --name");
        ensure!(!disk.exists() || disk.is_file(), "--disk {} is not a file", disk.display());
        let mut settings = Settings::replacing(name, &args.bundles);
        settings.overrides.server = Some(loopback(port)?);
        flash(&fleet, &settings, image, &disk, None, args.yes)?;
    } else if let Some(device) = known.filter(|device| device.role != Role::Agent) {
        if device.network.address.is_some_and(|address| address.addr() != GUEST_ADDRESS) {
            terminal::note(&format!("warning: port {port} leads to {GUEST_ADDRESS}, and {name} has another address"));
        }
        let path = fleet.path(name, "vm.kubeconfig");
        write_atomically(
            &path,
            kubeconfig::issue(&fleet, &device, Some(&loopback(port)?), &ADMINISTRATOR)?.as_bytes(),
        )?;
        terminal::note(&format!("The kubeconfig for {name} in this machine is:"));
        terminal::print(&path.display().to_string())?;
    } else {
        terminal::note(&format!("The fleet has no server called {name}: give the disk's --name to get a kubeconfig."));
    }
    terminal::note("To cut the power, press Ctrl-A and then X.");
    let program = qemu.get_program().display().to_string();
    hand_over(&mut qemu).with_context(|| format!("cannot run {program}; is QEMU installed?"))
}

fn loopback(port: u16) -> Result<url::Url> {
    Ok(format!("https://127.0.0.1:{port}").parse()?)
}

/// The QEMU command. Its devices have the ids `disk`, `nic` and `usb`, for `-set` and the monitor.
fn command(args: &Args, architecture: Architecture, disk: &Path) -> Result<Command> {
    let (name, machine, firmware, package) = match architecture {
        Architecture::X86_64 => ("x86_64", "q35", &X86_64_FIRMWARE[..], "ovmf"),
        Architecture::Aarch64 => ("aarch64", "virt", &AARCH64_FIRMWARE[..], "qemu-efi-aarch64"),
    };
    let mut installed = SHARE_FOLDERS.iter().flat_map(|share| firmware.iter().map(move |f| Path::new(share).join(f)));
    let firmware = args.firmware.clone().or_else(|| installed.find(|file| file.is_file()));
    let firmware =
        firmware.with_context(|| format!("found no UEFI firmware; install {package}, or give --firmware"))?;
    let hypervisor = hypervisor().filter(|_| name == std::env::consts::ARCH && !args.emulate);
    let cpu = match (hypervisor, architecture) {
        (Some(_), _) => "host",
        // An AMD model: for an Intel one Linux isolates its page tables, which is very slow to emulate.
        (None, Architecture::X86_64) => "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt",
        (None, Architecture::Aarch64) => "cortex-a72",
    };
    let restrict = if args.online { "off" } else { "on" };
    let mut qemu = Command::new(format!("qemu-system-{name}"));
    qemu.args(["-nodefaults", "-display", "none", "-serial", "mon:stdio", "-machine", machine, "-smp", "2"])
        .args(["-accel", hypervisor.unwrap_or("tcg"), "-cpu", cpu, "-m", &args.memory.to_string()])
        .args(["-drive", &format!("if=pflash,format=raw,readonly=on,file={}", option_value(&firmware)?)])
        .args(["-drive", &format!("if=none,id=drive,format=raw,{SPARSE},file={}", option_value(disk)?)])
        .args(["-netdev", &format!("user,id=net,restrict={restrict},hostfwd=tcp:127.0.0.1:{}-:{API_PORT}", args.port)]);
    for device in [
        "virtio-scsi-pci",
        "scsi-hd,id=disk,drive=drive,rotation_rate=1,bootindex=0",
        "virtio-net-pci,id=nic,netdev=net,romfile=",
        "virtio-rng-pci",
        "qemu-xhci,id=usb",
    ] {
        qemu.args(["-device", device]);
    }
    qemu.args(&args.qemu);
    Ok(qemu)
}

fn hypervisor() -> Option<&'static str> {
    if cfg!(target_os = "macos") {
        return Some("hvf");
    }
    // Some virtual machines have a /dev/kvm without the processor's support, and it cannot run UEFI firmware.
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let supported = !cfg!(target_arch = "x86_64") || cpu.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"));
    (supported && std::fs::File::options().read(true).write(true).open("/dev/kvm").is_ok()).then_some("kvm")
}

/// A path as the value of a QEMU option, where a comma starts another option and a relative `x:` names a protocol.
fn option_value(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    Ok(path.to_str().with_context(|| format!("QEMU needs {} to be UTF-8", path.display()))?.replace(',', ",,"))
}

#[cfg(unix)]
fn hand_over(qemu: &mut Command) -> std::io::Result<()> {
    Err(std::os::unix::process::CommandExt::exec(qemu))
}

#[cfg(not(unix))]
fn hand_over(qemu: &mut Command) -> std::io::Result<()> {
    std::process::exit(qemu.status()?.code().unwrap_or(1))
}
