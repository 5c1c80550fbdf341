//! A disk image, and the files on its boot partition.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fatfs::{FileSystem, FsOptions};
use gpt::disk::LogicalBlockSize::Lb512;
use hibernal_config::{FILE, backup};
use indicatif::HumanBytes;

use super::enrol::Enrolment;
use super::patched::{Patched, Window};
use crate::terminal;

const BOOT_PARTITION: &str = "hibernal-boot";
const FIRST_SLOT: &str = "hibernal-root-a";
/// First boot makes this partition.
const DATA_PARTITION: &str = "hibernal-data";
/// What is left free on the boot partition, for the device's own files.
const BOOT_RESERVE: u64 = 1 << 20;
/// The largest image that is unpacked.
const LARGEST: u64 = 32 << 30;

/// An image, with any changes held in memory.
pub struct Image {
    /// The whole disk.
    pub bytes: Patched,
    path: PathBuf,
    boot: Range<u64>,
    first_slot: Option<Range<u64>>,
    has_booted: bool,
}

/// The processor that an image is for.
#[derive(Clone, Copy)]
pub enum Architecture {
    /// 64-bit x86.
    X86_64,
    /// 64-bit ARM.
    Aarch64,
}

impl Image {
    /// Opens a raw or gzip-compressed image.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = unpacked(path).with_context(|| format!("cannot read the image {}", path.display()))?;
        let size = file.metadata()?.len();
        let foreign = || format!("{} is not a Hibernal image", path.display());
        let table = gpt::GptConfig::new().writable(false).open_from_device(&mut file);
        let table = table.ok().context("it has no valid GPT partition table").with_context(foreign)?;
        let named = |name| table.partitions().values().find(|partition| partition.name == name);
        let boot = named(BOOT_PARTITION).with_context(|| format!("{}: it has no {BOOT_PARTITION}", foreign()))?;
        let start = boot.bytes_start(Lb512)?;
        let boot = start..start.saturating_add(boot.bytes_len(Lb512)?);
        let last_sector = table.header().backup_lba.max(table.header().current_lba);
        let whole = last_sector < size / 512 && boot.end <= size;
        ensure!(whole, "{} is cut short at {}; download or build it again", path.display(), HumanBytes(size));
        let first_slot = named(FIRST_SLOT).and_then(|slot| {
            let start = slot.bytes_start(Lb512).ok()?;
            Some(start..start.checked_add(slot.bytes_len(Lb512).ok()?).filter(|end| *end <= size)?)
        });
        let has_booted = named(DATA_PARTITION).is_some();
        Ok(Self { bytes: Patched::new(file, size), path: path.into(), boot, first_slot, has_booted })
    }

    /// Adds a device's configuration, first bundles and backup to the boot partition.
    pub fn configure(&mut self, device: &Enrolment) -> Result<()> {
        let (path, has_booted) = (self.path.clone(), self.has_booted);
        let volume = self.boot_volume()?;
        ensure!(
            !has_booted && volume.root_dir().open_file(FILE).is_err(),
            "{} is one device's disk, with that device's secrets; flash from the image that it was made from",
            path.display()
        );
        let text = device.config.to_yaml();
        let stats = volume.stats()?;
        let cluster = u64::from(stats.cluster_size());
        let mut needed = text.len() as u64 + BOOT_RESERVE;
        for (_, source) in &device.files {
            needed += source.metadata()?.len().next_multiple_of(cluster);
        }
        let free = u64::from(stats.free_clusters()) * cluster;
        let (what, advice) = match device.files.iter().any(|(name, _)| name == backup::FILE) {
            true => ("backup and bundles", "add --without-modules, and push the modules again"),
            false => ("bundles", "deliver some later, by stick or `hibernal push`"),
        };
        ensure!(
            needed <= free,
            "the {what} need {}, and the boot partition has {} free; {advice}",
            HumanBytes(needed),
            HumanBytes(free)
        );
        volume.root_dir().create_file(FILE)?.write_all(text.as_bytes())?;
        for (name, source) in &device.files {
            let copy = || -> io::Result<u64> {
                let mut file = volume.root_dir().create_file(name)?;
                file.truncate()?;
                io::copy(&mut File::open(source)?, &mut file)
            };
            copy().with_context(|| format!("cannot copy {} to the boot partition", source.display()))?;
        }
        Ok(volume.unmount()?)
    }

    /// Which UEFI firmware can start the image.
    pub fn architecture(&mut self) -> Result<Architecture> {
        let path = self.path.clone();
        let volume = self.boot_volume()?;
        let has = |file| volume.root_dir().open_file(file).is_ok();
        match (has("EFI/BOOT/BOOTX64.EFI"), has("EFI/BOOT/BOOTAA64.EFI")) {
            (true, _) => Ok(Architecture::X86_64),
            (_, true) => Ok(Architecture::Aarch64),
            _ => bail!("{} has no UEFI loader; use the x86_64 or the aarch64 image", path.display()),
        }
    }

    /// The partition that holds the system.
    pub fn first_slot(&mut self) -> Result<Window<'_>> {
        let missing = || format!("{} has no whole partition {FIRST_SLOT}", self.path.display());
        Ok(self.bytes.window(self.first_slot.clone().with_context(missing)?))
    }

    fn boot_volume(&mut self) -> Result<FileSystem<Window<'_>>> {
        let volume = FileSystem::new(self.bytes.window(self.boot.clone()), FsOptions::new().time_provider(&Clock));
        volume.with_context(|| format!("the boot partition of {} is damaged", self.path.display()))
    }
}

/// The image itself, or a temporary file with what it unpacks to.
fn unpacked(path: &Path) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "it is not a file; the image comes first, and the disk second");
    let mut file = File::open(path)?;
    let mut magic = Vec::new();
    (&file).take(4).read_to_end(&mut magic)?;
    file.rewind()?;
    match &magic[..] {
        [0x1f, 0x8b, ..] => {}
        b"\xfd7zX" | b"\x28\xb5\x2f\xfd" | b"PK\x03\x04" => {
            bail!("it is compressed, and not with gzip; unpack it first")
        }
        _ => return Ok(file),
    }
    let bar = terminal::progress_bar("unpacking", file.metadata()?.len());
    let mut raw = tempfile::tempfile()?;
    let mut stream = flate2::bufread::MultiGzDecoder::new(BufReader::new(bar.wrap_read(file))).take(LARGEST);
    let size = io::copy(&mut stream, &mut raw).context("cannot unpack it into the temporary folder")?;
    ensure!(size < LARGEST, "it unpacks to more than {}", HumanBytes(LARGEST));
    Ok(raw)
}

/// Dates new files, in UTC.
#[derive(Debug)]
struct Clock;

impl fatfs::TimeProvider for Clock {
    fn get_current_date(&self) -> fatfs::Date {
        self.get_current_date_time().date
    }

    fn get_current_date_time(&self) -> fatfs::DateTime {
        let now = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now());
        let [month, day, hour, min, sec] =
            [now.month(), now.day(), now.hour(), now.minute(), now.second()].map(|part| part as u16);
        let date = fatfs::Date { year: now.year().clamp(1980, 2107) as u16, month, day };
        fatfs::DateTime { date, time: fatfs::Time { hour, min, sec, millis: 0 } }
    }
}
