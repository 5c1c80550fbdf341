//! Finds out what kind of disk is behind a folder.

use std::fmt;
use std::fs;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{major, minor};

/// No platter turns fast enough to commit scattered writes quicker than this.
const FASTER_THAN_A_PLATTER: Duration = Duration::from_millis(2);
/// Solid-state storage that takes longer than this to commit a write is a card or a stick.
const SLOWER_THAN_AN_SSD: Duration = Duration::from_millis(15);
/// A smaller USB disk is a stick, whatever it claims. In sectors of 512 bytes: 100 GB.
const SMALLEST_USB_DRIVE: u64 = 100_000_000_000 / 512;
/// How deep device-mapper, RAID and loop devices are followed.
const DEEPEST_STACK: u8 = 8;
const PROBES: u64 = 16;
const PROBE_TIME: Duration = Duration::from_secs(1);

/// A kind of disk. Later variants need more care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiskClass {
    /// Fast, and hard to wear out.
    Ssd,
    /// Every access may seek.
    Hdd,
    /// An SD card, eMMC or USB stick: writes wear it out.
    Flash,
}

impl fmt::Display for DiskClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ssd => "ssd",
            Self::Hdd => "hdd",
            Self::Flash => "flash",
        })
    }
}

/// The class of the disk behind `dir`, and the bytes written to find out.
pub(crate) fn detect(dir: &Path) -> (DiskClass, u64) {
    let claimed = dir.ancestors().find_map(|path| claim_of_path(path, DEEPEST_STACK));
    let probe = dir.join("probe");
    let latency = (claimed != Some(DiskClass::Flash)).then(|| commit_latency(&probe).ok()).flatten();
    crate::disk::remove(&probe);
    let class = correct(claimed, latency);
    tracing::info!(%class, ?claimed, ?latency, "classed the swap disk");
    (class, latency.map_or(0, |_| 2 * PROBES * crate::extents::BLOCK))
}

/// Virtual disks and USB bridges claim to rotate whatever they are, so latency has the last word.
/// Flash stays flash: being fast does not make it last.
fn correct(claimed: Option<DiskClass>, latency: Option<Duration>) -> DiskClass {
    match (claimed, latency) {
        (Some(DiskClass::Flash), _) => DiskClass::Flash,
        (Some(DiskClass::Ssd), Some(latency)) if latency > SLOWER_THAN_AN_SSD => DiskClass::Flash,
        (Some(DiskClass::Ssd), _) => DiskClass::Ssd,
        (_, Some(latency)) if latency < FASTER_THAN_A_PLATTER => DiskClass::Ssd,
        _ => DiskClass::Hdd,
    }
}

/// How long the disk takes to commit one block. Other load only ever adds to that, so this is the lower quartile.
///
/// Only rewrites are timed. A first write also commits the file system's journal, which on a busy machine measures
/// the processor.
fn commit_latency(probe: &Path) -> io::Result<Duration> {
    let file = crate::extents::create(probe)?;
    let write = |block: u64, byte| file.write_all_at(&[byte; 4096], block << 20);
    (0..PROBES).try_for_each(|block| write(block, 0x5a))?;
    file.sync_all()?;
    let (began, mut times) = (Instant::now(), Vec::new());
    for block in (0..PROBES).take_while(|&block| block < 2 || began.elapsed() < PROBE_TIME) {
        let start = Instant::now();
        write(block, 0xa5)?;
        file.sync_data()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 4])
}

fn claim_of_path(path: &Path, depth: u8) -> Option<DiskClass> {
    let mut device = fs::metadata(path).ok()?.dev();
    if major(device) == 0 {
        // Btrfs gives its files a device number of no disk.
        let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
        device = fs::metadata(mount_source(&mounts, &path.canonicalize().ok()?)?).ok()?.rdev();
    }
    claim_of_device(&PathBuf::from(format!("/sys/dev/block/{}:{}", major(device), minor(device))), depth)
}

/// The device file mounted nearest above `path`.
fn mount_source<'a>(mounts: &'a str, path: &Path) -> Option<&'a str> {
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some((fields.next()?, fields.next()?.replace(r"\040", " ")))
    });
    let (source, _) = mounts.filter(|(_, point)| path.starts_with(point)).max_by_key(|(_, point)| point.len())?;
    source.starts_with("/dev/").then_some(source)
}

