//! Whether a Linux block device may be overwritten, from what sysfs and procfs say of it.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::OFlags;

/// Mount points that only a running system's own disks have.
const SYSTEM_MOUNTS: [&str; 7] = ["/", "/boot", "/boot/efi", "/boot/firmware", "/home", "/usr", "/var"];

/// The folder that holds `sys` and `proc`.
pub struct System<'a>(pub &'a Path);

/// A whole disk that nothing is using.
pub struct Disk {
    /// Its maker and model, or else its kernel name.
    pub model: String,
    /// Its size in bytes.
    pub size: u64,
    /// How many partitions it has.
    pub partitions: usize,
}

impl System<'_> {
    /// Describes the device with this number, or says why it must not be written.
    pub fn inspect(&self, device: u64) -> Result<Disk> {
        let link = self.0.join(format!("sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)));
        let disk =
            link.canonicalize().with_context(|| format!("cannot tell if it is in use: no {}", link.display()))?;
        if disk.join("partition").exists() {
            bail!("it is a partition; name the whole disk, /dev/{}", name(disk.parent().unwrap_or(&disk)));
        }
        self.check_unused(&disk)?;
        let size = attribute(&disk, "size").parse::<u64>().unwrap_or(0) * 512;
        ensure!(size > 0, "it has no medium; put the card in");
        ensure!(attribute(&disk, "ro") != "1", "it is write-protected; check the card's lock switch");
        let sector = attribute(&disk, "queue/logical_block_size");
        ensure!(sector == "512", "it has sectors of {sector} bytes, and the image's partition table needs 512");
        let model = ["device/vendor", "device/model", "device/name"].map(|file| attribute(&disk, file)).join(" ");
        let model = if model.trim().is_empty() { name(&disk) } else { model.trim().into() };
        Ok(Disk { model, size, partitions: partitions(&disk).len() })
    }

    /// Fails if a loop device is attached to `file`, which must be a canonical path.
    pub fn check_detached(&self, file: &Path) -> Result<()> {
        let attached = |device: &PathBuf| Path::new(&attribute(device, "loop/backing_file")) == file;
        match children(&self.0.join("sys/block")).into_iter().find(attached) {
            Some(device) => bail!("it is attached to /dev/{}; unmount and detach that first", name(&device)),
            None => Ok(()),
        }
    }

    fn check_unused(&self, disk: &Path) -> Result<()> {
        let mountinfo = self.0.join("proc/self/mountinfo");
        let mounts = fs::read(&mountinfo).context("cannot tell if it is mounted: /proc is missing")?;
        let (mounts, swaps) = (String::from_utf8_lossy(&mounts), attribute(self.0, "proc/swaps"));
        let mut mounted = Vec::new();
        let stack = stack(disk);
        for device in &stack {
            let node = format!("/dev/{}", name(device));
            let nodes = [node.clone(), format!("/dev/mapper/{}", attribute(device, "dm/name"))];
            let is_node = |text: &str| nodes.iter().any(|node| node == text);
            let swapping = swaps.lines().filter_map(|line| line.split_whitespace().next()).any(is_node);
            ensure!(!swapping, "it is a system disk: {node} is this computer's swap space");
            for line in mounts.lines() {
                let fields: Vec<_> = line.split(' ').collect();
                let [_, _, number, _, point, .., source, _] = fields[..] else { continue };
                // Btrfs reports a made-up device number, and the root's source may be /dev/root.
                if number == attribute(device, "dev") || is_node(source) {
                    ensure!(!SYSTEM_MOUNTS.contains(&point), "it is a system disk: {node} is mounted at {point}");
                    mounted.push(format!("{node} is mounted at {}", point.replace("\\040", " ")));
                }
            }
        }
        ensure!(mounted.is_empty(), "{}; unmount it first", mounted.join(" and "));
        match stack.iter().flat_map(|device| children(&device.join("holders"))).next() {
            Some(holder) => bail!("/dev/{} (LVM, RAID or encryption) is using it; close that first", name(&holder)),
            None => Ok(()),
        }
    }
}

/// Opens a disk so that the kernel refuses if anything has claimed it, and lets nothing mount it meanwhile.
pub fn open_exclusively(path: &Path) -> Result<File> {
    let opened = File::options().read(true).write(true).custom_flags(OFlags::EXCL.bits() as i32).open(path);
    opened.map_err(|error| match error.kind() {
        std::io::ErrorKind::ResourceBusy => anyhow::anyhow!("it is mounted, or another program is using it"),
        std::io::ErrorKind::PermissionDenied => {
            anyhow::anyhow!("permission denied; allow yourself with `sudo chown $USER {}`", path.display())
        }
        _ => error.into(),
    })
}

/// A device, its partitions, and every device that is built on one of those.
fn stack(device: &Path) -> Vec<PathBuf> {
    let holders = children(&device.join("holders")).into_iter().filter_map(|holder| holder.canonicalize().ok());
    let above = partitions(device).into_iter().chain(holders).flat_map(|above| stack(&above));
    std::iter::once(device.to_owned()).chain(above).collect()
}

fn partitions(disk: &Path) -> Vec<PathBuf> {
    children(disk).into_iter().filter(|child| child.join("partition").exists()).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn attribute(device: &Path, file: &str) -> String {
    fs::read_to_string(device.join(file)).unwrap_or_default().trim().into()
}

fn name(device: &Path) -> String {
    device.file_name().unwrap_or_default().to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// What is said of the device 8:`minor`, in a system with the disk sda (8:0), its two partitions and `files`.
    /// With `sys/block/dm-0/dev` among them, that device is built on the second partition.
    fn verdict(minor: u32, files: &[(&str, &str)]) -> String {
        let root = tempfile::tempdir().unwrap();
        let usual = [
            ("sys/block/sda/dev", "8:0"),
            ("sys/block/sda/size", "2048"),
            ("sys/block/sda/queue/logical_block_size", "512"),
            ("sys/block/sda/device/model", "Card Reader  "),
            ("sys/block/sda/sda1/dev", "8:1"),
            ("sys/block/sda/sda1/partition", "1"),
            ("sys/block/sda/sda2/dev", "8:2"),
            ("sys/block/sda/sda2/partition", "2"),
            ("sys/dev/block/.keep", ""),
            ("proc/self/mountinfo", "20 1 8:17 / / rw shared:1 - ext4 /dev/sdaa1 rw"),
        ];
        for (path, text) in usual.iter().chain(files) {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), format!("{text}\n")).unwrap();
        }
        let sys = root.path().join("sys");
        symlink("../../block/sda", sys.join("dev/block/8:0")).unwrap();
        symlink("../../block/sda/sda1", sys.join("dev/block/8:1")).unwrap();
        if sys.join("block/dm-0").exists() {
            fs::create_dir(sys.join("block/sda/sda2/holders")).unwrap();
            symlink("../../../dm-0", sys.join("block/sda/sda2/holders/dm-0")).unwrap();
        }
        match System(root.path()).inspect(rustix::fs::makedev(8, minor)) {
            Ok(Disk { model, size, partitions }) => format!("{model}, {size} bytes, {partitions} partitions"),
            Err(error) => error.to_string(),
        }
    }

    fn mounting(line: &str) -> (&str, &str) {
        ("proc/self/mountinfo", line)
    }

    #[test]
    fn an_idle_disk_is_described() {
        assert_eq!(verdict(0, &[]), "Card Reader, 1048576 bytes, 2 partitions");
    }

    #[test]
    fn a_system_disk_is_refused() {
        let root = "it is a system disk: /dev/sda2 is mounted at /";
        assert_eq!(verdict(0, &[mounting("20 1 8:2 / / rw - ext4 /dev/root rw")]), root);
        assert_eq!(verdict(0, &[mounting("20 1 0:31 /@ / rw shared:1 - btrfs /dev/sda2 rw,ssd")]), root);
        let encrypted = [("sys/block/dm-0/dev", "253:0"), mounting("20 1 253:0 / /home rw - xfs /dev/mapper/h rw")];
        assert_eq!(verdict(0, &encrypted), "it is a system disk: /dev/dm-0 is mounted at /home");
        let swaps = ("proc/swaps", "Filename\tType\n/dev/sda1  partition\t1\t0\t-2");
        assert_eq!(verdict(0, &[swaps]), "it is a system disk: /dev/sda1 is this computer's swap space");
    }

    #[test]
    fn a_disk_in_use_is_refused() {
        let stick = mounting("20 1 8:1 / /media/MY\\040STICK rw - vfat /dev/sda1 rw");
        assert_eq!(verdict(0, &[stick]), "/dev/sda1 is mounted at /media/MY STICK; unmount it first");
        assert!(verdict(0, &[("sys/block/dm-0/dev", "253:0")]).starts_with("/dev/dm-0 (LVM, RAID or encryption)"));
    }

    #[test]
    fn what_cannot_hold_an_image_is_refused() {
        assert_eq!(verdict(1, &[]), "it is a partition; name the whole disk, /dev/sda");
        assert!(verdict(9, &[]).starts_with("cannot tell if it is in use"));
        assert!(verdict(0, &[("sys/block/sda/size", "0")]).contains("no medium"));
        assert!(verdict(0, &[("sys/block/sda/ro", "1")]).contains("write-protected"));
        assert!(verdict(0, &[("sys/block/sda/queue/logical_block_size", "4096")]).contains("sectors of 4096 bytes"));
    }
}
