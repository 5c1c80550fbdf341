//! `hibernal flash`, and `hibernal configure` for a disk that another program wrote.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_base::file::{folder_of, write_atomically};
use hibernal_config::{FILE, backup};

use super::enrol::Enrolment;
use super::folder::{Fleet, FleetFlag, make_folder};
use super::image::Image;
use super::settings::Settings;
use super::target::{Target, confirm};

/// Write an image and one device's configuration to a disk or a file, and print the kubeconfig's path
#[derive(clap::Args)]
pub struct Args {
    /// The image: .img or .img.gz
    image: PathBuf,
    /// A whole disk, such as /dev/sdb, or a file
    target: PathBuf,
    /// A file's size in GiB [default: the image's, and 6 more]
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u64).range(1..=4096))]
    size: Option<u64>,
    /// Overwrite without asking
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    settings: Settings,
}

/// Put a device's configuration on the boot partition of a disk written with dd or Etcher
#[derive(clap::Args)]
pub struct ConfigureArgs {
    /// Where the partition HIBERNAL is mounted, or any folder whose files you will copy there
    folder: PathBuf,
    /// Overwrite a configuration without asking
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    settings: Settings,
}

/// Runs `hibernal flash`.
pub fn run(fleet: &FleetFlag, args: &Args) -> Result<()> {
    let size = args.size.map(|gib| gib << 30);
    flash(&fleet.open()?, &args.settings, &args.image, &args.target, size, args.yes)
}

/// Checks all that can be checked, asks, writes, and only then changes the fleet.
pub fn flash(fleet: &Fleet, settings: &Settings, image: &Path, to: &Path, size: Option<u64>, yes: bool) -> Result<()> {
    let device = Enrolment::prepare(fleet, settings)?;
    let mut contents = Image::open(image)?;
    let is_image = to.canonicalize().is_ok_and(|to| image.canonicalize().is_ok_and(|image| image == to));
    ensure!(!is_image, "{} is the image itself; name a disk or another file", to.display());
    contents.configure(&device)?;
    let target = Target::open(to, contents.bytes.size(), size)?;
    target.confirm(yes)?;
    target.write(&contents.bytes)?;
    device.record(fleet)
}

/// Runs `hibernal configure`.
pub fn configure(fleet: &FleetFlag, ConfigureArgs { folder, yes, settings }: &ConfigureArgs) -> Result<()> {
    let fleet = fleet.open()?;
    ensure!(
        folder.is_dir(),
        "{} is not a folder; mount the disk's partition HIBERNAL, and name that",
        folder.display()
    );
    let device = Enrolment::prepare(&fleet, settings)?;
    let earlier = hibernal_config::find(folder)?;
    if let Some(earlier) = &earlier {
        confirm(&earlier.display().to_string(), *yes)?;
    }
    let leftover = folder.join(backup::FILE);
    ensure!(!leftover.exists(), "the device would start from {}; move it away", leftover.display());
    for (name, source) in &device.files {
        let copy = folder.join(name);
        make_folder(folder_of(&copy))?;
        // `fs::copy` also copies permissions, which FAT refuses.
        let write = || {
            let mut file = File::create(&copy)?;
            std::io::copy(&mut File::open(source)?, &mut file).and_then(|_| file.sync_all())
        };
        write()
            .inspect_err(|_| drop(fs::remove_file(&copy)))
            .with_context(|| format!("cannot write {}", copy.display()))?;
    }
    // Under the name that is there already: a device refuses to choose between two.
    write_atomically(&earlier.unwrap_or_else(|| folder.join(FILE)), device.config.to_yaml().as_bytes())?;
    device.record(&fleet)
}
