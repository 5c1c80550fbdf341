//! Finds out what kind of disk is behind a folder.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use rustix::fs::{major, minor};

use crate::probe::{self, Latency};

/// No platter turns fast enough to commit scattered writes quicker than this.
const FASTER_THAN_A_PLATTER: Duration = Duration::from_millis(2);
/// Solid-state storage that takes longer than this to commit a write is a card or a stick.
const SLOWER_THAN_AN_SSD: Duration = Duration::from_millis(15);
/// A smaller USB disk is a stick, whatever it claims. In sectors of 512 bytes: 100 GB.
const SMALLEST_USB_DRIVE: u64 = 100_000_000_000 / 512;
/// How deep device-mapper, RAID and loop devices are followed.
const DEEPEST_STACK: u8 = 8;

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
    let file = dir.join("probe");
    let times = (claimed != Some(DiskClass::Flash)).then(|| probe::time_commits(&file).ok()).flatten();
    crate::extents::remove(&file);
    let latency = times.as_deref().map(Latency::of);
    let class = correct(claimed, latency);
    tracing::info!(%class, ?claimed, ?latency, "classed the swap disk");
    (class, times.as_deref().map_or(0, probe::bytes_written))
}

/// Virtual disks and USB bridges claim to rotate whatever they are, so latency has the last word.
/// Flash stays flash: being fast does not make it last.
fn correct(claimed: Option<DiskClass>, latency: Option<Latency>) -> DiskClass {
    match (claimed, latency) {
        (Some(DiskClass::Flash), _) => DiskClass::Flash,
        (Some(DiskClass::Ssd), Some(latency)) if latency.single > SLOWER_THAN_AN_SSD => DiskClass::Flash,
        (Some(DiskClass::Ssd), _) => DiskClass::Ssd,
        (_, Some(latency)) if latency.sustained < FASTER_THAN_A_PLATTER => DiskClass::Ssd,
        _ => DiskClass::Hdd,
    }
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
            let latency = micros.map(|micros| Latency::of(&[Duration::from_micros(micros); 64]));
            assert_eq!(correct(claimed, latency), class, "{claimed:?} {micros:?}");
        }
    }

    /// The times of 64 commits of 0.6 ms, on a machine that stalls during those which `stalls` picks. After a pause the
    /// disk takes a tenth of a second's writes at once, as QEMU's throttle does.
    fn commits(per_second: f64, mut stalls: impl FnMut(usize) -> bool) -> Latency {
        let mut debt = 0.0_f64;
        let commit = |number| {
            let time = (debt - 0.1).max(0.0) + if stalls(number) { 0.1 } else { 0.0006 };
            debt = (debt + 1.0 / per_second - time).max(0.0);
            Duration::from_secs_f64(time)
        };
        Latency::of(&(0..64).map(commit).collect::<Vec<_>>())
    }

    #[test]
    fn bursts_do_not_make_a_throttled_disk_an_ssd() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let latency = commits(100.0, |_| random.u64(..100) < seed % 20);
            assert_eq!(correct(Some(Hdd), Some(latency)), Hdd, "seed {seed}: {latency:?}");
        }
    }

    #[test]
    fn stalls_do_not_hide_an_ssd() {
        for at in 0..64 {
            assert_eq!(correct(Some(Hdd), Some(commits(1e5, |number| number == at))), Ssd, "a stall at {at}");
        }
        assert_eq!(correct(Some(Ssd), Some(commits(1e5, |number| number % 2 == 0))), Ssd);
    }

    #[test]
    fn the_nearest_mount_names_the_device() {
        let mounts = "/dev/sda2 / btrfs rw 0 0\n/dev/sdb1 /my\\040data btrfs rw 0 0\ntmpfs /run tmpfs rw 0 0\n";
        assert_eq!(mount_source(mounts, Path::new("/my data/swap")), Some("/dev/sdb1"));
        assert_eq!(mount_source(mounts, Path::new("/runner")), Some("/dev/sda2"));
        assert_eq!(mount_source(mounts, Path::new("/run/swap")), None);
    }
}