/// What sysfs says about a block device. A stack of devices is as delicate as its most delicate disk.
fn claim_of_device(link: &Path, depth: u8) -> Option<DiskClass> {
    let depth = depth.checked_sub(1)?;
    let mut disk = link.canonicalize().ok()?;
    if disk.join("partition").exists() {
        disk.pop();
    }
    let attribute = |name| fs::read_to_string(disk.join(name)).ok().map(|text| text.trim_end().to_owned());
    let below = fs::read_dir(disk.join("slaves")).into_iter().flatten().flatten();
    let stacked = below.filter_map(|entry| claim_of_device(&entry.path(), depth)).max();
    let looped = || claim_of_path(Path::new(&attribute("loop/backing_file")?), depth);
    if let Some(class) = stacked.or_else(looped) {
        return Some(class);
    }

    let named = |prefix| disk.iter().any(|part| part.to_string_lossy().starts_with(prefix));
    let small =
        || attribute("size").and_then(|size| size.parse().ok()).is_some_and(|size: u64| size < SMALLEST_USB_DRIVE);
    let stick = named("usb") && (attribute("removable").as_deref() == Some("1") || small());
    if stick || named("mmcblk") || named("mtdblock") {
        return Some(DiskClass::Flash);
    }
    Some(if attribute("queue/rotational")? == "1" { DiskClass::Hdd } else { DiskClass::Ssd })
}

#[cfg(test)]
mod tests {
    use super::DiskClass::{Flash, Hdd, Ssd};
    use super::*;

    const LARGE: u64 = 2_000_000_000;

    /// Makes a disk with one partition in a sysfs tree, and gives the partition.
    fn disk(sys: &Path, path: &str, rotational: u8, removable: u8, sectors: u64) -> PathBuf {
        let disk = sys.join("devices").join(path);
        let attributes = [
            ("queue/rotational", rotational.into()),
            ("removable", removable.into()),
            ("size", sectors),
            ("part1/partition", 1),
        ];
        for (name, value) in attributes {
            fs::create_dir_all(disk.join(name).parent().unwrap()).unwrap();
            fs::write(disk.join(name), format!("{value}\n")).unwrap();
        }
        disk.join("part1")
    }

    fn mapper(sys: &Path, name: &str, below: &[&Path]) -> PathBuf {
        let device = disk(sys, &format!("virtual/block/{name}"), 0, 0, LARGE).parent().unwrap().to_owned();
        fs::create_dir(device.join("slaves")).unwrap();
        for (number, target) in below.iter().enumerate() {
            std::os::unix::fs::symlink(target, device.join(format!("slaves/{number}"))).unwrap();
        }
        device
    }

    #[test]
    fn sysfs_is_followed_through_partitions_mappers_and_usb() {
        let sys = tempfile::tempdir().unwrap();
        let sys = sys.path();
        let nvme = disk(sys, "pci0000:00/nvme/nvme0/nvme0n1", 0, 0, LARGE);
        let sata = disk(sys, "pci0000:00/ata1/host0/block/sda", 1, 0, LARGE);
        let card = disk(sys, "platform/emmc2bus/mmc_host/mmc0/block/mmcblk0", 0, 0, LARGE);
        let encrypted = mapper(sys, "dm-0", &[&card]);
        for (device, class) in [
            (disk(sys, "pci0000:00/usb2/2-1/host1/block/sdb", 1, 1, LARGE), Flash),
            (disk(sys, "pci0000:00/usb2/2-2/host2/block/sdc", 1, 0, 60_000_000), Flash),
            (disk(sys, "pci0000:00/usb2/2-3/host3/block/sdd", 1, 0, LARGE), Hdd),
            (disk(sys, "pci0000:00/usb2/2-4/host4/block/sde", 0, 0, LARGE), Ssd),
            (mapper(sys, "dm-1", &[&encrypted]), Flash),
            (mapper(sys, "md0", &[&nvme, &sata]), Hdd),
            (nvme, Ssd),
            (sata, Hdd),
            (card, Flash),
        ] {
            assert_eq!(claim_of_device(&device, DEEPEST_STACK), Some(class), "{}", device.display());
        }
        assert_eq!(claim_of_device(&sys.join("absent"), DEEPEST_STACK), None);
    }

    #[test]
    fn latency_corrects_the_claim() {
        for (claimed, micros, class) in [
            (Some(Hdd), Some(400), Ssd),
            (Some(Hdd), Some(9_000), Hdd),
            (Some(Hdd), None, Hdd),
            (Some(Ssd), Some(5_000), Ssd),
            (Some(Ssd), Some(40_000), Flash),
            (Some(Flash), Some(400), Flash),
            (None, Some(10), Ssd),
            (None, None, Hdd),
        ] {
            assert_eq!(correct(claimed, micros.map(Duration::from_micros)), class, "{claimed:?} {micros:?}");
        }
    }

    #[test]
    fn the_nearest_mount_names_the_device() {
        let mounts = "/dev/sda2 / btrfs rw 0 0\n/dev/sdb1 /my\\040data btrfs rw 0 0\ntmpfs /run tmpfs rw 0 0\n";
        assert_eq!(mount_source(mounts, Path::new("/my data/swap")), Some("/dev/sdb1"));
        assert_eq!(mount_source(mounts, Path::new("/runner")), Some("/dev/sda2"));
        assert_eq!(mount_source(mounts, Path::new("/run/swap")), None);
    }
}
