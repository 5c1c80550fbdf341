//! What the user may choose, and what each class of disk gets otherwise.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use crate::class::DiskClass;

pub(crate) const KIB: u64 = 1024;
pub(crate) const MIB: u64 = 1024 * KIB;

/// How to open a [`Store`](crate::Store). Sizes are bytes.
#[derive(Clone, Debug)]
pub struct Config {
    /// The store's folder. Only one store may use it at a time.
    pub dir: PathBuf,
    /// The class of the disk. `None` finds it out.
    pub disk_class: Option<DiskClass>,
    /// The most that the folder may hold. `None` is a quarter of the file system, from 64 MiB to 8 GiB.
    pub quota: Option<u64>,
    /// Free space left to others. `None` is a tenth of the file system, up to 512 MiB.
    pub keep_free: Option<u64>,
    /// The most written per second. `None` is 128 MiB on SSD, 48 MiB on HDD and 12 MiB on flash.
    pub rate: Option<NonZeroU64>,
    /// The most written to flash in any 24 hours of running.
    pub flash_daily_budget: u64,
    /// The most RAM that all slots together may use to avoid small writes.
    pub ram_limit: u64,
}

impl Config {
    /// The defaults: a flash budget of 1 GiB a day, 16 MiB of RAM, and the rest by the disk.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            disk_class: None,
            quota: None,
            keep_free: None,
            rate: None,
            flash_daily_budget: 1024 * MIB,
            ram_limit: 16 * MIB,
        }
    }
}

/// How one class of disk is treated.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    /// The default write rate, per second.
    pub rate: u64,
    /// The size of one write.
    pub write_size: usize,
    /// How long the writer waits for more writes to join a batch.
    pub gather: Duration,
    /// A patch up to this size, plus a sixteenth of the guest's dirty pages, may stay in RAM.
    pub patch_limit: u64,
    /// Whether writes are cheap enough to spend some on getting patches out of RAM early.
    pub sheds_patches: bool,
    /// The least time between two writes of learned state.
    pub remember_every: Duration,
}

impl Tuning {
    pub fn of(class: DiskClass) -> Self {
        let ssd = Self {
            rate: 128 * MIB,
            write_size: 256 << 10,
            gather: Duration::ZERO,
            patch_limit: 48 * KIB,
            sheds_patches: true,
            remember_every: Duration::from_secs(60),
        };
        match class {
            DiskClass::Ssd => ssd,
            DiskClass::Hdd => Self {
                rate: 48 * MIB,
                write_size: 1 << 20,
                gather: Duration::from_millis(5),
                patch_limit: 64 * KIB,
                sheds_patches: false,
                remember_every: Duration::from_secs(300),
            },
            DiskClass::Flash => Self {
                rate: 12 * MIB,
                patch_limit: 96 * KIB,
                sheds_patches: false,
                remember_every: Duration::from_secs(900),
                ..ssd
            },
        }
    }
}
